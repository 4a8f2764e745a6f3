"""Quantize and Dequantize as float arithmetic, and the early ops on real int8 tensors. `schema.int8` does the rest."""

from __future__ import annotations

from copy import copy

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, I8, U8, Const, ShapeError, Value, constant, ops
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import sized, to_blob
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.propagation import rounded_layer
from mnnconv.schema.ops.convolution import raise_conv
from mnnconv.schema.rules import Native, Rules, Site, Target
from mnnconv.schema.weights import Int8Weights, load_integers, shaped

rules = Rules()

# A quantized constant of this many elements is worth the ops that expand it when the file is loaded.
_LARGE = 1024


def as_stored_bytes(q: Value) -> Value | None:
    """A large 8-bit constant in a form that does not fold, so that the file keeps its bytes and stock widens them."""
    if not q.fixed or q.dtype not in (I8, U8) or (q.type.size or 0) < _LARGE:
        return None
    return Native("Const", to_blob(np.asarray(constant(q))), (q.type,))()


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
        if (stored := as_stored_bytes(q)) is None:
            return Const(constant(op(q, scale, zero)))
        q = stored
    steps = q.astype(F32)
    if not isinstance(zero, Const) or zero.array.any():
        steps = steps - _along(op, q, zero)
    return steps * _along(op, q, scale)


def _affine(site: Site, x: Value) -> tuple[int | None, np.ndarray, np.ndarray]:
    """The axis, the stored scale and the zero point of a conversion."""
    table = site.table(t.QuantizedFloatParam)
    zeros = table.floatzeros if table.floatzeros is not None and table.floatzeros.size else np.array([table.zeroPoint])
    if table.tensorScale is None or not table.tensorScale.size:
        raise ShapeError("it has no scale")
    scale, zero = np.broadcast_arrays(table.tensorScale, np.clip(zeros, -128, 127).astype(I8))
    if (scale == scale[0]).all() and (zero == zero[0]).all():
        return None, scale[0], zero[0]
    return x.rank - 1 if site.tags[0] == "NHWC" else 1, scale.copy(), zero.copy()


@rules.raises("FloatToInt8")
def raise_quantize(site: Site, x: Value) -> Value:
    table, (axis, inverse, zero) = site.table(t.QuantizedFloatParam), _affine(site, x)
    scale = np.minimum(1 / inverse, np.finfo(F32).max)
    if axis is None:
        clip = Grid(float(scale), int(zero), table.clampMin, table.clampMax).clip()
        return ops.Quantize()(clip(x) if clip else x, scale, zero)
    q = ops.Quantize(axis)(x, scale, zero)
    return ops.Clip(float(table.clampMin), float(table.clampMax))(q.astype(F32)).astype(I8)


@rules.raises("Int8ToFloat")
def raise_dequantize(site: Site, q: Value) -> Value:
    axis, scale, zero = _affine(site, q)
    return ops.Dequantize(axis)(q, scale, zero)


@rules.raises("ConvInt8", "DepthwiseConvInt8")
def raise_integer_conv(site: Site, q: Value) -> Value:
    """The earliest form is round((sum(q * w) + bias) * scale). Later ones have real scales and zero points."""
    table = site.table(t.Convolution2D)
    common, integer = table.common, table.symmetricQuan
    if common is None or integer is None:
        raise ShapeError("it has no parameters")
    if q.dtype != I8:
        raise UnsupportedError("an integer convolution of a float tensor")
    outputs, kernel, packed = common.outputCount, (common.kernelY, common.kernelX), table.quanParameter
    if integer.bias is not None and integer.scale is not None:
        integers, scale = shaped(integer.weight, outputs, kernel), sized(integer.scale, outputs)
        w = Int8Weights(integers, scale, np.zeros(outputs, I8)).value(integers.shape)
        bias, before, after = sized(integer.bias, outputs) * scale, Grid(1.0, 0), Grid(1.0, 0)
    elif packed is not None and packed.scaleIn > 0 and packed.scaleOut > 0:
        w, bias = load_integers(table, outputs, kernel), sized(table.bias, outputs)
        before, after = Grid(packed.scaleIn, integer.zeroPoint), Grid(packed.scaleOut, integer.outputZeroPoint)
    else:
        raise UnsupportedError("an integer convolution without scales")
    if site.op.type == "DepthwiseConvInt8":
        site.op = copy(site.op)
        site.op.type = "ConvolutionDepthwise"
    y = raise_conv(site, ops.Dequantize()(q, *before.parameters()), w, Const(bias))
    clamped = Grid(after.scale, after.zero, integer.clampMin, integer.clampMax)
    y = rounded_layer(y, before, clamped)
    return y.inputs[0] if isinstance(y.op, ops.Dequantize) else ops.Quantize()(y, *after.parameters())
