"""Activations and arithmetic whose meaning differs between stock's backends."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, Const, Value, named, ops
from mnnconv.schema import tables as t
from mnnconv.schema.float16.limits import number
from mnnconv.schema.idioms import depends_on_shapes_alone, same
from mnnconv.schema.integers import Ranges
from mnnconv.schema.rules import ANY, Native

_ABS, _SIGN, _SQUARE = ops.Unary("abs"), ops.Unary("sign"), ops.Unary("square")
_POW, _MOD, _FMOD, _LESS = ops.Binary("pow"), ops.Binary("mod"), ops.Binary("fmod"), ops.Binary("lt")
# Metal's PReLU covers four axes, and NNAPI takes no more than that anyway.
_MAX_PRELU_RANK = 4


def clip_as_extremes(y: Value) -> Value | None:
    """NNAPI clips to 0 and 6 whatever the bounds are, and OpenCL rounds them to six decimals."""
    if not isinstance(op := y.op, ops.Clip) or op == ops.RELU6 or math.isinf(op.low) or math.isinf(op.high):
        return None
    return ops.Clip(high=op.high)(ops.Clip(low=op.low)(y.inputs[0]))


def plain_clip(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Clip() as upper, inputs=[Value(op=ops.Clip() as lower, inputs=[x])]):
            if upper.low == -math.inf and lower.high == math.inf:
                return ops.Clip(lower.low, upper.high)(x)
    return None


def leaky_relu_as_prelu(y: Value) -> Value | None:
    """NNAPI and QNN ignore the slope of a ReLU. On the CPU, a PReLU of one slope is the same kernel."""
    if not isinstance(y.op, ops.LeakyRelu) or y.rank > _MAX_PRELU_RANK:
        return None
    table = t.PRelu(slopeCount=1, slope=np.array([y.op.slope], F32))
    return Native("PReLU", table, (y.type,), ANY)(y.inputs[0])


def _whole_exponent(y: Value) -> int | None:
    """The exponent of a power of floats, if it is a constant whole number."""
    if y.op != _POW or y.dtype != F32 or y.inputs[1].rank > y.inputs[0].rank:
        return None
    exponent = number(y.inputs[1])
    return int(exponent) if exponent is not None and float(exponent).is_integer() else None


def power_of_magnitude(y: Value) -> Value | None:
    """Vulkan's power of a negative number is NaN."""
    exponent = _whole_exponent(y)
    if exponent is None or (x := y.inputs[0]).op == _ABS:
        return None
    if exponent < 0:
        return 1.0 / _POW(x, float(-exponent))
    if exponent == 1:
        return x
    if exponent % 2:
        return _POW(x, float(exponent - 1)) * x
    return _SQUARE(x) if exponent == 2 else _POW(_ABS(x), float(exponent))


def plain_power(y: Value) -> Value | None:
    if (exponent := _whole_exponent(y)) is not None and exponent % 2 == 0 and y.inputs[0].op == _ABS:
        return _POW(y.inputs[0].inputs[0], float(exponent))
    match y:
        case Value(op=ops.Binary("mul"), inputs=[power, x]) if (exponent := _whole_exponent(power)) is not None:
            if power.inputs[0] is x and exponent > 0 and exponent % 2 == 0:
                return _POW(x, float(exponent + 1))
    return None


def _is_magnitude(x: Value) -> bool:
    return x.op == _ABS or (isinstance(x, Const) and not (x.array < 0).any())


def float_fmod_of_magnitudes(y: Value) -> Value | None:
    """MOD of floats truncates the quotient on the CPU and floors it on OpenCL and Vulkan. Without signs they agree."""
    if y.op != _FMOD or y.dtype != F32 or all(map(_is_magnitude, y.inputs)):
        return None
    a, b = y.inputs
    return _FMOD(_ABS(a), _ABS(b)) * _SIGN(a)


def _truncated_remainder(a: Value, b: Value) -> Value:
    floored = a % b
    signs_differ = ops.Binary("xor")(_LESS(a, 0), _LESS(b, 0))
    return ops.Select()(ops.Binary("and")(ops.Binary("ne")(floored, 0), signs_differ), floored - b, floored)


def integer_fmod_from_mod(y: Value) -> Value | None:
    """FLOORMOD of integers truncates on the CPU, floors on OpenCL and Metal, and crashes the Vulkan buffer build."""
    return _truncated_remainder(*y.inputs) if y.op == _FMOD and y.dtype != F32 else None


def plain_fmod(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Binary("mul"), inputs=[rest, Value(op=ops.Unary("sign"), inputs=[a])]) if rest.op == _FMOD:
            dividend, divisor = rest.inputs
            if same(dividend, _ABS(a)) and _is_magnitude(divisor):
                return _FMOD(a, divisor.inputs[0] if divisor.op == _ABS else divisor)
        case Value(op=ops.Select(), inputs=[_, _, Value(op=ops.Binary("mod"), inputs=[a, b])]) if y.dtype != F32:
            if same(y, _truncated_remainder(a, b)):
                return _FMOD(a, b)
    return None


def _not_negative(a: Value) -> Value:
    return ops.Select()(_LESS(a, 0), -1 - a, a)


def _remainder_of_complement(a: Value, b: Value) -> Value:
    rest = _not_negative(a) % b
    return ops.Select()(_LESS(a, 0), b - 1 - rest, rest)


def _before_complement(x: Value) -> Value | None:
    return x.inputs[2] if isinstance(x.op, ops.Select) and same(x, _not_negative(x.inputs[2])) else None


def mod_of_complement(y: Value, ranges: Ranges) -> Value | None:
    """Vulkan leaves the remainder of a negative integer undefined, and NVIDIA's driver takes it for unsigned."""
    if y.op != _MOD or y.dtype == F32:
        return None
    a, b = y.inputs
    if ranges[a].low >= 0 or ranges[b].low < 1 or _before_complement(a) or depends_on_shapes_alone(y):
        return None
    return _remainder_of_complement(a, b)


def plain_mod(y: Value) -> Value | None:
    rest = y.inputs[2]
    if y.dtype == F32 or rest.op != _MOD or not (a := _before_complement(rest.inputs[0])):
        return None
    b = rest.inputs[1]
    return a % b if same(y, _remainder_of_complement(a, b)) and Ranges()[b].low >= 1 else None


def _is_positive(x: Value) -> bool:
    return isinstance(x, Const) and bool((x.array > 0).all())


def _floored_quotient(a: Value, b: Value) -> Value:
    negative = _LESS(a, 0).astype(a.dtype)
    return (a + negative) / b - negative


def floordiv_from_div(y: Value) -> Value | None:
    """FLOORDIV of integers crashes the Vulkan buffer build."""
    if y.op != ops.Binary("floordiv") or y.dtype == F32:
        return None
    a, b = y.inputs
    return _floored_quotient(a, b) if _is_positive(b) and not depends_on_shapes_alone(a) else None


def plain_floordiv(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Binary("sub"), inputs=[Value(op=ops.Binary("div"), inputs=[moved, b]), _]):
            if y.dtype != F32 and moved.op == ops.Binary("add") and _is_positive(b):
                a = moved.inputs[0]
                return a // b if same(y, _floored_quotient(a, b)) else None
    return None


def _one_tap(x: Value, channels: int) -> ops.Conv:
    ones = (1,) * (x.rank - 2)
    return ops.Conv(strides=ones, dilations=ones, pads=((0, 0),) * len(ones), groups=channels)


def _is_ragged(x: Value, bias: Value) -> bool:
    return x.rank in (3, 4) and bias.fixed and bias.type.sizes[0] % 4 != 0


def affine_as_depthwise(y: Value) -> Value | None:
    """Vulkan's image build reads a Scale's vectors in fours, and a GPU gives zeros for an incomplete four.

    The vectors cannot be padded, as HiAI takes their length for the number of channels.
    """
    if y.op != ops.ChannelAffine(1):
        return None
    x, scale, bias = y.inputs
    if not (scale.fixed and _is_ragged(x, bias)):
        return None
    (channels,) = bias.type.sizes
    return x * scale + bias if channels == 1 else _one_tap(x, channels)(x, scale.unsqueeze(*range(1, x.rank)), bias)


def plain_affine(y: Value) -> Value | None:
    x, w, bias = y.inputs
    if not (_is_ragged(x, bias) and isinstance(w, Const) and y.op == _one_tap(x, w.array.size)):
        return None
    assert y.node
    with named(y.node.name):
        return ops.ChannelAffine(1)(x, w.reshape(-1), bias)
