"""Epsilons that float16 rounds to 0, in `x + epsilon` and `max(x, epsilon)`.

The epsilon is computed as `k / max(k / epsilon, x)`, with k = 2 ** -8. In float32 that is the epsilon, unless `x` is
so large that it makes no difference. In float16 the constant `k / epsilon` saturates at 65504, and the quotient is the
smallest positive number. It depends on `x` because stock would otherwise compute it ahead, in float32.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mnnconv.ir import F32, Const, Value, ops
from mnnconv.schema.float16.limits import SMALLEST, number

_NUMERATOR = 2.0**-8
# Below this, `_NUMERATOR / epsilon` overflows float32.
_LEAST_EPSILON = 1e-40


class _Guarded(NamedTuple):
    x: Value
    epsilon: Const


def _vanishes(value: float | None) -> bool:
    return value is not None and _LEAST_EPSILON < value <= SMALLEST / 2


def _guarded(y: Value) -> _Guarded | None:
    match y:
        case Value(op=ops.Clip(low, high), inputs=[x]) if _vanishes(low) and low < high:
            return _Guarded(x, Const(low))
        case Value(op=ops.Binary("add" | "max"), inputs=[x, Const() as epsilon] | [Const() as epsilon, x]):
            return _Guarded(x, epsilon) if _vanishes(number(epsilon)) else None
    return None


def surviving_epsilon(y: Value) -> Value | None:
    if (guarded := _guarded(y)) is None:
        return None
    x, epsilon = guarded
    computed = _NUMERATOR / ops.Binary("max")(_NUMERATOR / epsilon, x)
    if isinstance(y.op, ops.Clip):
        return ops.Clip(high=y.op.high)(ops.Binary("max")(x, computed))
    return y.op(x, computed) if y.op else None


def plain_epsilon(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Binary("add" | "max" as kind), inputs=[x, computed]) if epsilon := _epsilon(computed, x):
            is_clip = kind == "max" and epsilon.rank == 0
            return ops.Clip(epsilon.items[0])(x) if is_clip else ops.Binary(kind)(x, epsilon)
        case Value(op=ops.Clip(low, high), inputs=[Value(op=ops.Clip() as first, inputs=[x])]):
            if low == -math.inf and first.high == math.inf and _vanishes(first.low):
                return ops.Clip(first.low, high)(x)
    return None


def _epsilon(computed: Value, x: Value) -> Value | None:
    match computed:
        case Value(op=ops.Binary("div"), inputs=[numerator, Value(op=ops.Binary("max"), inputs=[Const() as bound, v])]):
            if v is x and number(numerator) == _NUMERATOR and _vanishes(number(epsilon := numerator / bound)):
                return epsilon
    return None


def _is_not_epsilon(y: Value, x: Value) -> Value:
    """Where the guarded value `y` is more than its epsilon."""
    return ops.Binary("ne" if y.op == ops.Binary("add") else "gt")(x, 0.0)


def exact_log_of_epsilon(y: Value) -> Value | None:
    """The logarithm of float16's smallest number is -16.6, and that of the epsilon may be far lower."""
    if y.op != ops.Unary("log") or (guarded := _guarded(y.inputs[0])) is None:
        return None
    safe = surviving_epsilon(y.inputs[0])
    assert safe
    at_epsilon = Const(np.log(guarded.epsilon.array.reshape(()), dtype=F32))
    return ops.Select()(_is_not_epsilon(y.inputs[0], guarded.x), ops.Unary("log")(safe), at_epsilon)


def plain_log(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Select(), inputs=[test, Value(op=ops.Unary("log"), inputs=[inner]) as log, Const() as other]):
            guarded = _guarded(inner)
            if guarded is None or test.op != _is_not_epsilon(inner, guarded.x).op or other.rank:
                return None
            tests_x = test.inputs[0] is guarded.x and test.inputs[1].rank == 0 and number(test.inputs[1]) == 0
            if tests_x and math.isclose(other.items[0], math.log(guarded.epsilon.items[0]), rel_tol=1e-6):
                return log
    return None
