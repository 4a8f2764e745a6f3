"""The eight-bit ops of TF 1. Each is the float op, between a conversion to real numbers and one back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from mnnconv.frontends.recipes import nhwc
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.ops import layers
from mnnconv.frontends.tensorflow.ops.quantization import LIMITS, along, symmetric_step
from mnnconv.frontends.tensorflow.ranges import HALF_OF_INT32, Range, Ranged, half_away, sums
from mnnconv.frontends.tensorflow.table import choose, number, translates
from mnnconv.ir import F32, I32, U8, Const, Value, build, normal_axis, ops

_max, _min = ops.Binary("max"), ops.Binary("min")
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {"HALF_AWAY_FROM_ZERO": half_away, "HALF_TO_EVEN": ops.Unary("round")}
_TYPES = ("T1", "T2", "Tinput", "Tfilter", "Toutput", "Tactivation", "out_type")  # the kernels have one type of result


def _range(q: Value, least: Value, most: Value) -> Range:
    """As the kernels see it that compute on the integers themselves."""
    return Range(least.reshape(), most.reshape(), q.dtype, "double")


def _real(q: Value, least: Value, most: Value) -> Value:
    """As the kernels see it that convert to real numbers."""
    return Range(least.reshape(), most.reshape(), q.dtype, "quotient").real(q)


def _within(compute: Callable[[Value], Value], q: Value, least: Value, most: Value) -> Ranged:
    """An op whose result has the range of its input."""
    both = _range(q, least, most)
    return both.quantized(compute(both.real(q)))


def _products(x: Value, first: Range, second: Range) -> Ranged:
    return sums(x, first.step * second.step * HALF_OF_INT32)


def _peak(*bounds: Value) -> Value:
    return build.reduce("max", ops.Unary("abs")(build.stack([bound.reshape() for bound in bounds], 0)))


@translates("QuantizeV2")
def quantize(
    x: Value,
    least: Value,
    most: Value,
    *,
    T: str,
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> Ranged:
    """The range is first widened to hold 0, and to a least width."""
    limits, dtype = choose(LIMITS, T, "type"), dtype_of(T)
    rounded = choose(_ROUNDINGS, round_mode, "round_mode")
    channels = None if axis == -1 else normal_axis(axis, x.rank)
    least, most = (bound.reshape() if channels is None else bound for bound in (least, most))
    width = _max(_max(ops.Unary("abs")(least), ops.Unary("abs")(most)), 1.0) * ensure_minimum_range
    least = _min(least, 0.0)
    most = _max(_max(most, least + width), 0.0)
    if choose({"MIN_FIRST": True, "MIN_COMBINED": False, "SCALED": False}, mode, "mode") and dtype != I32:
        return Range(least, most, dtype).quantized(x)
    low, high = float(limits.min + (narrow_range and mode == "SCALED")), float(limits.max)
    if mode == "SCALED":
        step = symmetric_step(least, most, min(low, 0), high)
        least, most, levels = step * low, step * high, x / along(step, channels, x)
    else:
        levels = (x - along(least, channels, x)) * along((high - low) / (most - least), channels, x) + low
    return rounded(ops.Clip(low, high)(levels)).astype(dtype), least, most


@translates("RequantizationRange", ignores=_TYPES)
def requantization_range(q: Value, least: Value, most: Value) -> tuple[Value, Value]:
    x = _real(q, least, most)
    return _min(build.reduce("min", x), 0.0), build.reduce("max", x)


@translates("Requantize", ignores=_TYPES)
def requantize(q: Value, least: Value, most: Value, new_least: Value, new_most: Value) -> Ranged:
    """It alone counts steps from the range as it is, where the op that reads its result moves that to the grid."""
    target = Range(new_least.reshape(), new_most.reshape(), U8)
    return target.quantized(_real(q, least, most) - (target.least + target.zero * target.step))


@translates("QuantizeDownAndShrinkRange", ignores=_TYPES)
def shrink_range(q: Value, least: Value, most: Value) -> Ranged:
    return requantize(q, least, most, *requantization_range(q, least, most))


@translates("QuantizedConv2D", ignores=_TYPES)
def conv(
    x: Value, w: Value, *bounds: Value, strides: Sequence[int], padding: str, dilations: Sequence[int] = ()
) -> Ranged:
    of_x, of_w = _range(x, *bounds[:2]), _range(w, *bounds[2:])
    y = layers.conv(of_x.real(x), of_w.real(w), strides=strides, padding=padding, dilations=dilations)
    return _products(y, of_x, of_w)


@translates("QuantizedMatMul", ignores=_TYPES)
def matmul(a: Value, b: Value, *bounds: Value, transpose_a: bool = False, transpose_b: bool = False) -> Ranged:
    of_a, of_b = _range(a, *bounds[:2]), _range(b, *bounds[2:])
    return _products(ops.MatMul(transpose_a, transpose_b)(of_a.real(a), of_b.real(b)), of_a, of_b)


@translates("QuantizedMul", ignores=_TYPES)
def multiply(a: Value, b: Value, *bounds: Value) -> Ranged:
    of_a, of_b = _range(a, *bounds[:2]), _range(b, *bounds[2:])
    return _products(of_a.real(a) * of_b.real(b), of_a, of_b)


@translates("QuantizedAdd", ignores=_TYPES)
def add(a: Value, b: Value, *bounds: Value) -> Ranged:
    return sums(_real(a, *bounds[:2]) + _real(b, *bounds[2:]), _peak(*bounds) * 2.0**14)


@translates("QuantizedBiasAdd", ignores=_TYPES)
def bias_add(x: Value, bias: Value, *bounds: Value) -> Ranged:
    return sums(_real(x, *bounds[:2]) + _real(bias, *bounds[2:]), _peak(*bounds) * 2.0**17)


@translates("QuantizedBatchNormWithGlobalNormalization", ignores=_TYPES)
def batch_norm(*inputs: Value, variance_epsilon: float, scale_after_normalization: bool) -> Ranged:
    """The kernel rounds each channel's factor to a multiple of 2^-11."""
    x, mean, variance, beta, gamma = (_real(*inputs[i : i + 3]) for i in range(0, len(inputs), 3))
    factor = ops.Unary("rsqrt")(variance + variance_epsilon) * (gamma if scale_after_normalization else 1.0)
    return sums(x * (half_away(factor * 2048.0) / 2048.0) + (beta - mean * factor), 2.0**20)


@translates("QuantizedInstanceNorm")
def instance_norm(
    q: Value,
    least: Value,
    most: Value,
    *,
    output_range_given: bool = False,
    given_y_min: float = 0,
    given_y_max: float = 0,
    variance_epsilon: float = 1e-5,
    min_separation: float = 1e-3,
) -> Ranged:
    x = _real(q, least, most)
    centred = x - build.reduce("mean", x, [1, 2], keepdims=True)
    y = centred * ops.Unary("rsqrt")(build.reduce("mean", centred * centred, [1, 2], keepdims=True) + variance_epsilon)
    least = Const(float(given_y_min)) if output_range_given else build.reduce("min", y)
    most = Const(float(given_y_max)) if output_range_given else build.reduce("max", y)
    return Range(least, _max(most, least + min_separation), U8).quantized(y)


@translates("QuantizedRelu", ignores=_TYPES)
def relu(q: Value, least: Value, most: Value) -> Ranged:
    return _within(ops.RELU, q, least, most)


@translates("QuantizedRelu6", ignores=_TYPES)
def relu6(q: Value, least: Value, most: Value) -> Ranged:
    return _within(ops.RELU6, q, least, most)


@translates("QuantizedMaxPool")
def max_pool(
    q: Value, least: Value, most: Value, *, ksize: Sequence[int], strides: Sequence[int], padding: str
) -> Ranged:
    return _within(lambda x: _pool(x, "max", ksize, strides, padding), q, least, most)


@translates("QuantizedAvgPool")
def average_pool(
    q: Value, least: Value, most: Value, *, ksize: Sequence[int], strides: Sequence[int], padding: str
) -> Ranged:
    """It rounds down. The margin keeps a whole average from falling just below itself."""
    y = _pool(q.astype(F32), "average", ksize, strides, padding)
    return (y + 0.5 / build.volume(ksize)).astype(q.dtype), least, most


def _pool(
    x: Value, kind: Literal["max", "average"], ksize: Sequence[int], strides: Sequence[int], padding: str
) -> Value:
    layout = layers.Layout("NHWC")
    window = layout.spatial(ksize, "a window") or ()
    return nhwc.pool(x, kind, window=window, strides=layout.strides(strides), padding=padding)


@translates("QuantizedConcat")
def concat(axis: Value, *inputs: Value) -> Ranged:
    """The tensors, then the least number of each, then the most."""
    count = len(inputs) // 3
    parts, leasts, mosts = inputs[:count], inputs[count : 2 * count], inputs[2 * count :]
    y = build.concat(list(map(_real, parts, leasts, mosts)), number(axis, "the axis"))
    if parts[0].dtype == I32:
        return sums(y, _peak(*leasts, *mosts))
    least = build.reduce("min", build.stack([Const(0.0), *(x.reshape() for x in leasts)], 0))
    return Range(least, build.reduce("max", build.stack([x.reshape() for x in mosts], 0)), U8).quantized(y)


@translates("QuantizedReshape")
def reshape(q: Value, shape: Value, least: Value, most: Value) -> Ranged:
    return ops.Reshape(allow_zero=True)(q, shape), least, most


@translates("QuantizedResizeBilinear")
def resize(
    q: Value, size: Value, least: Value, most: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Ranged:
    y = nhwc.resize(q, size, "linear", align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    return y if q.dtype == F32 else half_away(y).astype(q.dtype), least, most
