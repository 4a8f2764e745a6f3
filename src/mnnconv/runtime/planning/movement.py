"""Ops that rearrange elements. Most only make another view of their input."""

from __future__ import annotations

import math

from mnnconv.ir import Const, LateConst, Node, ops
from mnnconv.runtime.planning.layout import ViewTable, leading_order, surround
from mnnconv.runtime.planning.view import Sizes, View


def transpose(node: Node, b: ViewTable) -> str:
    assert isinstance(node.op, ops.Transpose)
    b[node.output] = b[node.inputs[0]].transpose(node.op.perm)
    return "view"


def broadcast(node: Node, b: ViewTable) -> str:
    b[node.output] = b[node.inputs[0]].broadcast(node.types[0].sizes)
    return "view"


def strided_slice(node: Node, b: ViewTable) -> str:
    assert isinstance(node.op, ops.Slice)
    source, starts, ends = node.inputs
    x = b[source]
    for cut in zip(node.op.axes, starts.items, ends.items, node.op.steps, strict=True):
        x = x.slice(*cut)
    b[node.output] = x
    return "view"


def gather_one(node: Node, b: ViewTable) -> bool:
    """Make a Gather of one constant index a view. Returns whether it was such a one."""
    assert isinstance(node.op, ops.Gather)
    source, positions = node.inputs
    if not isinstance(positions, Const) or positions.array.size != 1:
        return False
    x, axis = b[source], node.op.axis
    index = positions.items[0] % x.shape[axis]
    b[node.output] = x.section(axis, index, 1).split(axis, *positions.type.sizes)
    return True


def reshape(node: Node, b: ViewTable) -> str:
    x, shape = b[node.inputs[0]], node.types[0].sizes
    if view := x.reshape(shape):
        b[node.output] = view
        return "view"
    target = b.dense_output(node.output, _order_after_reshape(x, shape)).reshape(x.shape)
    b.copy(x, target or b.dense_output(node.output).view(x.shape, View.empty(x.shape).strides))
    return "copy"


def _order_after_reshape(x: View, shape: Sizes) -> Sizes:
    """The axis that takes in the innermost one of `x` stays innermost, so that channels stay last."""
    innermost = next(axis for axis in reversed(x.order) if x.shape[axis] > 1)
    unit = math.prod(x.shape[innermost + 1 :])
    absorbing = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) > unit)
    return (*(axis for axis in range(len(shape)) if axis != absorbing), absorbing)


def concat(node: Node, b: ViewTable) -> str:
    assert isinstance(node.op, ops.Concat)
    joined, axis, parts = node.output, node.op.axis, [b[x] for x in node.inputs]
    y = b[joined] if joined in b else b.output(joined, leading_order(joined.type.sizes, parts))
    copied = False
    for part, place in zip(parts, y.sections(axis, [part.shape[axis] for part in parts]), strict=True):
        if part != place:
            b.copy(part, place)
            copied = True
    return "copy" if copied else "in place"


def tile(node: Node, b: ViewTable) -> str:
    x = b[node.inputs[0]]
    y = b.output(node.output, x.order)
    for axis in reversed(range(x.rank)):
        y, x = y.split(axis, y.shape[axis] // x.shape[axis], x.shape[axis]), x.unsqueeze(axis)
    b.copy(x, y)
    return "copy"


def can_pad(node: Node) -> bool:
    """A margin that mirrors or wraps is one copy, if it is no wider than the input."""
    assert isinstance(node.op, ops.Pad)
    x, widths, _ = node.inputs
    if not isinstance(widths, Const | LateConst):
        return False
    if node.op.mode in ("constant", "edge"):
        return True
    skipped = 1 if node.op.mode == "reflect" else 0  # the edge itself is not mirrored
    pairs = zip(node.op.axes, widths.items[::2], widths.items[1::2], strict=True)
    return all(max(before, after) <= x.type.sizes[axis] - skipped for axis, before, after in pairs)


def pad(node: Node, b: ViewTable) -> str:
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
        regions.append(regions[-1].section(axis, before, x.shape[axis]))
    b.copy(x, regions[-1])
    for axis, (before, after) in reversed(list(enumerate(widths))):
        whole, filled = regions[axis], regions[axis + 1]
        head, tail = _margins(filled, axis, before, after, op.mode)
        b.copy(head, whole.slice(axis, 0, before))
        b.copy(tail, whole.slice(axis, before + x.shape[axis], None))
    return "copy"


def _margins(x: View, axis: int, before: int, after: int, mode: ops.PadMode) -> tuple[View, View]:
    size = x.shape[axis]
    if mode == "edge":
        return x.slice(axis, 0, 1), x.slice(axis, -1, None)
    if mode == "wrap":
        return x.slice(axis, size - before, None), x.slice(axis, 0, after)
    mirror, skip = x.slice(axis, None, None, -1), int(mode == "reflect")
    return mirror.slice(axis, size - skip - before, size - skip), mirror.slice(axis, skip, skip + after)
