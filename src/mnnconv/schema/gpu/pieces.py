"""Softmax and reductions of very many rows, in pieces.

Vulkan's image build starts one work group for each row. Beyond a device's limit the result is garbage, with no error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mnnconv.ir import F32, Dim, Value, build, named, ops

#: The work groups along one axis that every Vulkan device can start, and the most on many.
MAX_ROWS = 65535
# Twice the pixels of a 4K image. Beyond that the pieces would swamp the file, so the op stays whole.
_MAX_ROWS_IN_PIECES = 256 * MAX_ROWS
#: The most samples or rows that get an op each, where a backend is right only for one.
MAX_APART = 64


def count_rows(shape: Sequence[Dim], axes: Sequence[int]) -> int:
    """The number of separate results along `axes`. An unknown size counts as 1."""
    return math.prod(1 if size is None else size for axis, size in enumerate(shape) if axis not in axes)


def _row_axes(y: Value) -> tuple[int, ...] | None:
    if type(y.op) is ops.Softmax:
        return (y.op.axis,)
    return y.op.axes if type(y.op) is ops.Reduce and y.dtype == F32 else None


def _result_axis(y: Value, axis: int) -> int:
    """Where an axis of the input lies in the result."""
    dropped = y.op.axes if isinstance(y.op, ops.Reduce) and not y.op.keepdims else ()
    return axis - sum(other < axis for other in dropped)


def in_pieces(y: Value) -> Value | None:
    """Cuts the outermost axis that is longer than 1. A piece that is still too large is cut again as it is lowered."""
    if (axes := _row_axes(y)) is None:
        return None
    if not MAX_ROWS < (rows := count_rows(y.inputs[0].shape, axes)) <= _MAX_ROWS_IN_PIECES:
        return None
    assert y.op
    (x,) = y.inputs
    axis, size = next((axis, size) for axis, size in enumerate(x.shape) if axis not in axes and size and size > 1)
    step = max(1, MAX_ROWS // (rows // size))
    pieces = [y.op(x.slice(axis, start, min(start + step, size))) for start in range(0, size, step)]
    return build.concat(pieces, _result_axis(y, axis))


def whole_of(parts: Sequence[Value], axis: int) -> Value | None:
    """The tensor that was sliced along `axis` into these parts."""
    position = 0
    for part in parts:
        if part.op != ops.Slice((axis,), (1,)) or part.inputs[0] is not parts[0].inputs[0]:
            return None
        if tuple(part.inputs[1].items) != (position,) or not (size := part.shape[axis]):
            return None
        position += size
    whole = parts[0].inputs[0]
    return whole if position == whole.shape[axis] else None


def joined(parts: Sequence[Value], axis: int) -> Value:
    return whole_of(parts, axis) or build.concat(parts, axis)


def plain_whole(y: Value) -> Value | None:
    """One op, for the same op on slices that make up a tensor."""
    first = y.inputs[0]
    if (axes := _row_axes(first)) is None or not isinstance(cut := first.inputs[0].op, ops.Slice):
        return None
    axis = cut.axes[0]
    if axis in axes or y.op != ops.Concat(_result_axis(first, axis)) or any(each.op != first.op for each in y.inputs):
        return None
    if not (x := whole_of([piece.inputs[0] for piece in y.inputs], axis)):
        return None
    assert y.node
    assert first.op
    with named(y.node.name):
        return first.op(x)
