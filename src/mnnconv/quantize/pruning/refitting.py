"""Fits each layer, in order, to give the unpruned model's result from the inputs that the pruned model gives it.

Both models keep their full shapes here: the pruned one has zeros for the weights that read removed units.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import Graph, Node, Type, Value, ancestors, ops, replay
from mnnconv.passes.channels.removal import Parameters, parameters_of
from mnnconv.passes.channels.tracing import Channels, channel_axis
from mnnconv.quantize.inference import Runner, counted
from mnnconv.quantize.layer_inputs import patches, random_positions
from mnnconv.quantize.placement import readers_of
from mnnconv.quantize.pruning import regression
from mnnconv.quantize.pruning.selection import with_parameters
from mnnconv.quantize.reconstruction import samples_that_fit

_MEMORY = 1600 << 20
# A layer is fitted to this many positions, and this many numbers, at most.
_MAX_ROWS, _MAX_CELLS = 1 << 14, 1 << 25

Arrays = list[np.ndarray]


def refit(
    channels: Channels, removed: np.ndarray, start: Mapping[Node, Parameters], runner: Runner
) -> dict[Node, Parameters]:
    """`start` has the parameters of the layers that read removed units. Those and all later layers are fitted."""
    graph, fitted = channels.graph, dict(start)
    runner = replace(runner, samples=samples_that_fit(graph, runner, _MEMORY))
    exact, pruned = _Progress(graph, runner, {}), _Progress(graph, runner, fitted)
    for fit in counted(list(_fits(channels, removed, start)), "Fitting layers"):
        tensors = [fit.layer.inputs[0], *filter(None, [fit.shortcut])]
        parameters = fitted.get(fit.layer) or parameters_of(fit.layer)
        fitted[fit.layer] = fit.run(parameters, exact.advance(tensors), pruned.advance(tensors))
    return fitted


def _fits(channels: Channels, removed: np.ndarray, changed: Mapping[Node, Parameters]) -> Iterator[_LayerFit]:
    """Of two layers whose results are added, the later one takes up the error of both."""
    readers, layers = readers_of(channels.graph), set(channels.layers)
    earlier: set[Node | None] = {None}
    affected: set[Node | None] = set(changed)

    def kept(x: Value, count: int) -> np.ndarray:
        return np.flatnonzero(~removed[channels.units(x)]) if x in channels.tracks else np.arange(count)

    for node in channels.graph.nodes:
        earlier.add(node)
        if any(x.node in affected for x in node.inputs):
            affected.add(node)
        if node not in affected or node not in layers or not isinstance(node.op, ops.Conv | ops.Dense):
            continue
        (x, w, _), y, clip, shortcut = node.inputs, node.output, node.op.act, None
        match readers[y]:
            case [Node(op=ops.Binary("add"), inputs=(a, b)) as total] if not clip and a.shape == b.shape:
                other = b if a is y else a
                if other.node in layers and other.node not in earlier:
                    continue
                if other.node in earlier and other is not y and not other.fixed:
                    y, shortcut = total.output, other
        match readers[y]:
            case [Node(op=ops.Clip() as after)] if not clip:
                clip = after
        yield _LayerFit(node, shortcut, clip or ops.Clip(), kept(x, w.dim(1)), kept(node.output, w.dim(0)))


class _Progress:
    """A model that has run on all samples as far as it was asked to. `parameters` may grow for the layers ahead."""

    def __init__(self, graph: Graph, runner: Runner, parameters: Mapping[Node, Parameters]) -> None:
        self._runner, self._parameters = runner, parameters
        self._unread = graph.use_counts()
        self._known = [dict(zip(graph.inputs, sample.read(), strict=True)) for sample in runner.samples]

    def advance(self, tensors: Sequence[Value]) -> list[Arrays]:
        """The arrays of `tensors` for each sample. Only what a node that has not run will read is kept."""
        held = set(self._known[0])
        nodes = list(ancestors(tensors, stop=held.__contains__))
        self._unread.subtract(x for node in nodes for x in node.inputs if not x.fixed)
        mapping = {x: Value(x.type) for node in nodes for x in node.inputs if x in held}
        reads = list(mapping)
        replay(nodes, mapping)
        makes = [y for node in nodes for y in node.outputs if self._unread[y] and not y.fixed]
        if makes:
            part = Graph.positional([mapping[x] for x in reads], [mapping[y] for y in makes])
            inputs = [[known[x] for x in reads] for known in self._known]
            results = self._runner.results(with_parameters(part, self._parameters), inputs)
            self._known = [
                {x: array for x, array in (*known.items(), *zip(makes, arrays, strict=True)) if self._unread[x]}
                for known, arrays in zip(self._known, results, strict=True)
            ]
        return [[known[x] for x in tensors] for known in self._known]


@dataclass(frozen=True)
class _LayerFit:
    """What is fitted is clip(layer + shortcut)."""

    layer: Node
    shortcut: Value | None
    clip: ops.Clip
    #: The channels that stay.
    inputs: np.ndarray
    outputs: np.ndarray

    def run(self, start: Parameters, exact: Sequence[Arrays], pruned: Sequence[Arrays]) -> Parameters:
        """`exact` and `pruned` have the layer's input and its shortcut, for each sample."""
        comparable = [(a, b) for a, b in zip(exact, pruned, strict=True) if self._is_comparable(a, b)]
        if not comparable:
            return start
        exact, pruned = zip(*comparable, strict=True)
        w, bias = (array.copy() for array in start)
        count = math.ceil(min(_MAX_ROWS, _MAX_CELLS / w[0].size) / len(comparable))
        wanted = self._results(parameters_of(self.layer), exact, count, np.arange(w.shape[1]))[1]
        x, given, samples = self._results(start, pruned, count, self.inputs)
        change, shift = regression.correction(x, given, wanted, self.clip, samples)
        w[np.ix_(self.outputs, self.inputs)] += change.T.reshape(len(self.outputs), len(self.inputs), *w.shape[2:])
        bias[self.outputs] += shift
        return w, bias

    def _is_comparable(self, exact: Arrays, pruned: Arrays) -> bool:
        """After a choice such as NMS, the models' shapes may differ. A size that is open may also broadcast."""
        if [x.shape for x in exact] != [x.shape for x in pruned] or not exact[0].size:
            return False
        result = self.layer.op.infer(Value(Type.of(exact[0])), *self.layer.inputs[1:])
        return all(x.shape == result.shape for x in exact[1:])

    def _results(
        self, parameters: Parameters, arrays: Sequence[Arrays], count: int, inputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At `count` positions of each sample: the patches of `inputs`, the results before the clip, and the sample.

        The positions depend on the sample's number alone.
        """
        axis, (w, bias) = channel_axis(self.layer), parameters
        rows, shortcuts = [], []
        for number, (x, *shortcut) in enumerate(arrays):
            rows.append(patches(self.layer, [x.take(inputs, axis)], count, np.random.default_rng(number))[0][0])
            for array in shortcut:
                places = np.moveaxis(array, axis, -1)
                chosen = random_positions(places.shape[:-1], count, np.random.default_rng(number))
                shortcuts.append(places[chosen].take(self.outputs, 1))
        x = np.concatenate(rows)
        y = x @ w[np.ix_(self.outputs, inputs)].reshape(len(self.outputs), -1).T + bias[self.outputs]
        if shortcuts:
            y += np.concatenate(shortcuts)
        return x, y, np.repeat(np.arange(len(rows)), list(map(len, rows)))
