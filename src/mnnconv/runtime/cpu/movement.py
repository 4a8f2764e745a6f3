"""Ops that rearrange elements. Most only make another view of their input."""

from __future__ import annotations

import math

from mnnconv.ir import I32, Const, Node, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.strided import PASS_COST, copy, dense, leading_order, surround
from mnnconv.runtime.cpu.tensor import Sizes, Tensor


def transpose(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Transpose)
    b[node.output] = b[node.inputs[0]].transpose(node.op.perm)
    return "view"


def broadcast(node: Node, b: Builder) -> str:
    b[node.output] = b[node.inputs[0]].broadcast(node.types[0].sizes)
    return "view"


def strided_slice(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Slice)
    source, starts, ends = node.inputs
    x = b[source]
    for cut in zip(node.op.axes, starts.items, ends.items, node.op.steps, strict=True):
        x = x.slice(*cut)
    b[node.output] = x
    return "view"


def reshape(node: Node, b: Builder) -> str:
    x, shape = b[node.inputs[0]], node.types[0].sizes
    if view := x.reshape(shape):
        b[node.output] = view
        return "view"
    target = b.dense_output(node.output, _order_after_reshape(x, shape)).reshape(x.shape)
    copy(b, x, target or b.dense_output(node.output).view(x.shape, Tensor.empty(x.shape).strides))
    return "copy"


def _order_after_reshape(x: Tensor, shape: Sizes) -> Sizes:
    """The axis that takes in the innermost one of `x` stays innermost, so that channels stay last."""
    innermost = next(axis for axis in reversed(x.order) if x.shape[axis] > 1)
    unit = math.prod(x.shape[innermost + 1 :])
    heir = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) > unit)
    return (*(axis for axis in range(len(shape)) if axis != heir), heir)


def concat(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Concat)
    joined, axis, parts = node.output, node.op.axis, [b[x] for x in node.inputs]
    y = b[joined] if joined in b else b.output(joined, leading_order(joined.type.sizes, parts))
    start, copied = 0, False
    for part in parts:
        place = y.slice(axis, start, start := start + part.shape[axis])
        if part != place:
            copy(b, part, place)
            copied = True
    return "copy" if copied else "in place"


def tile(node: Node, b: Builder) -> str:
    x = b[node.inputs[0]]
    y = b.output(node.output, x.order)
    for axis in reversed(range(x.rank)):
        y, x = y.split(axis, y.shape[axis] // x.shape[axis], x.shape[axis]), x.unsqueeze(axis)
    copy(b, x, y)
    return "copy"


def can_pad(node: Node) -> bool:
    """A margin that mirrors or wraps is one copy, if it is no wider than the input."""
    assert isinstance(node.op, ops.Pad)
    x, widths, _ = node.inputs
    if not isinstance(widths, Const):
        return False
    sizes = [x.type.sizes[axis] - (node.op.mode == "reflect") for axis in node.op.axes]
    return node.op.mode in ("constant", "edge") or bool((widths.array.max(1) <= sizes).all())


def pad(node: Node, b: Builder) -> str:
    op = node.op
    assert isinstance(op, ops.Pad)
    source, amounts, fill = node.inputs
    x = b[source]
    y = b.output(node.output, x.order)
    given = dict(zip(op.axes, zip(amounts.items[::2], amounts.items[1::2], strict=True), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    if op.mode == "constant":
        surround(b, x, y, widths, b[fill])
        return "copy"
    regions = [y]  # each has the margins of one axis fewer than the one before
    for axis, (before, _) in enumerate(widths):
        regions.append(regions[-1].slice(axis, before, before + x.shape[axis]))
    copy(b, x, regions[-1])
    for axis, (before, after) in reversed(list(enumerate(widths))):
        whole, filled = regions[axis], regions[axis + 1]
        head, tail = _margins(filled, axis, before, after, op.mode)
        copy(b, head, whole.slice(axis, 0, before))
        copy(b, tail, whole.slice(axis, before + x.shape[axis], None))
    return "copy"


def _margins(x: Tensor, axis: int, before: int, after: int, mode: ops.PadMode) -> tuple[Tensor, Tensor]:
    size = x.shape[axis]
    if mode == "edge":
        return x.slice(axis, 0, 1), x.slice(axis, -1, None)
    if mode == "wrap":
        return x.slice(axis, size - before, None), x.slice(axis, 0, after)
    mirror, skip = x.slice(axis, None, None, -1), int(mode == "reflect")
    return mirror.slice(axis, size - skip - before, size - skip), mirror.slice(axis, skip, skip + after)


def can_gather(node: Node) -> bool:
    return node.inputs[1].dtype == I32 or isinstance(node.inputs[1], Const)


def gather(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Gather)
    source, positions = node.inputs
    x, axis, added = b[source], node.op.axis, positions.rank
    if isinstance(positions, Const) and positions.array.size == 1:
        index = positions.items[0] % x.shape[axis]
        b[node.output] = x.slice(axis, index, index + 1).split(axis, *positions.type.sizes)
        return "view"
    order = x.order
    x = dense(b, x, order)
    indices = dense(b, Tensor.of(positions.array.astype(I32)) if isinstance(positions, Const) else b[positions])
    renumbered = (range(axis, axis + added) if i == axis else [i if i < axis else i + added - 1] for i in order)
    y = b.dense_output(node.output, [i for group in renumbered for i in group])
    inner = math.prod(x.shape[i] for i in order[order.index(axis) + 1 :])
    items = y.size // inner
    sizes = {"size": x.shape[axis], "count": indices.size, "bytes": inner * x.itemsize}
    b.call("gather", items, items * b.machine.vectors(inner) * PASS_COST, x=x, indices=indices, y=y, **sizes)
    return "gather"
