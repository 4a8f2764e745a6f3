"""Quantize and Dequantize, as float arithmetic."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, Const, Value, constant, ops
from mnnconv.schema.rules import Rules, Target

rules = Rules()


def _along(op: ops.Quantize | ops.Dequantize, x: Value, parameter: Value) -> Value:
    parameter = parameter.astype(F32)
    return parameter if op.axis is None else parameter.reshape(-1, *[1] * (x.rank - op.axis - 1))


@rules.lowers(ops.Quantize)
def lower_quantize(op: ops.Quantize, out: Target, x: Value, scale: Value, zero: Value) -> Value:
    limits = np.iinfo(zero.dtype)
    steps = ops.Unary("round")(x / _along(op, x, scale)) + _along(op, x, zero)
    return ops.Clip(float(limits.min), float(limits.max))(steps).astype(zero.dtype)


@rules.lowers(ops.Dequantize)
def lower_dequantize(op: ops.Dequantize, out: Target, q: Value, scale: Value, zero: Value) -> Value:
    if q.fixed and scale.fixed and zero.fixed:
        return Const(constant(op(q, scale, zero)))
    return (q.astype(F32) - _along(op, q, zero)) * _along(op, q, scale)
