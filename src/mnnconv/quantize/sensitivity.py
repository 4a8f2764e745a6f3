"""Which roundings hurt the outputs most, found by running the float model with only some of them in place.

A tensor is rounded as long as the op that makes it or any op that reads it runs in int8. So what is ranked is not
layers but sources of noise, each with all the layers that must be float to silence it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.ir import F32, Graph, Node, Value, ops
from mnnconv.metrics.meter import ErrorMeter
from mnnconv.metrics.parts import OutputParts
from mnnconv.quantize.dynamic import rounded_at_run_time
from mnnconv.quantize.heads import SplitHead, detector_head
from mnnconv.quantize.inference import Runner, counted
from mnnconv.quantize.placement import Placement
from mnnconv.quantize.qdq import build
from mnnconv.quantize.reconstruction import Fitted
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.movement import REARRANGING

#: A rounded tensor, or a node whose weights are rounded.
Source = Value | Node

_SAMPLES = 8
_CLEAN = 10**-3.0  # 30 dB
# In a chaotic model any rounding makes much noise, so the search for dominant tensors halves only so many groups.
_MOST_SEARCHES = 16
# How many runs of consecutive tensors the noise is shared out over.
_STRETCHES = 8
# A tensor dominates if it makes this share of all activations' noise, and this many times an even share.
_DOMINANT_SHARE, _DOMINANT_FACTOR = 0.12, 4


class Probe:
    def __init__(self, graph: Graph, placement: Placement, grids: Mapping[Value, Grid], runner: Runner) -> None:
        head = detector_head(graph)  # the box of a query that finds nothing may be anywhere
        results = [graph.outputs[head.scores]] if isinstance(head, SplitHead) else graph.results
        self.graph = Graph.positional(graph.inputs, dict.fromkeys(map(_before_squashing, results)))
        self.placement, self.grids = placement, grids
        self.runner = replace(runner, samples=spread(runner.samples, _SAMPLES))
        self.exact = list(self.runner.stream(self.graph, self.graph.results))
        self.signal = np.array([_power(arrays) for arrays in zip(*self.exact, strict=True)])
        parts = OutputParts(self.graph)
        self.partitions = [parts.at([array.shape for array in sample.read()]) for sample in self.runner.samples]
        #: Noise power over signal power at the outputs, for each source that was measured alone.
        self.noise: dict[Source, float] = {}
        self.needs: dict[Source, set[Node]] = defaultdict(set)
        for node, y in placement.results.items():
            for x in (y, *(placement.source(x) for x in node.inputs if not x.fixed)):
                self.needs[x].add(node)
        self.needs.update({node: {node} for node in placement.weighted})

    def _measure(self, tensors: Sequence[Value], layers: Mapping[Node, Fitted], *, dynamic: bool = False) -> float:
        """The relative noise power of the worst output, or part of one, with only these roundings in place."""
        graph = build(self.graph, self.placement, {x: self.grids[x] for x in tensors}, layers)
        graph = rounded_at_run_time(graph) if dynamic else graph
        meters = {name: ErrorMeter() for name in self.graph.outputs}
        results = self.runner.stream(graph, graph.results)
        for exact, actual, partitions in zip(self.exact, results, self.partitions, strict=True):
            for (name, meter), expected, array in zip(meters.items(), exact, actual, strict=True):
                meter.add(np.nan_to_num(array), expected, partitions.get(name))
        wholes = (meter.whole.noise / signal for meter, signal in zip(meters.values(), self.signal, strict=True))
        return float(max(*wholes, *(meter.worst().rel_l2 ** 2 for meter in meters.values())))

    @cached_property
    def total(self) -> float:
        """The noise of all the rounded tensors."""
        return self._measure(self.placement.rounded, {})

    def stretches(self, floats: Collection[Node], tolerated: float) -> dict[frozenset[Node], float]:
        """Runs of int8 ops with the noise of each, if the tensors that `floats` leave rounded make too much."""
        if self.total <= tolerated:
            return {}
        order = {node: position for position, node in enumerate(self.placement.results)}
        tensors = [x for x in self.placement.rounded if not self.needs[x].issubset(floats)]
        if floats and self._measure(tensors, {}) <= tolerated:
            return {}
        tensors.sort(key=lambda x: min(order[node] for node in self.needs[x]))
        length = math.ceil(len(tensors) / _STRETCHES) or 1
        runs = [tensors[start : start + length] for start in range(0, len(tensors), length)]
        return {
            frozenset(node for x in run for node in self.needs[x]): self._measure(run, {})
            for run in counted(runs, "Locating the noise")
        }

    def dominant(self) -> list[Value]:
        """The few tensors that make much of the noise, worst first. Only a noisy half is searched further."""
        tensors, total = self.placement.rounded, self.total
        if total < _CLEAN:
            return []
        least = total * max(_DOMINANT_SHARE, _DOMINANT_FACTOR / len(tensors))
        groups = [(tensors, total)]
        for _ in range(_MOST_SEARCHES):
            if not (noisy := [entry for entry in groups if len(entry[0]) > 1 and entry[1] > least]):
                break
            groups.remove(worst := max(noisy, key=lambda entry: entry[1]))
            group, middle = worst[0], len(worst[0]) // 2
            groups += [(half, self._measure(half, {})) for half in (group[:middle], group[middle:])]
        found = {group[0]: noise for group, noise in groups if len(group) == 1 and noise > least}
        self.noise.update(found.items())
        return sorted(found, key=lambda x: -found[x])

    def ranking(self, layers: Mapping[Node, Fitted], dynamic: Collection[Node]) -> Iterator[set[Node]]:
        """Groups of layers to leave in float, each the one that silences the most noise for its size."""
        sources: list[Source] = [*self.placement.rounded, *layers]
        for source in counted([source for source in sources if source not in self.noise], "Ranking layers"):
            if isinstance(source, Value):
                self.noise[source] = self._measure([source], {})
            else:
                alone = {source: replace(layers[source], bias=layers[source].lone_bias)}
                self.noise[source] = self._measure([], alone, dynamic=source in dynamic)
        needs = {source: set(self.needs[source]) for source in sources}
        while needs:
            silenced = {
                source: sum(self.noise[other] for other, rest in needs.items() if rest <= nodes) / len(nodes)
                for source, nodes in needs.items()
            }
            group = needs[max(silenced, key=silenced.__getitem__)]
            yield group
            needs = {source: nodes - group for source, nodes in needs.items() if nodes - group}

    def effect(self, node: Node) -> float | None:
        """The measured noise at the outputs from a node's weights, its result, and an input that only it rounds."""
        sources = [node, self.placement.results.get(node), *(x for x in node.inputs if x in self.placement.entries)]
        known = [self.noise[source] for source in sources if source is not None and source in self.noise]
        return sum(known) if known else None


def _finite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array.astype(float), posinf=0, neginf=0)


def _power(arrays: Sequence[np.ndarray]) -> float:
    """Of an output about its mean. Scores often share a large offset, which says nothing and would hide the noise."""
    values = np.concatenate([_finite(array).reshape(-1) for array in arrays])
    return (float(values.var() * values.size) or float(values @ values) or 1.0) if values.size else 1.0


def _before_squashing(y: Value) -> Value:
    """The scores behind probabilities or labels, whose noise shows in every sample and not only in close calls."""
    inner = y
    while isinstance(inner.op, (*REARRANGING, ops.Cast)):
        inner = inner.inputs[0]
    squashed = isinstance(inner.op, ops.Softmax | ops.ArgReduce) or inner.op == ops.Unary("sigmoid")
    return _before_squashing(inner.inputs[0]) if squashed and inner.inputs[0].dtype == F32 else y
