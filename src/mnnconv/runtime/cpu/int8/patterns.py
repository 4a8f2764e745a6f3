"""A Quantize or a Dequantize that a file spells out as arithmetic, which it does wherever stock runs in float."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, I8, I32, U8, Const, Value, ops
from mnnconv.schema.int8.grid import Grid


def as_quantization_op(y: Value) -> Value | None:
    """`y` as the result of one op, if it is clip(round(x / scale) + zero) as bytes, or (bytes - zero) * scale."""
    if y.dtype in (I8, U8) and isinstance(y.op, ops.Cast):
        steps, limits = y.inputs[0], np.iinfo(y.dtype)
        steps = steps.inputs[0] if steps.op == ops.Cast(I32) else steps
        if steps.op != ops.Clip(limits.min, limits.max):
            return None
        steps, zero = _without(steps.inputs[0], "add", 0)
        if steps.op != ops.Unary("round"):
            return None
        return _applied(ops.Quantize(), *_without(steps.inputs[0], "div", 1), zero, y.dtype)
    if y.op == ops.Binary("mul") and y.dtype == F32:
        steps, scale = _without(y, "mul", 1)
        steps, zero = _without(steps, "sub", 0)
        if isinstance(steps.op, ops.Cast) and (q := steps.inputs[0]).dtype in (I8, U8):
            return _applied(ops.Dequantize(), q, scale, zero, q.dtype)
    return None


def _without(y: Value, kind: str, neutral: float) -> tuple[Value, float]:
    """The two operands, if `y` is a tensor combined in that way with a number. Otherwise `y` and `neutral`."""
    match y.op, y.inputs:
        case ops.Binary(found), [x, Const(number)] if found == kind and number.size == 1 and x.shape == y.shape:
            return x, number.item()
    return y, neutral


def _applied(op: ops.Quantize | ops.Dequantize, x: Value, scale: float, zero: float, dtype: np.dtype) -> Value | None:
    limits = np.iinfo(dtype)
    if not (limits.min <= zero <= limits.max and zero == int(zero)):
        return None
    y = op(x, np.float32(scale), dtype.type(zero))
    return y if Grid.of(y) else None
