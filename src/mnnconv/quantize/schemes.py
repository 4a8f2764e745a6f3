"""How each layer is computed: in static int8, with its input rounded at run time (dynamic), or in float.

Stock has one switch for all layers that have int8 weights and no static ranges. In its low-memory mode they are
dynamic, and otherwise they compute in float.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from mnnconv.ir import Node, ops
from mnnconv.quantize.costs import Costs
from mnnconv.quantize.placement import Placement, is_layer, place

# Below this many nanoseconds a model's time is mostly that of calling its ops, and the estimates say nothing.
_LEAST_TIME = 50_000
# A scale for each token loses far less than one for all, so static dense layers must be this many times as fast.
_DENSE_HANDICAP = 2
# The low-memory mode is asked of an app only if it brings the time down to this share.
_WORTH_A_SETTING = 0.9
# In that mode, static ranges that together save less than this share of the time are not worth their error.
_NEGLIGIBLE = 0.02
# The share of the weights that may stay in float because their layers would be slower if dynamic.
_FLOAT_WEIGHTS = 0.02
# The share of the time saved by int8 that the first convolutions may cost in float. They make the most noise.
_FOR_FIRST_LAYERS = 0.05
# The share of the time saved by int8 that may be given back for accuracy.
_GIVEN_BACK = 0.5


@dataclass(frozen=True)
class Scheme:
    #: The ops without static ranges.
    unrounded: frozenset[Node] = frozenset()
    #: The layers that keep float weights, as int8 would save them little time or none.
    floats: frozenset[Node] = frozenset()
    low_memory: bool = False

    def with_floats(self, layers: Collection[Node]) -> Scheme:
        return replace(self, floats=self.floats.union(layers))


class Planner:
    """`floats` are the layers that stay in float whatever they cost."""

    def __init__(self, costs: Costs, floats: Collection[Node], *, may_be_dynamic: bool) -> None:
        self.costs, self.floats, self._may_be_dynamic = costs, frozenset(floats), may_be_dynamic
        self.float_time = sum(costs.in_float.values())

    @property
    def can_estimate(self) -> bool:
        return self.float_time >= _LEAST_TIME

    def placement(self, scheme: Scheme) -> Placement:
        return place(self.costs.graph, self.floats | scheme.floats, scheme.unrounded)

    def time(self, scheme: Scheme) -> float:
        return self.costs.total(self.placement(scheme), low_memory=scheme.low_memory)

    def choose(self, name: str) -> Scheme:
        """The scheme that `--scheme` names."""
        everything = frozenset(self.placement(Scheme()).results)
        if name == "weights":
            return Scheme(everything)
        if name == "dynamic":
            return self._in_low_memory(everything)
        if name == "static" or not self.can_estimate:
            return Scheme()
        savings = self._savings(low_memory=True)
        scheme = self._with_best_memory(_least_saving(savings, 0))
        if scheme.low_memory:
            return self._in_low_memory(_least_saving(savings, _NEGLIGIBLE * self.time(scheme)))
        return Scheme(_least_saving(self._savings(low_memory=False), 0))

    def first_layers(self, scheme: Scheme) -> list[Node]:
        """The convolutions at the start that are too thin to gain much from int8."""
        layers = [node for node in self.placement(scheme).weighted if is_layer(node)]
        start, room = self.time(scheme), _FLOAT_WEIGHTS * sum(map(_weight_count, layers))
        limit, count = start + _FOR_FIRST_LAYERS * (self.float_time - start), 0
        for i, node in enumerate(layers, 1):
            room -= _weight_count(node)
            if room < 0 or not isinstance(node.op, ops.Conv):
                break
            if self.time(scheme.with_floats(layers[:i])) <= limit:
                count = i
        return layers[:count]

    def time_limit(self, fastest: Scheme) -> float:
        """How slow the model may become for the sake of accuracy."""
        start = self.time(fastest)
        return start + _GIVEN_BACK * (self.float_time - start)

    def relaxed(
        self, scheme: Scheme, noises: Mapping[frozenset[Node], float], tolerated: float, limit: float
    ) -> Scheme:
        """`scheme` without static ranges in the groups of ops that make the most noise for the time that they save."""
        start = self.time(scheme)

        def without(base: Scheme, group: frozenset[Node]) -> Scheme:
            return self._with_best_memory(base.unrounded | group).with_floats(scheme.floats)

        added = {group: max(self.time(without(scheme, group)) - start, 1.0) for group in noises}
        noise = sum(noises.values())
        best = scheme
        for group in sorted(noises, key=lambda group: -noises[group] / added[group]):
            if noise > tolerated and self.time(trial := without(best, group)) <= limit:
                best, noise = trial, noise - noises[group]
        return best

    def _with_best_memory(self, unrounded: frozenset[Node]) -> Scheme:
        low, normal = self._in_low_memory(unrounded), Scheme(unrounded)
        return low if self._may_be_dynamic and self.time(low) < _WORTH_A_SETTING * self.time(normal) else normal

    def _in_low_memory(self, unrounded: frozenset[Node]) -> Scheme:
        scheme = Scheme(unrounded, low_memory=True)
        placement = self.placement(scheme)
        sizes = {node: _weight_count(node) for node in placement.weighted if is_layer(node)}
        losses = {node: self.costs.dynamic_time(node) - self.costs.in_float[node] for node in placement.dynamic}
        room, floats = _FLOAT_WEIGHTS * sum(sizes.values()), set()
        for node in sorted(losses, key=lambda node: -losses[node] / sizes[node]):
            if losses[node] > 0 and sizes[node] <= room:
                room -= sizes[node]
                floats.add(node)
        return scheme.with_floats(floats)

    def _savings(self, *, low_memory: bool) -> dict[frozenset[Node], float]:
        """The time that static ranges save in each island, less that of the conversions at its edges."""
        placement = self.placement(Scheme())
        static = self.costs.times(placement, low_memory=low_memory)
        otherwise = self.costs.times(self.placement(Scheme(frozenset(placement.results))), low_memory=low_memory)
        savings = {}
        for island in self._islands(placement):
            is_dense = not any(isinstance(node.op, ops.Conv) for node in island)
            handicap = _DENSE_HANDICAP if low_memory and is_dense else 1
            savings[island] = math.fsum(otherwise[node] - handicap * static[node] for node in island)
        return savings

    def _islands(self, placement: Placement) -> list[frozenset[Node]]:
        """The sets of int8 ops that hand int8 tensors to one another."""
        makers = self.costs.int8_makers(placement)
        islands: dict[Node, frozenset[Node]] = {}
        for node in placement.results:
            joined = frozenset([node]).union(*(islands[maker] for x in node.inputs for maker in makers.get(x, ())))
            islands |= dict.fromkeys(joined, joined)
        return list(dict.fromkeys(islands[node] for node in placement.results))


def _weight_count(layer: Node) -> int:
    return math.prod(layer.inputs[1].type.sizes)


def _least_saving(savings: Mapping[frozenset[Node], float], spare_time: float) -> frozenset[Node]:
    """The ops of the islands that save nothing, and of as many more as `spare_time` pays for."""
    nodes: set[Node] = set()
    for island in sorted(savings, key=savings.__getitem__):
        spare_time -= max(savings[island], 0)
        if spare_time >= 0:
            nodes |= island
    return frozenset(nodes)
