"""An estimate of a model's time in stock MNN on a phone, for each way of computing its layers.

What an element costs is fitted to the per-op times of the benchmark networks in stock's x86 wheel. What a product
costs is not: that wheel has no int8 dot product, and takes 0.022 ns for either kind. An Arm core has vectors of half
the width, and from sdot on does four int8 products in the time of a float one. Only the ratios matter.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mnnconv.ir import Graph, Node, Op, Value, ops
from mnnconv.quantize.placement import Placement, is_depthwise, is_layer
from mnnconv.runtime.backend import flops
from mnnconv.schema.int8.movement import moves


@dataclass(frozen=True)
class _Kernel:
    """Nanoseconds for a multiply-add, for an element of the result, and for an element of the unfolded input."""

    product: float
    result: float
    patch: float


_FLOAT, _WINOGRAD = _Kernel(0.044, 0.0, 0.25), _Kernel(0.022, 1.2, 0.0)
_STATIC = _Kernel(0.011, 0.7, 0.17)
# Any but a pointwise layer unfolds its input in float, and rounds each element once for every window that it is in.
_DYNAMIC_POINTWISE, _DYNAMIC_WINDOWED = _Kernel(0.011, 0.45, 0.77), _Kernel(0.011, 0.45, 3.6)
_FLOAT_DEPTHWISE, _STATIC_DEPTHWISE = _Kernel(0.065, 0.35, 0.0), _Kernel(0.065, 0.7, 0.0)
# Nanoseconds for an element. An int8 sum is one pass on Arm; x86 has no vector kernel for it, and takes 8.
_PASS, _CONVERSION, _LOOKUP = 0.4, 0.4, 0.95
_FLOAT_ACTIVATIONS: Mapping[Op, float] = {ops.Unary("silu"): 1.2, ops.Unary("gelu"): 4.2, ops.Unary("gelu_tanh"): 2.4}


class Costs:
    """`sized` gives each value of `graph` the shape that it has on a sample. Times are in nanoseconds."""

    def __init__(self, graph: Graph, sized: Mapping[Value, Value]) -> None:
        self.graph, self._sized = graph, sized
        self.in_float = {node: self._float_time(node) for node in graph.nodes}

    def times(self, placement: Placement, *, low_memory: bool) -> dict[Node, float]:
        """Each node's time. A conversion between float and int8 counts towards the int8 op that needs it."""
        times = dict(self.in_float)
        if low_memory:
            times |= {node: self.dynamic_time(node) for node in placement.dynamic}
        times |= {node: self._static_time(node) for node in placement.results}
        makers = self.int8_makers(placement)
        converted: dict[Value, Node] = {}
        for node in self.graph.nodes:
            if node in placement.results:
                converted |= {x: node for x in node.inputs if not x.fixed and x not in makers}
            elif not isinstance(node.op, ops.Shape) and makers.keys().isdisjoint(node.outputs):
                converted |= {x: makers[x][0] for x in node.inputs if x in makers}
        for x, node in converted.items():
            times[node] += _CONVERSION * self._size(x)
        return times

    def total(self, placement: Placement, *, low_memory: bool) -> float:
        return sum(self.times(placement, low_memory=low_memory).values())

    def int8_makers(self, placement: Placement) -> dict[Value, list[Node]]:
        """For each tensor that stock holds as int8, the ops that computed its elements."""
        makers = {y: [node] for node, y in placement.results.items()}
        for node in filter(moves, self.graph.nodes):
            parts = node.inputs if isinstance(node.op, ops.Concat) else node.inputs[:1]
            if all(x in makers for x in parts):
                makers[node.output] = list(dict.fromkeys(maker for x in parts for maker in makers[x]))
        return makers

    def dynamic_time(self, layer: Node) -> float:
        pointwise = {*layer.inputs[1].shape[2:], *getattr(layer.op, "strides", ())} <= {1}
        return self._layer_time(layer, _DYNAMIC_POINTWISE if pointwise else _DYNAMIC_WINDOWED)

    def _static_time(self, node: Node) -> float:
        if is_layer(node):
            return self._layer_time(node, _STATIC_DEPTHWISE if is_depthwise(node) else _STATIC)
        return self._size(node.output) * (_LOOKUP if isinstance(node.op, ops.Unary) else _PASS)

    def _float_time(self, node: Node) -> float:
        if is_layer(node):
            if is_depthwise(node):
                return self._layer_time(node, _FLOAT_DEPTHWISE)
            direct = self._layer_time(node, _FLOAT)
            return min(direct, self._layer_time(node, _WINOGRAD)) if _suits_winograd(node) else direct
        passes = sum(map(self._size, node.outputs)) * _FLOAT_ACTIVATIONS.get(node.op, _PASS)
        twin = self._sized.get(node.outputs[0], node.outputs[0]).node if node.outputs else None
        known = twin and all(x.type.static for x in (*twin.inputs, *twin.outputs))
        return passes + (flops(twin) / 2 * _FLOAT.product if twin and known else 0)

    def _layer_time(self, layer: Node, kernel: _Kernel) -> float:
        outputs, *rest = layer.inputs[1].type.sizes
        results, depth = self._size(layer.output), math.prod(rest)
        return results * (depth * kernel.product + kernel.result + depth / outputs * kernel.patch)

    def _size(self, x: Value) -> int:
        """A size that depends on the data counts as 1."""
        return math.prod(1 if size is None else size for size in self._sized.get(x, x).shape)


def _suits_winograd(layer: Node) -> bool:
    kernel = layer.inputs[1].type.sizes[2:]
    square = len(kernel) == 2 and kernel[0] == kernel[1] > 1
    return square and isinstance(layer.op, ops.Conv) and {*layer.op.strides, *layer.op.dilations} == {1}
