"""From a source model to an `.mnn` file: frontend, passes, writer."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv import passes, schema
from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.files import read_text
from mnnconv.frontends.detect import detect
from mnnconv.frontends.formats import FORMATS, is_channels_last
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Graph, Type, Value, ancestors, channels_first, ops, replay, specialize
from mnnconv.ir.types import show
from mnnconv.schema import tables
from mnnconv.schema.json import from_json

log = logging.getLogger(__name__)

# How often a shared weight may be copied so that each reader gets a fast kernel, by `--optimizePrefer`.
_WEIGHT_COPIES = (4, 1, 100)


@dataclass(frozen=True)
class Product:
    """What `write` wrote."""

    framework: str
    module_reasons: tuple[str, ...] = ()
    inputs: Mapping[str, Type] = field(default_factory=dict)
    outputs: Mapping[str, Type] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """All that decides the bytes of a converted file. A `biz_code` of None keeps that of an `.mnn` source."""

    source: Path
    framework: str | None = None
    selection: Selection = field(default_factory=Selection)
    optimize_level: int = 1
    optimize_prefer: int = 0
    keep_input_format: bool = True
    static: bool = False
    biz_code: str | None = None
    auth_code: str = ""
    external_weights: bool | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it asks for no change to the model."""
        return replace(self, external_weights=self.external_weights or None) == Recipe(self.source, self.framework)


@dataclass(frozen=True)
class Choices:
    """What a file remembers of its conversion, so that verifying it takes no flags. It holds no path."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    prototxt: str = ""  # a `prototxt_digest`

    def as_metadata(self) -> dict[str, str]:
        return {f"mnnconv.{key}": json.dumps(value) for key, value in asdict(self).items() if value}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str]) -> Choices:
        try:
            inputs, outputs, prototxt = (json.loads(metadata.get(f"mnnconv.{key}", '""')) for key in asdict(Choices()))
            return Choices(tuple(map(str, inputs)), tuple(map(str, outputs)), str(prototxt))
        except (ValueError, TypeError, RecursionError):
            return Choices()


def check_distinct(source: Path, target: Path) -> None:
    """Only an `.mnn` file may be converted onto itself."""
    if source.is_file() and target.is_file() and source.samefile(target) and detect(source) != "MNN":
        raise UsageError(f"the output would replace the source, {source}; choose another name")


def load(source: Path, framework: str, selection: Selection) -> Graph:
    """The literal graph of a source model, or of an `.mnn` file."""
    if framework == "JSON":
        raise UsageError(f"{source} is MNN JSON; turn it into an .mnn file first, with `mnnconv convert`")
    if framework == "MNN":
        return _select(schema.read(source).graph, selection)
    return FORMATS[framework].load(source, selection)


@np.errstate(all="ignore")  # a model's NaNs and infinities pass through without warnings
def write(recipe: Recipe, target: Path, change: Callable[[Graph], Graph] | None = None) -> Product:
    """Follow `recipe`. `change` is applied to the optimised graph; it is the place for compression."""
    framework = detect(recipe.source, recipe.framework)
    _check(recipe, framework)
    log.info("Reading %s", recipe.source)
    if framework == "JSON":
        return _from_json(recipe, target, change)
    labels_only = replace(recipe, biz_code=None, auth_code="", external_weights=None, optimize_level=1).is_plain
    if framework == "MNN" and labels_only and recipe.optimize_level < 2 and not change:
        return _relabel(recipe, target)
    graph, labels = _read(recipe, framework)
    _check_shapes(graph, recipe)
    log.info("Optimising %d nodes", len(graph.nodes))
    graph = passes.optimize(graph, level=recipe.optimize_level)
    if not recipe.keep_input_format:
        graph, labels["packed_inputs"] = _pack_inputs(graph, labels["source"])
    if change:
        graph = change(graph)
    log.info("Writing %d nodes", len(graph.nodes))
    copies = _WEIGHT_COPIES[recipe.optimize_prefer]
    written = schema.write(graph, target, external_weights=recipe.external_weights, weight_copies=copies, **labels)
    return _product(framework, written, graph)


def _product(framework: str, written: schema.Written, graph: Graph) -> Product:
    inputs, outputs = {x.name: x.type for x in graph.inputs}, {name: y.type for name, y in graph.outputs.items()}
    return Product(framework, written.module_reasons, inputs, outputs)


def _copied(framework: str, written: schema.Written, target: Path) -> Product:
    """The types are known only if the ops can be read, which a copy does not require."""
    try:
        return _product(framework, written, schema.read(target).graph)
    except (UnsupportedError, InvalidModelError):
        return Product(framework, written.module_reasons)


def _from_json(recipe: Recipe, target: Path, change: Callable[[Graph], Graph] | None) -> Product:
    """JSON spells out an `.mnn` file's tables, so whatever else is asked for is done to that file."""
    if recipe.is_plain and not change:
        return _copied("JSON", from_json(recipe.source, target), target)
    with tempfile.TemporaryDirectory() as folder:
        spelt = Path(folder) / f"{recipe.source.stem}.mnn"
        from_json(recipe.source, spelt)
        return replace(write(replace(recipe, source=spelt, framework="MNN"), target, change), framework="JSON")


def _relabel(recipe: Recipe, target: Path) -> Product:
    """Copy the tables of an `.mnn` file. Its weights keep their compression, and its ops need not be known."""
    net = schema.load(recipe.source)
    if recipe.biz_code is not None:
        net.bizCode = recipe.biz_code
    if recipe.auth_code:
        net.extraInfo = net.extraInfo or tables.ExtraInfo()
        net.extraInfo.name = recipe.auth_code
    return _copied("MNN", schema.save(net, target, external_weights=recipe.external_weights), target)


def _check(recipe: Recipe, framework: str) -> None:
    if recipe.selection.prototxt and framework != "CAFFE":
        log.warning("the prototxt is not used: %s is in %s format", recipe.source, FORMATS[framework].title)


def _read(recipe: Recipe, framework: str) -> tuple[Graph, dict[str, Any]]:
    """The graph, and the labels that `schema.write` is to give it."""
    selection = _with_named_shapes(recipe.source, framework, recipe.selection)
    metadata = Choices(selection.inputs, selection.outputs).as_metadata()
    source, biz_code = framework, ""
    if framework == "MNN":
        model = schema.read(recipe.source)
        graph = _select(model.graph, selection)
        source, biz_code, metadata = model.source, model.biz_code, {**model.metadata, **metadata}
        packed = [name for name, tag in model.formats.items() if tag == "NC4HW4"]
    else:
        graph, packed = load(recipe.source, framework, selection), []
    if framework == "CAFFE":
        metadata |= Choices(prototxt=prototxt_digest(caffe_files(recipe.source, selection)[0])).as_metadata()
    return graph, {
        "source": source,
        "biz_code": biz_code if recipe.biz_code is None else recipe.biz_code,
        "auth_code": recipe.auth_code,
        "metadata": metadata,
        "packed_inputs": packed,
    }


def _with_named_shapes(source: Path, framework: str, selection: Selection) -> Selection:
    """A shape with no name is for the only input."""
    if "" not in selection.shapes:
        return selection
    names = selection.inputs or [x.name for x in load(source, framework, replace(selection, shapes={})).inputs]
    if len(names) != 1:
        raise UsageError(f"the inputs are {', '.join(map(repr, names))}, so write each shape as NAME:SIZES")
    return replace(selection, shapes={name or names[0]: shape for name, shape in selection.shapes.items()})


def caffe_files(source: Path, selection: Selection) -> tuple[Path, Path | None]:
    """The prototxt and the weights."""
    from mnnconv.frontends.caffe.pairing import locate

    return locate(source, selection.prototxt)


def prototxt_digest(path: Path) -> str:
    """The same however the text is encoded, spaced or commented."""
    return hashlib.sha256(re.sub(r"#.*|\s", "", read_text(path)).encode()).hexdigest()[:16]


def _select(graph: Graph, selection: Selection) -> Graph:
    """Cut and reshape a graph that was read whole."""
    values = {y.name: y for node in graph.nodes for y in node.outputs if y.name}
    values |= {x.name: x for x in graph.inputs} | graph.outputs
    selection.check_names(values)
    if selection.inputs or selection.outputs:
        graph = _cut(graph, [values[name] for name in selection.inputs], {n: values[n] for n in selection.outputs})
    selection.check_shapes_used([x.name for x in graph.inputs])
    types = [Type(x.dtype, selection.shape_of(x.name, x.shape) or ()) for x in graph.inputs]
    return graph if types == [x.type for x in graph.inputs] else specialize(graph, types)


def _cut(graph: Graph, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> Graph:
    outputs = outputs or graph.outputs
    mapping = {x: Value(x.type, x.name) for x in inputs}
    nodes = list(ancestors(list(outputs.values()), stop=mapping.__contains__))
    read = {*(x for node in nodes for x in node.inputs), *outputs.values()}
    kept = [*mapping.values(), *(x for x in graph.inputs if x in read and x not in mapping)]
    replay(nodes, mapping)
    return Graph(kept, {name: mapping.get(y, y) for name, y in outputs.items()})


def _check_shapes(graph: Graph, recipe: Recipe) -> None:
    batch = recipe.selection.batch
    if batch is not None and not any(x.shape[:1] == (batch,) for x in graph.inputs):
        log.warning("the batch size %d is not used: the model fixes its own; --inputShape overrides that", batch)
    if recipe.static and (x := next((x for x in graph.inputs if not x.type.static), None)):
        raise UsageError(
            f"a static model needs every size, but input {x.name!r} is {show(x.shape)}; "
            "give them with --inputShape or --inputConfigFile"
        )


def _pack_inputs(graph: Graph, source: str) -> tuple[Graph, list[str]]:
    """Let the caller hand over, in MNN's own N,C,H,W layout, each image that only image ops read."""
    layout = ops.Transpose(channels_first(4))
    wanted = (lambda op: op == layout) if is_channels_last(source) else (lambda op: isinstance(op, ops.Windowed))
    unfit = {*graph.results, *(x for node in graph.nodes if not wanted(node.op) for x in node.inputs)}
    packed = [x for x in graph.inputs if x.rank == 4 and x.dtype.kind == "f" and x not in unfit]
    if not packed:
        log.warning("the inputs keep their format: none goes straight into a convolution or a pooling")
    if is_channels_last(source):
        inputs = {x: Value(x.transpose(layout.perm).type, x.name) for x in packed}
        mapping = {node.output: inputs[node.inputs[0]] for node in graph.nodes if node.inputs[0] in inputs}
        replay([node for node in graph.nodes if node.inputs[0] not in inputs], mapping)
        graph = Graph(
            [inputs.get(x, x) for x in graph.inputs], {n: mapping.get(y, y) for n, y in graph.outputs.items()}
        )
    return graph, [x.name for x in packed]
