"""Which roundings hurt the outputs most, found by running the float model with only some of them in place.

A tensor is rounded as long as the op that makes it or any op that reads it runs in int8. So what is ranked is not
layers but sources of noise, each with all the layers that must be float to silence it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.ir import F32, Graph, Node, Value, ops
from mnnconv.metrics.meter import ErrorMeter
from mnnconv.metrics.parts import OutputParts
from mnnconv.quantize.inference import Runner, counted
from mnnconv.quantize.placement import Placement
from mnnconv.quantize.qdq import build
from mnnconv.quantize.reconstruction import Fitted
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.op_selection import REARRANGING

#: A rounded tensor, or a node whose weights are rounded.
Source = Value | Node

_SAMPLES = 8
_CLEAN = 10**-3.0  # 30 dB
# A tensor dominates if it makes this share of all activations' noise, and this many times an even share.
_DOMINANT_SHARE, _DOMINANT_FACTOR = 0.12, 4


class Probe:
    def __init__(self, graph: Graph, placement: Placement, grids: Mapping[Value, Grid], runner: Runner) -> None:
        self.graph = Graph.positional(graph.inputs, dict.fromkeys(map(_before_squashing, graph.results)))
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

    def _measure(self, tensors: Sequence[Value], layers: Mapping[Node, Fitted]) -> float:
        """The relative noise power of the worst output, or part of one, with only these roundings in place."""
        graph = build(self.graph, self.placement, {x: self.grids[x] for x in tensors}, layers)
        meters = {name: ErrorMeter() for name in self.graph.outputs}
        results = self.runner.stream(graph, graph.results)
        for exact, actual, partitions in zip(self.exact, results, self.partitions, strict=True):
            for (name, meter), expected, array in zip(meters.items(), exact, actual, strict=True):
                meter.add(np.nan_to_num(array), expected, partitions.get(name))
        wholes = (meter.whole.noise / signal for meter, signal in zip(meters.values(), self.signal, strict=True))
        return float(max(*wholes, *(meter.worst().rel_l2 ** 2 for meter in meters.values())))

    def dominant(self) -> list[Value]:
        """The few tensors that make much of the noise, worst first. Only a noisy half is searched further."""
        tensors = self.placement.rounded
        total = self._measure(tensors, {})
        if total < _CLEAN:
            return []
        least = total * max(_DOMINANT_SHARE, _DOMINANT_FACTOR / len(tensors))
        found, pending = [], [(tensors, total)]
        while pending:
            group, noise = pending.pop()
            if noise > least and len(group) == 1:
                self.noise[group[0]] = noise
                found += group
            elif noise > least:
                halves = group[: len(group) // 2], group[len(group) // 2 :]
                pending += [(half, self._measure(half, {})) for half in halves]
        return sorted(found, key=lambda x: -self.noise[x])

    def ranking(self, layers: Mapping[Node, Fitted]) -> Iterator[set[Node]]:
        """Groups of layers to leave in float, each the one that silences the most noise for its size."""
        sources: list[Source] = [*self.placement.rounded, *layers]
        for source in counted([source for source in sources if source not in self.noise], "Ranking layers"):
            if isinstance(source, Value):
                self.noise[source] = self._measure([source], {})
            else:
                self.noise[source] = self._measure([], {source: replace(layers[source], bias=layers[source].lone_bias)})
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
