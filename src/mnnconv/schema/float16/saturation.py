"""Keeping infinities out.

Arithmetic in float16 overflows to infinity, but stock converts constants with saturation. So `min(inf, x)` changes
nothing in float32, and limits `x` to 65504 in float16. The constant comes first, because x86 then keeps a NaN in `x`.
"""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import Const, Value, ops
from mnnconv.schema.float16.limits import LARGEST, number
from mnnconv.schema.idioms import unreshaped


def bounded_below(x: Value) -> Value:
    return ops.Binary("max")(-math.inf, x)


def exact_reciprocal(y: Value) -> Value | None:
    """Stock's RECIPROCAL and RSQRT are estimates of 8 bits. The result saturates, so that 0 times it is still 0."""
    match y:
        case Value(op=ops.Unary("reciprocal"), inputs=[x]):
            return ops.Binary("min")(math.inf, 1.0 / x)
        case Value(op=ops.Unary("rsqrt"), inputs=[x]):
            return ops.Binary("min")(math.inf, 1.0 / ops.Unary("sqrt")(x))
    return None


def finite_scores(y: Value) -> Value | None:
    """A score plus a mask of -65504 can overflow, and the softmax of a row of infinities is NaN."""
    if not isinstance(y.op, ops.Softmax):
        return None
    scores = unreshaped(y.inputs[0])[-1]
    if scores.op not in (ops.Binary("add"), ops.Binary("sub")):
        return None
    is_bias = any(isinstance(x, Const) and np.abs(x.array).max() < LARGEST / 4 for x in scores.inputs)
    return None if is_bias else y.op(bounded_below(y.inputs[0]))


def unsaturated(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Binary("max"), inputs=[bound, x]) if bound.rank == 0 and number(bound) == -math.inf:
            return x
        case Value(op=ops.Binary("min"), inputs=[bound, x]) if bound.rank == 0 and number(bound) == math.inf:
            return _plain_reciprocal(x)
    return None


def _plain_reciprocal(y: Value) -> Value:
    match y:
        case Value(op=ops.Binary("div"), inputs=[one, x]) if one.rank == 0 and number(one) == 1:
            return ops.Unary("rsqrt")(x.inputs[0]) if x.op == ops.Unary("sqrt") else ops.Unary("reciprocal")(x)
    return y
