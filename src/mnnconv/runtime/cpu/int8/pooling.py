"""Maxima and averages of bytes, over windows of one or two dimensions and over whole images."""

from __future__ import annotations

import math
from typing import Any

from mnnconv.ir import Node, Value, channels_last, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.images import cell_counts, image_arguments, pool_axis
from mnnconv.runtime.cpu.int8.operands import OutputStage, QuantizedInput
from mnnconv.runtime.cpu.int8.ops import MaxPool
from mnnconv.runtime.planning.layout import adjacent
from mnnconv.runtime.planning.view import View

MAX_CELLS = 1 << 23  # so that a sum of bytes fits in 32 bits


def can_pool(node: Node) -> bool:
    """A window that lies wholly in the padding has no maximum among bytes."""
    op, sizes = node.op, node.inputs[0].type.sizes[2:]
    assert isinstance(op, ops.Pool)
    axes = zip(sizes, node.types[0].sizes[2:], op.explicit_pads(sizes, op.window), strict=True)
    for axis, (size, outputs, (before, _)) in enumerate(axes):
        stride, window, dilation = op.strides[axis], op.window[axis], op.dilations[axis]
        if dilation == 1:
            all_inside = before < window and (outputs - 1) * stride < before + size
        else:
            all_inside = bool(cell_counts(outputs, window, stride, dilation, before, before + size).all())
        if not all_inside:
            return False
    return len(sizes) <= 2


def can_average(node: Node) -> bool:
    pool = _as_pool(node)
    return pool is not None and pool.kind == "average" and len(pool.window) <= 2 and math.prod(pool.window) < MAX_CELLS


def _as_pool(node: Node) -> ops.Pool | None:
    op, sizes = node.op, node.inputs[0].type.sizes[2:]
    if isinstance(op, ops.Reduce) and op.kind == "mean" and sizes and op.axes == tuple(range(2, 2 + len(sizes))):
        ones = (1,) * len(sizes)
        return ops.Pool(strides=ones, dilations=ones, pads=((0, 0),) * len(sizes), kind="average", window=sizes)
    return op if isinstance(op, ops.Pool) else None


def maximum(node: Node, b: Builder) -> str:
    assert isinstance(node.op, MaxPool)
    _pool(b, node.op.pool, b[node.inputs[0]], node.output)
    return "int8 max pool"


def average(stage: OutputStage, b: Builder) -> str:
    node = stage.nodes[0]
    pool, x = _as_pool(node), QuantizedInput.of(node.inputs[0])
    assert pool is not None
    _pool(b, pool, b[x.integers], stage.output, x_zero=x.zero, scale=x.scale / stage.step, last=stage.rounding)
    return stage.describe("average pool")


def _pool(b: Builder, pool: ops.Pool, source: View, result: Value, **settings: Any) -> None:
    x, y = adjacent(b, source.move(1, -1)), b.output(result, channels_last(result.rank)).move(1, -1)
    while y.rank < x.rank:  # a mean that drops its axes
        y = y.unsqueeze(1)
    sizes = x.shape[1:-1], y.shape[1:-1]
    down, across = (0, 1) if x.rank == 4 else (None, 0)
    windows = pool_axis(pool, "down", down, *sizes) | pool_axis(pool, "across", across, *sizes)
    if x.rank == 3:
        x, y = x.unsqueeze(1), y.unsqueeze(1)
    work = b.machine.vectors(y.size) * math.prod(pool.window)
    b.call("int8_pool", y.shape[0] * y.shape[1], work, **image_arguments(x, y), **windows, **settings)
