"""TensorFlow Lite (LiteRT) FlatBuffers."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from mnnconv.errors import UnsupportedError
from mnnconv.files import PathLike
from mnnconv.frontends import state
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite import storage
from mnnconv.frontends.tflite.model import Model
from mnnconv.frontends.tflite.ops import translates
from mnnconv.frontends.tflite.reader import read
from mnnconv.frontends.tflite.translator import Translator
from mnnconv.ir import F32, Graph, Type, Value

__all__ = ["files_read", "load", "supported_ops"]

log = logging.getLogger(__name__)


def supported_ops() -> list[str]:
    return translates.names()


def files_read(path: Path, selection: Selection) -> list[Path]:
    return [path]


def load(path: PathLike, selection: Selection) -> Graph:
    """The model's first subgraph, which is what LiteRT's `invoke` runs.

    The states of its recurrent layers become inputs and outputs if a layer takes one step a call, or if the selection
    names one. Otherwise each run takes whole sequences, and starts from zeros.
    """
    model = read(path)
    _warn_of_other_signatures(model)
    graph, translator = model.subgraphs[0], Translator(model)
    state_names = {*graph.states, *map(state.next_name, graph.states)}
    selection.check_names({*graph.indices, *state_names})
    named_outputs = [name for name in selection.outputs if name in graph.indices]
    fed, taken = graph.ends([name for name in selection.inputs if name not in graph.states], named_outputs)

    inputs = _inputs(translator, fed, taken, selection)
    selection.check_shapes_used([*(x.name for x in inputs.values()), *graph.states])
    outputs = _outputs(translator, inputs, taken)
    kept = {name: translator.states[index] for name, index in graph.states.items() if index in translator.states}
    named = not state_names.isdisjoint({*selection.inputs, *selection.outputs} - set(named_outputs))
    if kept and (named or translator.takes_single_steps):
        converted = _with_states(model, inputs, taken, {graph.states[name]: y.type for name, y in kept.items()})
        state.announce(kept)
    else:
        converted = Graph(inputs.values(), outputs)
        if kept:
            log.warning(
                "each run starts its sequences from zero states, as LiteRT does after reset_all_variables(); "
                "to continue them from run to run, add --inputName %s",
                next(iter(kept)),
            )
    selection.check_shapes_used([x.name for x in converted.inputs])
    return converted


def _inputs(translator: Translator, fed: Sequence[int], taken: Sequence[int], selection: Selection) -> dict[int, Value]:
    tensors, dtypes = translator.subgraph(0).tensors, {}
    for index in (*fed, *taken):
        with translator.collector.node(tensors[index].name, "tensor"):
            dtypes[index] = storage.edge_dtype(tensors[index])
    inputs = {}
    for index in fed:
        tensor = tensors[index]
        shape = selection.shape_of(tensor.name, tensor.signature or None) or ()
        inputs[index] = Value(Type(dtypes.get(index, F32), shape), tensor.name)
    return inputs


def _outputs(translator: Translator, inputs: Mapping[int, Value], taken: Sequence[int]) -> dict[str, Value]:
    try:
        results = translator.run(0, inputs, taken)
    except UnsupportedError as error:
        raise UnsupportedError([*translator.collector.problems, *error.problems]) from None
    translator.collector.check()
    tensors = translator.subgraph(0).tensors
    return {tensors[index].name: y for index, y in zip(taken, results, strict=True)}


def _with_states(model: Model, inputs: Mapping[int, Value], taken: Sequence[int], types: Mapping[int, Type]) -> Graph:
    """The model translated again, from new inputs for these states. They are real numbers, even if quantized."""
    translator, tensors = Translator(model), model.subgraphs[0].tensors
    initial = {index: Value(kind, tensors[index].name) for index, kind in types.items()}
    for index, x in initial.items():
        translator.states[index] = storage.real(tensors[index], storage.stored(tensors[index], x))
    results = _outputs(translator, inputs, [*taken, *initial])
    outputs = {tensors[index].name: results[tensors[index].name] for index in taken}
    following = {state.next_name(x.name): translator.states[index] for index, x in initial.items()}
    return Graph([*inputs.values(), *initial.values()], outputs | following)


def _warn_of_other_signatures(model: Model) -> None:
    others = [name for name, number in model.signatures.items() if number != 0]
    if others:
        log.warning("only the model's first signature is converted, not %s", ", ".join(map(repr, others)))
