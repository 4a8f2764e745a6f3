"""Translate the selected part of a net, layer by layer."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path

from mnnconv import files
from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.frontends import state
from mnnconv.frontends.caffe import layers, weights
from mnnconv.frontends.caffe.files import locate
from mnnconv.frontends.caffe.net import DATA_LAYERS, Blob, CaffeLayer, Net
from mnnconv.frontends.caffe.prototxt import field
from mnnconv.frontends.caffe.unrolling import state_names
from mnnconv.frontends.outline import Outline, Step
from mnnconv.frontends.registry import ProblemCollector
from mnnconv.frontends.selection import Selection
from mnnconv.ir import F32, Dim, Dims, Graph, Type, Value

log = logging.getLogger(__name__)


def load(path: files.PathLike, selection: Selection) -> Graph:
    """`path` is the .caffemodel or the .prototxt."""
    prototxt, model = locate(path, selection.prototxt)
    if selection.prototxt is None and model == Path(path):
        log.log(
            logging.INFO if prototxt.stem == Path(path).stem else logging.WARNING, "using the prototxt %s", prototxt
        )
    net = Net(prototxt)
    states = [name for layer in net.layers for name in state_names(layer)]
    selection.check_names([*net.names, *states, *map(state.next_name, states)])
    outputs = {name: net.names[name] for name in selection.outputs if name in net.names} or _default_outputs(net)
    origin = model.name if model else f"the folder of {prototxt.name}, with no .caffemodel,"
    return _Loader(net, weights.read(model) if model else {}, origin, selection).graph(outputs)


def outline(path: files.PathLike, selection: Selection) -> Outline:
    net = Net(locate(path, selection.prototxt)[0])
    outputs = {name: net.names[name] for name in selection.outputs if name in net.names} or net.outputs()
    fed = [*net.inputs, *(net.names[name] for name in selection.inputs if name in net.names)]

    def names(blobs: Iterable[Blob]) -> list[str]:
        return [net.labels.get(blob, blob.name) for blob in blobs]

    needed = net.needed(outputs.values(), given=fed)
    steps = [Step([layer.name], names(layer.bottoms), names(layer.tops)) for layer in needed]
    shapes: dict[str, Dims | None] = dict.fromkeys(names(fed))
    for source in net.sources:
        declared = layers.translate(source, [], weights.Blobs([], ""), fed=True)
        shapes.update(zip(names(source.tops), (x.shape for x in declared), strict=True))
    return Outline(shapes, names(outputs.values()), steps)


def _default_outputs(net: Net) -> dict[str, Blob]:
    outputs = net.outputs()
    if not outputs:
        raise InvalidModelError("the net computes no output")
    if scoring := [layer.name for layer in net.layers if layer.scores]:
        log.warning(
            "the training layers %s are left out, with any softmax inside them; the outputs are %s",
            _listed(scoring),
            _listed(outputs),
        )
    return outputs


class _Loader:
    def __init__(self, net: Net, stored: weights.Weights, origin: str, selection: Selection) -> None:
        self.net = net
        self.arrays = weights.assign(net.layers, stored)
        self.origin = origin
        self.selection = selection
        self.cuts = {net.names[name]: name for name in selection.inputs if name in net.names}
        self.carried: dict[Value, Value] = {}  # the inputs for recurrent states, each with its next value
        self.values: dict[Blob, Value] = {
            blob: Value(Type(F32, selection.shapes[name]), name)
            for blob, name in self.cuts.items()
            if name in selection.shapes and blob not in net.inputs
        }

    def graph(self, outputs: dict[str, Blob]) -> Graph:
        collector = ProblemCollector()
        collector.problems += self.net.problems
        # A cut with no given shape gets it from the layers ahead of it.
        for layer in self.net.needed([*outputs.values(), *self.cuts], given=set(self.values)):
            with collector.node(layer.name, layer.type):
                layers.check(layer)
                if all(blob in self.values for blob in layer.bottoms):
                    self._translate(layer)
        collector.check()
        results = {name: self.values[blob] for name, blob in outputs.items()}
        inputs = self._inputs(outputs.values(), Graph((), results))
        uses = Graph((), results).use_counts()
        carried = {x: y for x, y in self.carried.items() if uses[x]}
        state.announce([x.name for x in carried])
        self.selection.check_shapes_used([x.name for x in (*inputs, *carried)])
        return Graph([*inputs, *carried], results | {state.next_name(x.name): y for x, y in carried.items()})

    def _inputs(self, outputs: Iterable[Blob], graph: Graph) -> list[Value]:
        """Those that were named, then any of the net's own that the outputs still need."""
        outputs = set(outputs)
        reached = outputs.union(*(layer.bottoms for layer in self.net.needed(outputs, self.cuts)))
        if idle := [name for blob, name in self.cuts.items() if blob not in reached]:
            raise UsageError(f"the outputs do not depend on the input {_listed(idle)}")
        own = [self.values[blob] for blob in self.net.inputs if blob in reached and blob not in self.cuts]
        if self.cuts:
            uses = graph.use_counts()
            if own := [x for x in own if uses[x]]:
                log.warning("the outputs also need the input %s", _listed(x.name for x in own))
        return [*(self.values[blob] for blob in self.cuts), *own]

    def _translate(self, layer: CaffeLayer) -> None:
        fed = layer in self.net.sources
        blobs = weights.Blobs(self.arrays.get(layer, []), self.origin)
        carried: list[tuple[Value, Value]] = []
        results = layers.translate(
            layer, [self.values[blob] for blob in layer.bottoms], blobs, fed=fed, carried=carried
        )
        for name, (x, following) in zip(state_names(layer), carried, strict=False):
            x.name = name
            self.carried[x] = following
        for top, value in zip(layer.tops, results, strict=True):
            if fed:
                name = self.cuts.get(top, top.name)
                value = Value(Type(F32, self._input_shape(layer, top, name, value.shape)), name)
            elif top in self.cuts:
                value = Value(value.type, self.cuts[top])
            value.name = value.name or self.net.labels.get(top, "")
            self.values.setdefault(top, value)

    def _input_shape(self, layer: CaffeLayer, top: Blob, name: str, declared: Dims) -> Dims:
        guessed = layer.type in DATA_LAYERS or not any(declared)
        if guessed and name in self.selection.shapes:
            return self.selection.shapes[name]
        if layer.type in DATA_LAYERS:
            declared = (self.selection.batch or 1, *declared[1:])
        if len(declared) == 4 and declared[1] is None:
            declared = (declared[0], self._channels(top), *declared[2:])
        return self.selection.shape_of(name, declared) or ()

    def _channels(self, blob: Blob) -> Dim:
        """What a convolution that reads `blob` expects, for an input that does not say."""
        for layer, arrays in self.arrays.items():
            if layer.type == "Convolution" and blob in layer.bottoms and arrays and arrays[0].ndim == 4:
                return arrays[0].shape[1] * field(field(layer.fields, "convolution_param", dict, {}), "group", int, 1)
        return None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
