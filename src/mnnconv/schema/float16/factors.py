"""Factors, divisors and weights that float16 cannot hold. A power of two is split off them, which rounds nothing."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, I32, I64, Const, Value, ops
from mnnconv.schema.float16.counts import Counts
from mnnconv.schema.float16.limits import LARGEST, MAX_EXPONENT, is_lost, number, power_of_two
from mnnconv.schema.float16.saturation import bounded_below
from mnnconv.schema.idioms import same

_MUL, _DIV = ops.Binary("mul"), ops.Binary("div")
_WEIGHTED = (ops.Conv, ops.ConvTranspose, ops.ChannelAffine)

# Beyond this factor, or below its reciprocal, a product is out of range anyway. Attention masks are such factors.
_MAX_FACTOR = 2.0 ** (2 * MAX_EXPONENT + 1)
# An integer is split into its multiples of this and the rest.
_HALF_WORD = 1 << 15
# A factor this small says that the integers which it scales can be large.
_SMALL_FACTOR = 2.0**-10


def _scaled(y: Value) -> tuple[Value, np.ndarray] | None:
    """(x, c) where `y` is `x * c` or `x / c`."""
    match y:
        case (
            Value(op=ops.Binary("mul" | "div"), inputs=[x, Const(c)])
            | Value(op=ops.Binary("mul"), inputs=[Const(c), x])
        ):
            return (x, c) if c.dtype == F32 and c.size and np.isfinite(c).all() else None
    return None


def _root_power(c: np.ndarray | float) -> np.ndarray:
    """For each element, the power of two in float16's range that is nearest to the square root of its magnitude."""
    exponents = np.round(np.log2(np.abs(np.where(c, c, 1))) / 2)
    return np.asarray(np.exp2(np.clip(exponents, -MAX_EXPONENT, MAX_EXPONENT)), F32)


def split_factor(y: Value) -> Value | None:
    if y.op == _DIV and (numerator := number(y.inputs[0])) and LARGEST < abs(numerator) < _MAX_FACTOR:
        power = _root_power(numerator)
        return y.inputs[0] / power / y.inputs[1] * power
    if (scaled := _scaled(y)) is None:
        return None
    x, c = scaled
    if y.op == _DIV and is_lost(c, each=True):
        power = _root_power(c)
        return x / (c / power) * (1 / power)
    if y.op == _MUL and 1 / _MAX_FACTOR < (largest := np.abs(c).max()) < _MAX_FACTOR and is_lost(c):
        power = _root_power(largest)
        product = x * (c / power) * power
        return bounded_below(product) if power > 1 else product  # a mask must stay finite
    return None


def plain_factor(y: Value) -> Value | None:
    if y.op != _MUL or y.inputs[0].op not in (_MUL, _DIV) or not isinstance(y.inputs[1], Const):
        return None
    inner, power = y.inputs[0], y.inputs[1].array
    if not (np.frexp(power)[0] == 0.5).all():
        return None
    numerator = number(inner.inputs[0]) if inner.op == _DIV and power.ndim == 0 else None
    if numerator and LARGEST < abs(numerator * power) < _MAX_FACTOR:
        return inner.inputs[0] * power / inner.inputs[1]
    if (scaled := _scaled(inner)) is None:
        return None
    x, c = scaled
    if power.shape not in ((), c.shape):
        return None
    whole = c / power if inner.op == _DIV else c * power
    if not np.isfinite(whole).all() or not is_lost(whole, each=inner.op == _DIV):
        return None
    return x / whole if inner.op == _DIV else x * whole


def _low_half(integers: Value) -> Value:
    return integers - ops.Binary("shl")(integers / _HALF_WORD, _HALF_WORD.bit_length() - 1)


def _fraction(integers: Value) -> Value:
    """`integers / _HALF_WORD` as floats, rounded once as their cast would be."""
    return (integers / _HALF_WORD).astype(F32) + _low_half(integers).astype(F32) * (1 / _HALF_WORD)


def scaled_integers(y: Value, counts: Counts) -> Value | None:
    """Integers saturate when they are cast, so they are cast as two halves that are scaled down first."""
    if (scaled := _scaled(y)) is None:
        return None
    cast, c = scaled
    if not isinstance(cast.op, ops.Cast) or cast.inputs[0].dtype not in (I32, I64) or cast.inputs[0] in counts:
        return None
    if not (np.abs(c).min() >= 1 / _SMALL_FACTOR if y.op == _DIV else np.abs(c).max() <= _SMALL_FACTOR):
        return None
    integers = cast.inputs[0].astype(I32)
    if integers.op == ops.Binary("sub") and same(integers, _low_half(integers.inputs[0])):
        return None
    fraction = _fraction(integers)
    return fraction / (c / _HALF_WORD) if y.op == _DIV else fraction * (c * _HALF_WORD)


def plain_scaled_integers(y: Value) -> Value | None:
    if (scaled := _scaled(y)) is None:
        return None
    fraction, c = scaled
    match fraction:
        case Value(op=ops.Binary("add"), inputs=[Value(op=ops.Cast(), inputs=[high]), _]) if high.op == _DIV:
            integers = high.inputs[0]
            if integers.dtype == I32 and same(fraction, _fraction(integers)):
                floats = integers.astype(F32)
                return floats / (c * _HALF_WORD) if y.op == _DIV else floats * (c / _HALF_WORD)
    return None


def _weight_scale(weights: np.ndarray) -> float | None:
    """For weights that float16 cannot hold, the power of two that brings them into range."""
    largest = max(weights.max(initial=0), -weights.min(initial=0))
    if 2.0**-MAX_EXPONENT <= largest <= LARGEST or not 1 / _MAX_FACTOR < largest < _MAX_FACTOR:
        return None
    return 1 / _root_power(largest).item() if is_lost(weights) else None


def rescaled_weights(y: Value) -> Value | None:
    """Such weights come from a factor like 1 / 65535 that was folded into them. Part of it goes back on the input."""
    if not isinstance(y.op, _WEIGHTED) or not isinstance(weights := y.inputs[1], Const):
        return None
    scale = _weight_scale(weights.array)
    return y.op(y.inputs[0] * (1 / scale), weights.array * scale, *y.inputs[2:]) if scale else None


def plain_weights(y: Value) -> Value | None:
    if not isinstance(y.op, _WEIGHTED) or y.inputs[0].op != _MUL or not isinstance(weights := y.inputs[1], Const):
        return None
    x, factor = y.inputs[0].inputs
    if (power := power_of_two(factor)) is None or _weight_scale(whole := weights.array * power) != 1 / power:
        return None
    return y.op(x, whole, *y.inputs[2:])
