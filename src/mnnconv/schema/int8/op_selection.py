"""Which ops of a quantized graph stock is to run in int8.

Those are layers, activations, sums and products that have rounded inputs and a rounded result, and the data
movement between them. They form islands, bounded by three markers that `annotate` later removes. Any other Quantize is
written as float arithmetic, because an annotation rounds a tensor only for the int8 ops that read it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import F32, Graph, Node, Op, Value, named, ops, replay
from mnnconv.schema import tables as t
from mnnconv.schema.int8.activations import TABULATED, int8_activation
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.layers import int8_layer, may_ignore_range
from mnnconv.schema.int8.markers import ENTER, LEAVE, RESULT, marked
from mnnconv.schema.int8.movement import REARRANGING, moves
from mnnconv.schema.int8.saturation import may_saturate, scale_to_relu6
from mnnconv.schema.rules import ANY, PACKED, Native

_ARITHMETIC: dict[Op, str] = {ops.Binary("add"): "ADD", ops.Binary("sub"): "SUB", ops.Binary("mul"): "MUL"}
_MAX_FLOAT = float(np.finfo(F32).max)


@dataclass(frozen=True)
class _Int8Tensor:
    """A tensor inside an island."""

    value: Value
    grid: Grid


def islands(graph: Graph, weight_copies: int, *, zero_points: bool, saturate: bool) -> Graph:
    """Without `zero_points`, no layer in int8 gets weights that have one. With `saturate`, a GPU clips too."""
    if not any(isinstance(node.op, ops.Quantize) for node in graph.nodes):
        return graph
    graph = scale_to_relu6(graph) if saturate else graph
    builder = _IslandBuilder(graph, weight_copies, zero_points, saturate)
    for node in graph.nodes:
        with named(node.name):
            builder.visit(node)
    return Graph(graph.inputs, {name: builder.in_float.get(y, y) for name, y in graph.outputs.items()})


class _IslandBuilder:
    """Gives each value a float form and, where it can, an int8 one. Only the forms that are read get written."""

    def __init__(self, graph: Graph, weight_copies: int, zero_points: bool, saturate: bool) -> None:
        self.uses = graph.use_counts()
        self.weight_copies = weight_copies
        self.zero_points = zero_points
        self.saturate = saturate
        self.in_float: dict[Value, Value] = {}
        self.in_int8: dict[Value, _Int8Tensor] = {}
        #: For a Quantize whose input is on its grid already, or is computed in int8: its dequantized result.
        self.rounded: dict[Value, Value] = {}

    def visit(self, node: Node) -> None:
        replay([node], self.in_float)
        y = node.outputs[0] if node.types else None
        if y is None or y.fixed or y.type.size == 0:
            return
        grid = Grid.of(y)
        if grid and isinstance(node.op, ops.Quantize):
            self._quantize(node, y, grid)
        elif grid:
            self._dequantize(node.inputs[0], y, grid)
        elif moves(node):
            self._move(node, y)

    def _quantize(self, node: Node, q: Value, grid: Grid) -> None:
        x = node.inputs[0]
        if x in self.in_int8 and self.in_int8[x].grid == grid:
            inside, self.rounded[q] = self.in_int8[x].value, self.in_float.get(x, x)
        elif computed := self._computed(x, grid):
            inside, self.rounded[q] = computed, marked(LEAVE, computed, grid)
        else:
            inside = self._entered(x, grid)
        self.in_int8[q] = _Int8Tensor(inside, grid)
        if q in self.rounded:
            self.in_float[q] = node.op(self.rounded[q], *node.inputs[1:])

    def _dequantize(self, q: Value, y: Value, grid: Grid) -> None:
        if q in self.in_int8 and self.in_int8[q].grid == grid:
            self.in_int8[y] = self.in_int8[q]
            if q in self.rounded:
                self.in_float[y] = self.rounded[q]
        else:
            self.in_int8[y] = _Int8Tensor(marked(ENTER, self.in_float.get(y, y), grid), grid)

    def _move(self, node: Node, y: Value) -> None:
        count = len(node.inputs) if isinstance(node.op, ops.Concat) else 1
        parts = [self.in_int8[x] for x in node.inputs[:count] if x in self.in_int8]
        if y.dtype == F32 and len(parts) == count and len({part.grid for part in parts}) == 1:
            moved = node.op(*(part.value for part in parts), *self._floats(node.inputs[count:]))
            self.in_int8[y] = _Int8Tensor(moved, parts[0].grid)

    def _floats(self, values: tuple[Value, ...]) -> list[Value]:
        return [self.in_float.get(x, x) for x in values]

    def _entered(self, x: Value, grid: Grid) -> Value:
        """Entering early moves bytes in place of floats, and lets a graph's input carry the annotation itself."""
        source, steps = self._chain_to(x, REARRANGING)
        inside = marked(ENTER, self.in_float.get(source, source), grid)
        if self.saturate and may_saturate(x, grid):
            inside = _clipped(inside, grid.ends)
        return self._reapplied(steps, inside)

    def _chain_to(self, x: Value, kinds: tuple[type, ...]) -> tuple[Value, list[Node]]:
        """The tensor from which ops of these kinds, with no other reader, lead to `x`; and those ops in order."""
        steps: list[Node] = []
        while x.node and isinstance(x.op, kinds) and self.uses[x] == 1:
            steps.insert(0, x.node)
            x = x.inputs[0]
        return x, steps

    def _reapplied(self, steps: list[Node], x: Value) -> Value:
        for step in steps:
            if not isinstance(step.op, ops.Clip):
                x = step.op(x, *self._floats(step.inputs[1:]))
        return x

    def _computed(self, x: Value, grid: Grid) -> Value | None:
        """`x` rounded to `grid` by the int8 op that computes it, if there is one.

        On a CPU the grid's range does any clipping, unless `may_ignore_range`. Stock's GPU backends ignore annotations,
        so clips are written too, and with `saturate` so is the range.
        """
        y, steps = self._chain_to(x, (*REARRANGING, ops.Clip))
        if y.node is None or self.uses[y] > 1 or not y.inputs or y.inputs[0] not in self.in_int8:
            return None
        clip = _combined([getattr(y.op, "act", None), *(step.op for step in steps)])
        grid = grid.within(clip)
        saturates = self.saturate and may_saturate(x, grid)
        with named(y.node.name):
            if isinstance(y.op, ops.Conv | ops.Dense):
                flag = _activation_flag(clip, grid)
                result = self._layer(replace(y.op, act=flag), grid, *y.inputs)
            elif isinstance(y.op, ops.Unary) and y.op in TABULATED:
                source, flag = self.in_int8[y.inputs[0]], None
                result = int8_activation(y.op, source.value, source.grid, grid)
            else:
                flag = ops.RELU if grid.low == grid.zero and not saturates else None
                result = self._arithmetic(y, flag, grid) if y.op in _ARITHMETIC else None
            unclamped = may_ignore_range(y) and (grid.low > -127 or grid.high < 127)
            clip = grid.ends if saturates else clip
            if result is not None and (unclamped or _clips_further(clip, flag, grid)):
                result = _clipped(result, clip)
        clips = [step for step in steps if isinstance(step.op, ops.Clip)]
        if result is not None and clips == steps[: len(clips)]:
            result.name = clips[-1].output.name if clips else y.name
        return result and self._reapplied(steps, result)

    def _arithmetic(self, y: Value, relu: ops.Clip | None, grid: Grid) -> Value | None:
        """Stock broadcasts in float. Its fused ReLU is wrong in int8, so the ReLU follows as an op of its own.

        On Arm it leaves out the elements after the last multiple of 4, of which a packed tensor has none.
        """
        a, b = y.inputs
        if b not in self.in_int8 or a.shape != b.shape or y.op is None:
            return None
        operands = self.in_int8[a].value, self.in_int8[b].value
        if math.prod(size or 1 for size in y.shape) % 4 == 0:
            result = y.op(*operands)
        elif 2 <= y.rank <= 5:
            table = t.BinaryOp(opType=_ARITHMETIC[y.op], T="DT_FLOAT")
            result = Native("BinaryOp", table, (y.type,), PACKED * 2)(*operands)
        else:
            return None
        if relu:
            result = Native("ReLU", t.Relu(), (y.type,), ANY)(result)
        return marked(RESULT, result, grid)

    def _layer(self, op: ops.Conv | ops.Dense, grid: Grid, x: Value, w: Value, bias: Value) -> Value | None:
        if not bias.fixed or not w.fixed or self.uses[w] > self.weight_copies or w.rank > 4:
            return None
        source = self.in_int8[x]
        return int8_layer(op, source.value, w, bias, source.grid, grid, zero_points=self.zero_points)


def _clipped(x: Value, clip: ops.Clip) -> Value:
    bounds = t.Relu6(minValue=max(clip.low, -_MAX_FLOAT), maxValue=min(clip.high, _MAX_FLOAT))
    return Native("ReLU6", bounds, (x.type,), ANY)(x)


def _combined(steps: Sequence[Op | None]) -> ops.Clip:
    """The one clip that does what the clips among `steps` do."""
    ends = np.array([-np.inf, np.inf], F32)
    for op in steps:
        ends = op.eval(ends) if isinstance(op, ops.Clip) else ends
    return ops.Clip(*ends.tolist())


def _activation_flag(clip: ops.Clip, grid: Grid) -> ops.Clip | None:
    """The activation that a layer's table can say. TFLite often leaves a ReLU6 to the range alone."""
    if grid.low != grid.zero:
        return None
    return ops.RELU6 if clip.high == 6 or grid.is_relu6 else ops.RELU


def _clips_further(clip: ops.Clip, flag: ops.Clip | None, grid: Grid) -> bool:
    """Whether `clip` does more than the activation `flag`, or than a range from -127, as stock's quantizer gives."""
    if clip.high == math.inf:
        return not flag and grid.low > -127
    return flag != ops.RELU6 or min(clip.high, grid.ends.high) < 6 - grid.scale / 2
