"""Forms of ops that stay right in stock when a selection finds nothing, as a detector does in an empty image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mnnconv.ir import BOOL, F32, I32, Const, Value, as_value, build, ops
from mnnconv.ir.ops.reduction import limits
from mnnconv.schema.idioms import is_zero
from mnnconv.schema.selections import Selections


def safe_form(y: Value, selections: Selections) -> Value | None:
    """None if `y` needs no other form."""
    return _reduction_of_something(y, selections) or _padding_as_concat(y, selections)


def _neutral(kind: ops.ReduceKind, dtype: np.dtype) -> float | None:
    """An int64 is held in 32 bits."""
    least, greatest = limits(F32 if dtype == F32 else I32)
    return {"sum": 0, "prod": 1, "max": least, "min": greatest}.get(kind)


def _entries(x: Value, axis: int, count: int | Value, fill: Value) -> Value:
    return ops.Broadcast()(fill, build.vector(*(count if i == axis else size for i, size in enumerate(x.dims()))))


def with_neutral_entry(op: ops.Reduce, x: Value) -> Value:
    """`x` with one more entry along the reduced axis, which is then never empty."""
    (axis,) = op.axes
    return build.concat([_entries(x, axis, 1, Const(np.array(_neutral(op.kind, x.dtype), x.dtype))), x], axis)


def without_neutral_entry(kind: ops.ReduceKind, axes: Sequence[int], x: Value) -> Value:
    if not isinstance(x.op, ops.Concat) or list(axes) != [x.op.axis] or len(x.inputs) != 2:
        return x
    entry, rest = x.inputs
    entry = entry.inputs[0] if isinstance(entry.op, ops.Broadcast) else entry
    return rest if isinstance(entry, Const) and (entry.array == _neutral(kind, x.dtype)).all() else x


def _reduction_of_something(y: Value, selections: Selections) -> Value | None:
    """A maximum, a minimum or a mean of nothing crashes stock, or is 0. In MNN 3.0 to 3.2, a sum stays 0 in later runs.

    Reductions of flags and a mean of integers are written as sums, which then come here.
    """
    if type(op := y.op) is not ops.Reduce or y.dtype == BOOL:
        return None
    (x,) = y.inputs
    if (op.kind == "mean" and y.dtype != F32) or not selections.may_empty(x, *op.axes):
        return None
    if len(op.axes) > 1:
        for axis in op.axes:
            x = replace(op, axes=(axis,), keepdims=True)(x)
        return x if op.keepdims else x.squeeze(*op.axes)
    if op.kind != "mean":
        return op(with_neutral_entry(op, x))
    count = as_value(x.dim(op.axes[0])).astype(F32)
    return op(with_neutral_entry(replace(op, kind="sum"), x)) * (1.0 + 1.0 / count)


def _padding_as_concat(y: Value, selections: Selections) -> Value | None:
    """Stock pads an empty tensor with zeros, whatever the value is."""
    if not isinstance(op := y.op, ops.Pad) or op.mode != "constant":
        return None
    x, widths, fill = y.inputs
    if is_zero(fill) or not selections.may_empty(x, *op.axes):
        return None
    for i, axis in enumerate(op.axes):
        before, after = (_entries(x, axis, build.take(widths.reshape(-1), 2 * i + side), fill) for side in (0, 1))
        x = build.concat([before, x, after], axis)
    return x
