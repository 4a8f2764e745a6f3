"""Maxima and minima of integers, and their positions.

OpenCL starts such a reduction from an undefined value. With buffers, its ArgMax picks any of equal values.
"""

from __future__ import annotations

from dataclasses import replace

from mnnconv.ir import BOOL, F32, I32, Value, build, ops
from mnnconv.schema.idioms import again, depends_on_shapes_alone, same, source_through
from mnnconv.schema.integers import Ranges

_SHL, _SHR, _AND, _OR = ops.Binary("shl"), ops.Binary("shr"), ops.Binary("and"), ops.Binary("or")
# Float16 holds every integer of this many bits, with either sign.
_DIGIT_BITS = 11
_GREATEST_DIGIT = (1 << _DIGIT_BITS) - 1
_MOST_DIGITS = 3


def logic_by_counting(y: Value) -> Value | None:
    if type(op := y.op) is not ops.Reduce or y.dtype != BOOL:
        return None
    flags, count = y.inputs[0].astype(I32), replace(op, kind="sum")
    return ops.Binary("gt")(count(flags), 0) if op.kind == "max" else ops.Binary("eq")(count(1 - flags), 0)


def extreme_by_digits(y: Value, ranges: Ranges) -> Value | None:
    """Floats are reduced instead: one digit at a time, of as many as the integers may have."""
    if type(op := y.op) is not ops.Reduce or op.kind not in ("max", "min") or y.dtype in (F32, BOOL):
        return None
    if depends_on_shapes_alone(x := y.inputs[0]):
        return None
    digits = next(n for n in range(1, _MOST_DIGITS + 1) if ranges[x].magnitude <= 1 << n * _DIGIT_BITS)
    if any(x.shape[axis] is None for axis in op.axes):  # our reader restores these, with the extreme of nothing
        digits = max(digits, 2)
    extreme = _by_digits(replace(op, keepdims=True), x.astype(I32), digits).astype(y.dtype)
    return extreme if op.keepdims else extreme.squeeze(*op.axes)


def _by_digits(op: ops.Reduce, x: Value, digits: int) -> Value:
    if digits == 1:
        return op(x.astype(F32)).astype(I32)
    return _with_last_digit(op, x, _by_digits(op, _SHR(x, _DIGIT_BITS), digits - 1))


def _with_last_digit(op: ops.Reduce, x: Value, leading: Value) -> Value:
    """An element that lacks the extreme's `leading` digits is clamped, so that its last digit cannot win."""
    least = _SHL(leading, _DIGIT_BITS)
    clamped = ops.Binary("max")(x, least) if op.kind == "max" else ops.Binary("min")(x, _OR(least, _GREATEST_DIGIT))
    return _OR(least, _by_digits(op, _AND(clamped, _GREATEST_DIGIT), 1))


def plain_extreme(y: Value) -> Value | None:
    """Two digits. Of three, the leading two have been read as one reduction already."""
    if y.op != _OR or y.dtype != I32:
        return None
    leading, reduced = source_through(y, ops.Binary, ops.Binary), source_through(y.inputs[1], ops.Cast)
    x = reduced and source_through(reduced, ops.Reduce, ops.Cast, ops.Binary, ops.Binary)
    if not (leading and reduced and x) or type(op := reduced.op) is not ops.Reduce:
        return None
    if op.kind not in ("max", "min") or not op.keepdims or x.dtype != I32:
        return None
    shifted = _SHR(x, _DIGIT_BITS)
    leads = same(leading, op(shifted)) or same(leading, _by_digits(op, shifted, 1))
    return again(reduced, x) if leads and same(y, _with_last_digit(op, x, leading)) else None


def first_extreme(y: Value) -> Value | None:
    """Among integers and flags, equal values are the rule. So this is the least position that has the extreme."""
    if not isinstance(op := y.op, ops.ArgReduce):
        return None
    (x,) = y.inputs
    if isinstance(x.op, ops.Cast) and x.inputs[0].dtype == BOOL:
        x = x.inputs[0]
    if x.dtype == F32:
        return None
    is_extreme = ops.Binary("eq")(x, ops.Reduce(op.kind, (op.axis,), keepdims=True)(x))
    positions = build.arange(x.dim(op.axis)).unsqueeze(*range(1, x.rank - op.axis))
    return ops.Reduce("min", (op.axis,), op.keepdims)(ops.Select()(is_extreme, positions, x.dim(op.axis)))
