"""Quantizing, dequantizing, tables, and the sums and products of two tensors of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mnnconv.ir import Node, Value, channels_last, ops
from mnnconv.ir.symbolic import hint
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow
from mnnconv.runtime.cpu.int8.operands import OutputStage, QuantizedInput, is_bytes
from mnnconv.runtime.cpu.loops import loops_of, walk_of
from mnnconv.runtime.cpu.script import PASS_COST
from mnnconv.runtime.cpu.windows import FEW_CHANNELS
from mnnconv.runtime.planning.fusion import NO_CLIP
from mnnconv.runtime.planning.layout import dense_copy, leading_order
from mnnconv.runtime.planning.view import View

ADD, SUBTRACT, MULTIPLY = ops.Binary("add"), ops.Binary("sub"), ops.Binary("mul")


def quantize(flow: Dataflow, stage: OutputStage, b: Builder) -> str:
    """An image that a window will read gets its channels last while it is still floats, which transpose faster."""
    x, y = b[stage.nodes[0].inputs[0]], stage.output
    readers = (user for reader in flow.readers[y] for user in flow.readers[reader.output])
    windowed = any(isinstance(user.op, ops.Windowed) for user in readers) and x.rank > 2 and x.shape[1] > FEW_CHANNELS
    order = channels_last(x.rank) if windowed else x.order
    _compute(b, "quantize", [x], y, order, mix={"a_scale": stage.step}, last=stage.rounding)
    return "quantize"


def dequantize(node: Node, b: Builder) -> str:
    x, floats = QuantizedInput.of(node.output), OutputStage([node], NO_CLIP, None).rounding
    _compute(b, "dequantize", [b[x.integers]], node.output, mix={"a_scale": x.scale, "a_zero": x.zero}, last=floats)
    return "dequantize"


def look_up(node: Node, b: Builder) -> str:
    q, table = node.inputs
    _compute(b, "translate", [b[q]], node.output, table=b[table])
    return "int8 table"


def can_combine(node: Node) -> bool:
    return node.op in (ADD, SUBTRACT, MULTIPLY) and all(map(is_bytes, node.inputs))


def combine(stage: OutputStage, b: Builder) -> str:
    node = stage.nodes[0]
    assert isinstance(node.op, ops.Binary)
    first, second = map(QuantizedInput.of, node.inputs)
    mix = mixture(first, replace(second, scale=-second.scale) if node.op == SUBTRACT else second, stage.step)
    if node.op == MULTIPLY:
        mix["a_scale"] *= second.scale
    operands = [b[first.integers], b[second.integers]]
    _compute(b, "multiply" if node.op == MULTIPLY else "mix", operands, stage.output, mix=mix, last=stage.rounding)
    return stage.describe(node.op.kind)


def mixture(a: QuantizedInput, b: QuantizedInput, step: float) -> dict[str, float]:
    """A C `mixture` that gives the sum of two values, in steps."""
    scales = {"a_scale": a.scale / step, "b_scale": b.scale / step}
    return {"a_zero": a.zero, "b_zero": b.zero, **scales, "offset": -(a.zero * a.scale + b.zero * b.scale) / step}


def _compute(
    b: Builder, op: str, operands: Sequence[View], result: Value, order: Sequence[int] | None = None, **settings: Any
) -> None:
    y = b.output(result, order or leading_order(result.type.sizes, operands))
    inner = next((axis for axis in reversed(y.order) if y.shape[axis] > 1), None)
    views = [x.broadcast(y.shape) for x in operands]
    views = [x if inner is None or x.strides[inner] == 1 else dense_copy(b, x, y.order) for x in views]
    tensors = dict(zip("ab", views, strict=False))
    loops = loops_of(y, views)
    items, walk = walk_of(loops, [f"{name}_strides" for name in ("y", *tensors)])
    b.call("int8_elementwise", items, b.machine.vectors(y.size) * PASS_COST, op=op, y=y, **tensors, **settings, **walk)
    # In place, a load would wait for the store of the row before, if whole vectors of that overlap it.
    ragged = loops[1][0] > 1 and hint(loops[0][0]) % (4 * b.machine.lanes)
    for x in () if ragged else views:
        if x.buffer.temporary and x.itemsize == y.itemsize and not y.buffer.overwrites:
            b.allow_in_place(x, y)
