"""Making an int8 file saturate on stock's GPU backends, which ignore annotations and compute in float.

A tensor that may leave its grid's range is clipped there. A clip is an op of its own, which the CPU runs in float. But
a layer's ReLU6 is free, so a tensor that goes from one layer to others is scaled until its range is 0 to 6.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Op, Value, named, ops, replay
from mnnconv.ir.names import scaled_name
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.movement import REARRANGING, moves
from mnnconv.schema.weights import Int8Weights

Range = tuple[float, float]

_UNBOUNDED = (-math.inf, math.inf)
_RANGES: dict[Op, Range] = {ops.Unary("sigmoid"): (0, 1), ops.Unary("tanh"): (-1, 1)}


def may_saturate(x: Value, grid: Grid) -> bool:
    """Whether `x` may pass the grid's range by over a step, if each rounded tensor before it keeps to its own."""
    low, high = _range(x)
    return low < grid.ends.low - grid.scale or high > grid.ends.high + grid.scale


def _range(x: Value) -> Range:
    while x.node and _keeps_range(x.node):
        x = x.inputs[0]
    if isinstance(x.op, ops.Dequantize) and (grid := Grid.of(x)):
        return grid.ends.low, grid.ends.high
    match x.op:
        case ops.Softmax():
            return 0, 1
        case ops.Clip():
            low, high = x.op.eval(np.array(_range(x.inputs[0]), F32)).tolist()
            return low, high
        case ops.Conv(act=ops.Clip(low, high)) | ops.Dense(act=ops.Clip(low, high)):
            return low, high
        case ops.Concat():
            lows, highs = zip(*map(_range, x.inputs), strict=True)
            return min(lows), max(highs)
        case ops.Unary():
            return _RANGES.get(x.op, _UNBOUNDED)
    return _UNBOUNDED


def _keeps_range(node: Node) -> bool:
    """Whether each result lies among the first input's elements and zero, which is on every grid."""
    match node.op:
        case ops.Pool() | ops.Resize(mode="nearest" | "linear") | ops.Reduce(kind="mean" | "max" | "min"):
            return True
    return moves(node) and not isinstance(node.op, ops.Concat)


def scale_to_relu6(graph: Graph) -> Graph:
    """The same integers, with other scales. A scaled tensor is named for its factor."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
    scaler = _Scaler(graph, readers)
    for node in graph.nodes:
        if isinstance(node.op, ops.Dequantize):
            scaler.choose(node.output)
    for node in graph.nodes:
        with named(node.name):
            scaler.visit(node)
    return Graph(graph.inputs, {name: scaler.mapping.get(y, y) for name, y in graph.outputs.items()})


class _Scaler:
    def __init__(self, graph: Graph, readers: dict[Value, list[Node]]) -> None:
        self.readers = readers
        self.outputs = set(graph.results)
        self.uses = graph.use_counts()
        #: The file holds each of these tensors divided by 2 to this power.
        self.exponents: dict[Value, float] = {}
        self.mapping: dict[Value, Value] = {}

    def choose(self, y: Value) -> None:
        """Scale the Dequantize `y`, if a layer can put the factor in and layers can take it out."""
        q = y.inputs[0]
        grid = Grid.of(y)
        if grid is None or not isinstance(q.op, ops.Quantize) or Grid.of(q) != grid or self.uses[q] > 1:
            return
        before, x = [y, q], q.inputs[0]
        while isinstance(x.op, (*REARRANGING, ops.Clip)) and self.uses[x] == 1:
            grid = grid.within(x.op) if isinstance(x.op, ops.Clip) else grid
            before.append(x)
            x = x.inputs[0]
        if not self._is_layer(x) or self.uses[x] > 1:
            return
        grid = grid.within(getattr(x.op, "act", None))
        if grid.low != grid.zero or grid.high == grid.zero or grid.is_relu6 or (after := self._moved(y)) is None:
            return
        self.exponents |= dict.fromkeys([x, *before, *after], round(math.log2(grid.ends.high / 6), 7))

    def _moved(self, y: Value) -> list[Value] | None:
        """The tensors through which `y` reaches layers, or None if anything else reads it."""
        found = [y]
        for x in found:
            if x in self.outputs:
                return None
            for node in self.readers[x]:
                if moves(node) and not isinstance(node.op, ops.Concat):
                    found.append(node.output)
                elif not isinstance(node.op, ops.Shape) and not self._is_layer(node.output):
                    return None
        return found

    def _is_layer(self, y: Value) -> bool:
        if not isinstance(y.op, ops.Conv | ops.Dense):
            return False
        _, w, bias = y.inputs
        return bias.fixed and self.uses[w] == 1 and Int8Weights.of(w, w.dim(0)) is not None

    def visit(self, node: Node) -> None:
        if not any(x in self.exponents for x in (*node.inputs[:1], *node.outputs)) or isinstance(node.op, ops.Shape):
            replay([node], self.mapping)
            return
        y, (x, *rest) = node.output, (self.mapping.get(x, x) for x in node.inputs)
        exponent = self.exponents.get(y, 0)
        factor = 2.0**-exponent
        match node.op:
            case ops.Conv() | ops.Dense():
                w, bias = rest
                weights = Int8Weights.of(w, w.dim(0))
                assert weights
                ratio = factor * 2.0 ** self.exponents.get(node.inputs[0], 0)
                w = replace(weights, scale=weights.scale.astype(float) * ratio).value(w.type.sizes)
                act = node.op.act and _scaled_clip(node.op.act, factor)
                result = replace(node.op, act=act)(x, w, bias * factor)
            case ops.Quantize() | ops.Dequantize():
                result = node.op(x, rest[0] * Const(np.float32(factor)), rest[1])
            case ops.Clip():
                result = _scaled_clip(node.op, factor)(x)
            case _:
                result = node.op(x, *rest)
        result.name = scaled_name(y.name or node.name, exponent) if exponent else y.name
        self.mapping[y] = result


def _scaled_clip(clip: ops.Clip, factor: float) -> ops.Clip:
    return ops.Clip(clip.low * factor, clip.high * factor)
