"""Running sums. OpenCL gets one from the end wrong, and Vulkan one of exactly two entries."""

from __future__ import annotations

from dataclasses import replace

from mnnconv.ir import Value, build, ops
from mnnconv.schema.idioms import again, depends_on_shapes_alone, same

_WRONG_LENGTH = 2
# The zeros before an axis that may have that length. Even an empty one is then longer.
_SPARE_ENTRIES = _WRONG_LENGTH + 1


def forward_cumsum(y: Value) -> Value | None:
    if not isinstance(op := y.op, ops.CumSum) or not op.reverse:
        return None
    return replace(op, reverse=False)(y.inputs[0].slice(op.axis, step=-1)).slice(op.axis, step=-1)


def plain_cumsum(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Slice(), inputs=[Value(op=ops.CumSum() as op, inputs=[flipped]) as result, *_]):
            if not op.reverse and _is_flip(y, op.axis) and _is_flip(flipped, op.axis):
                return again(result, flipped.inputs[0], reverse=True)
    return None


def _is_flip(y: Value, axis: int) -> bool:
    if y.op != ops.Slice((axis,), (-1,)):
        return False
    x = y.inputs[0]
    return y.shape == x.shape if x.shape[axis] is not None else same(y, x.slice(axis, step=-1))


def _lengthened(x: Value, axis: int) -> Value:
    return build.pad(x, [*[(0, 0)] * axis, (_SPARE_ENTRIES, 0)])


def _is_lengthened(x: Value, axis: int) -> bool:
    return isinstance(x.op, ops.Pad) and same(x, _lengthened(x.inputs[0], axis))


def longer_cumsum(y: Value) -> Value | None:
    if not isinstance(op := y.op, ops.CumSum) or (x := y.inputs[0]).shape[op.axis] not in (_WRONG_LENGTH, None):
        return None
    if _is_lengthened(x, op.axis) or depends_on_shapes_alone(x):
        return None
    return op(_lengthened(x, op.axis)).slice(op.axis, _SPARE_ENTRIES)


def plain_length(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Slice(), inputs=[Value(op=ops.CumSum() as op, inputs=[longer]) as result, *_]):
            rest = result.slice(op.axis, _SPARE_ENTRIES, result.shape[op.axis])
            if not op.reverse and _is_lengthened(longer, op.axis) and same(y, rest):
                return again(result, longer.inputs[0])
    return None
