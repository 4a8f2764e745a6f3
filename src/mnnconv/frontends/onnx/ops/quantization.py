"""Quantized ops, as Dequantize and Quantize around float ones.

The IR's two ops take constant scales: for a tensor, along an axis, or for blocks of weights. Other forms are
written out as arithmetic.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mnnconv.frontends.onnx.ops.linear import matmul
from mnnconv.frontends.onnx.ops.table import forwarding, translates
from mnnconv.frontends.onnx.ops.windows import conv
from mnnconv.frontends.onnx.tensors import NARROW, PACKED_BITS, Widened, dtype_of, type_name
from mnnconv.frontends.recipes.axes import along
from mnnconv.ir import F32, I32, U8, Const, Value, build, normal_axis, ops
from mnnconv.ir.ops import Binary, Select, Unary
from mnnconv.ir.ops.reduction import limits
from mnnconv.ir.types import require

ONE = Const(np.array(1, F32))


def _affine(x: Value, scale: Value, zero: Value, axis: int, block_size: int) -> tuple[int | None, Value, Value] | None:
    """The axis, scale and zero point of the IR's op, if it can take them."""
    if block_size or not (isinstance(scale, Const) and isinstance(zero, Const)):
        return None
    if scale.array.size == zero.array.size == 1:
        return None, scale.reshape(), zero.reshape()
    if max(scale.rank, zero.rank) > 1:
        return None
    scales, zeros = np.broadcast_arrays(scale.array, zero.array)
    return normal_axis(axis, x.rank), Const(scales.copy()), Const(zeros.copy())


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point as floats that broadcast with `x`."""
    parameter = parameter.astype(F32)
    if parameter.type.size == 1:
        return parameter.reshape()
    if block_size:
        return build.take(parameter, build.arange(x.dim(axis)) // block_size, axis)
    return along(parameter, normal_axis(axis, x.rank), x.rank) if parameter.rank == 1 else parameter


# The ignored attributes concern 8-bit floats, which are refused, and the width of the division, which is float32.
@translates("QuantizeLinear", "com.microsoft.QuantizeLinear", ignores=("saturate", "precision"))
def quantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    kind = type_name(output_dtype)
    if zero is None and kind in NARROW:
        zero = Widened(np.zeros(()), kind)
    zero = zero or Const(np.zeros((), dtype_of(output_dtype) if output_dtype else U8))
    x, found = x.astype(F32), _affine(x, scale, zero, axis, block_size)
    if found and zero.dtype.itemsize == 1 and not isinstance(zero, Widened):
        return ops.Quantize(found[0])(x, *found[1:])
    low, high = NARROW[zero.source][1:] if isinstance(zero, Widened) else limits(zero.dtype)
    steps = Unary("round")(x / _spread(scale, x, axis, block_size))
    return ops.Clip(low, high)(steps + _spread(zero, x, axis, block_size)).astype(zero.dtype)


# The output is float32, whatever float `output_dtype` names.
@translates("DequantizeLinear", "com.microsoft.DequantizeLinear", ignores=("output_dtype",))
def dequantize(q: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0) -> Value:
    zero = zero or Const(np.zeros((), q.dtype))
    bits = PACKED_BITS.get(q.source, 8) if isinstance(q, Widened) else 8
    if block_size and q.dtype.itemsize == 1 and all(isinstance(x, Const) for x in (q, scale, zero)):
        return dequantize_blocks(q, scale, zero, axis=axis, block_size=block_size, bits=bits)
    found = _affine(q, scale, zero, axis, block_size)
    if found and (q.dtype.itemsize == 1 or q.fixed):
        return ops.Dequantize(found[0], bits)(q, *found[1:])
    return (q.astype(F32) - _spread(zero, q, axis, block_size)) * _spread(scale, q, axis, block_size)


def dequantize_blocks(q: Value, scale: Value, zero: Value, *, axis: int, block_size: int, bits: int) -> Value:
    """Constant weights with a scale for each run of `block_size` along `axis`. A zero point may be a float."""
    require(block_size > 0, "the block size must be positive")
    blocked = normal_axis(axis, q.rank)
    op = ops.Dequantize(bits=bits, block=tuple(block_size if i == blocked else 1 for i in range(q.rank)))
    scale, zero = (x.reshape() if x.type.size == 1 else x for x in (scale, zero))
    if zero.dtype == F32:
        return op(q, scale, q.dtype.type(0), -zero * scale)
    return op(q, scale, zero, np.float32(0))


@translates("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    low, high = Binary("min")(build.reduce("min", x), 0), Binary("max")(build.reduce("max", x), 0)
    scale = Select()(Binary("eq")(low, high), 1, (high - low) / 255)
    zero = Unary("round")(ops.Clip(0, 255)(-low / scale)).astype(U8)
    return quantize(x, scale, zero), scale, zero


def dequantize_bias(bias: Value, input_scale: Value, weight_scale: Value) -> Value:
    """The quantization scale of an int32 bias is the product of the other two."""
    return dequantize(bias, input_scale.reshape() * weight_scale, axis=-1)


def _integers(y: Value) -> Value:
    """Sums of products of bytes are computed in float32, which holds them exactly up to 2**24."""
    return Unary("round")(y).astype(I32)


@translates("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return _integers(matmul(dequantize(a, ONE, a_zero, axis=-2), dequantize(b, ONE, b_zero, axis=-1)))


@translates("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    y = matmul(dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1))
    return quantize(y, scale, zero, axis=-2)


@translates("ConvInteger")
@forwarding(conv)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    x, w = dequantize(x, ONE, x_zero), dequantize(w, ONE, w_zero, axis=0)
    return _integers(conv(x, w, **attributes))


@translates("QLinearConv")
@forwarding(conv)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    x, w = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=0)
    bias = dequantize_bias(bias, x_scale, w_scale) if bias else None
    y = conv(x, w, bias, **attributes)
    return quantize(y, scale, zero)
