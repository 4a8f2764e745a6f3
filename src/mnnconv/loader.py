"""Read a model of any format into the IR, cut and shaped as a `Selection` says."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from mnnconv import schema
from mnnconv.errors import UsageError
from mnnconv.frontends.formats import FORMATS
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Dims, Graph, Type, specialize
from mnnconv.passes.subgraph import cut
from mnnconv.schema.provenance import Provenance, prototxt_digest
from mnnconv.schema.tables import Input


@dataclass(frozen=True)
class LoadedModel:
    """A graph, and the labels that a file of it is to carry."""

    graph: Graph
    #: The framework that the model first came from, also where it was read from an `.mnn` file.
    origin: schema.Source
    biz_code: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: The inputs that are tagged NC4HW4.
    packed_inputs: tuple[str, ...] = ()


def load_graph(path: Path, framework: str, selection: Selection) -> Graph:
    """The literal graph of a source model, or of an `.mnn` file."""
    if framework == "JSON":
        raise UsageError(f"{path} is MNN JSON; turn it into an .mnn file first, with `mnnconv convert`")
    if framework == "MNN":
        return _select(schema.read_graph(path, _fed(path, selection)), selection)
    return FORMATS[framework].load(path, selection)


def load_model(path: Path, framework: str, selection: Selection) -> LoadedModel:
    """The literal graph with its labels. An `.mnn` file keeps those that it has."""
    selection = _with_named_shapes(path, framework, selection)
    provenance = Provenance(selection.inputs, selection.outputs, signature=selection.signature or "")
    if framework == "MNN":
        model = schema.read(path, fed=_fed(path, selection))
        metadata = {**model.metadata, **provenance.as_metadata()}
        packed = tuple(name for name, tag in model.formats.items() if tag == "NC4HW4")
        return LoadedModel(_select(model.graph, selection), model.source, model.biz_code, metadata, packed)
    graph = load_graph(path, framework, selection)
    if framework == "CAFFE":
        from mnnconv.frontends.caffe.files import locate

        prototxt, _ = locate(path, selection.prototxt)
        provenance = replace(provenance, prototxt=prototxt_digest(prototxt))
    return LoadedModel(graph, cast("schema.Source", framework), metadata=provenance.as_metadata())


@contextmanager
def without_notices(package: str = "mnnconv.frontends") -> Iterator[None]:
    """For reading a model again, when `package` has given its notices already."""
    logger = logging.getLogger(package)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _with_named_shapes(path: Path, framework: str, selection: Selection) -> Selection:
    """A shape with no name is for the only input."""
    if "" not in selection.shapes:
        return selection
    names = selection.inputs or [x.name for x in load_graph(path, framework, replace(selection, shapes={})).inputs]
    if len(names) != 1:
        raise UsageError(f"the inputs are {', '.join(map(repr, names))}, so write each shape as NAME:SIZES")
    return replace(selection, shapes={name or names[0]: shape for name, shape in selection.shapes.items()})


def _fed(path: Path, selection: Selection) -> Mapping[str, Dims]:
    """The shapes that the selection asks of an `.mnn` file, which may have stored another batch."""
    if selection.batch is None:
        return selection.shapes
    first = next((op.main for op in schema.load(path, weights=False).oplists if isinstance(op.main, Input)), Input())
    return {"": (selection.batch, *first.dims[1:]), **selection.shapes}


def _select(graph: Graph, selection: Selection) -> Graph:
    """Cut and reshape a graph that was read whole."""
    values = {y.name: y for node in graph.nodes for y in node.outputs if y.name}
    values |= {x.name: x for x in graph.inputs} | graph.outputs
    selection.check_names(values)
    if selection.inputs or selection.outputs:
        inputs = [values[name] for name in selection.inputs]
        outputs = {name: values[name] for name in selection.outputs}
        graph = cut(graph, inputs, outputs or graph.outputs)
    selection.check_shapes_used([x.name for x in graph.inputs])
    types = [Type(x.dtype, selection.shape_of(x.name, x.shape) or ()) for x in graph.inputs]
    return graph if types == [x.type for x in graph.inputs] else specialize(graph, types)
