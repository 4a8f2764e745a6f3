"""TensorFlow Lite (LiteRT) FlatBuffers."""

from __future__ import annotations

import logging
from pathlib import Path

from mnnconv.errors import UnsupportedError
from mnnconv.files import PathLike
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite.model import Model
from mnnconv.frontends.tflite.ops import translates
from mnnconv.frontends.tflite.reader import read
from mnnconv.frontends.tflite.storage import edge_dtype
from mnnconv.frontends.tflite.translator import Translator
from mnnconv.ir import F32, Graph, Type, Value

__all__ = ["files_read", "load", "supported_ops"]

log = logging.getLogger(__name__)


def supported_ops() -> list[str]:
    return translates.names()


def files_read(path: Path, selection: Selection) -> list[Path]:
    return [path]


def load(path: PathLike, selection: Selection) -> Graph:
    """The model's first subgraph, which is what LiteRT's `invoke` runs."""
    model = read(path)
    _warn_of_other_signatures(model)
    graph, translator = model.subgraphs[0], Translator(model)
    selection.check_names(graph.indices)
    fed, taken = graph.ends(selection.inputs, selection.outputs)
    selection.check_shapes_used([graph.tensors[index].name for index in fed])

    dtypes = {}
    for index in (*fed, *taken):
        with translator.findings.node(graph.tensors[index].name, "tensor"):
            dtypes[index] = edge_dtype(graph.tensors[index])
    inputs = {}
    for index in fed:
        tensor = graph.tensors[index]
        shape = selection.shape_of(tensor.name, tensor.signature or None) or ()
        inputs[index] = Value(Type(dtypes.get(index, F32), shape), tensor.name)

    try:
        results = translator.run(0, inputs, taken)
    except UnsupportedError as error:
        raise UnsupportedError([*translator.findings.problems, *error.problems]) from None
    translator.findings.check()
    return Graph(inputs.values(), {graph.tensors[index].name: y for index, y in zip(taken, results, strict=True)})


def _warn_of_other_signatures(model: Model) -> None:
    others = [name for name, number in model.signatures.items() if number != 0]
    if others:
        log.warning("only the model's first signature is converted, not %s", ", ".join(map(repr, others)))
