"""Between what a tensor stores and the real numbers that ops compute on."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import casts
from mnnconv.frontends.tflite.constants import bits_of
from mnnconv.frontends.tflite.model import Quantization, TFLiteTensor
from mnnconv.ir import BOOL, F32, I8, I32, I64, U8, Const, Value, constant, ops

_DTYPES = {"INT64": I64, "INT32": I32, "INT8": I8, "UINT8": U8, "BOOL": BOOL}
SIXTEEN_BITS = {"INT16": np.int16, "UINT16": np.uint16}
_DTYPES |= dict.fromkeys(SIXTEEN_BITS, I32)
_DTYPES |= dict.fromkeys(("FLOAT32", "FLOAT16", "BFLOAT16", "FLOAT64"), F32)


class Complex(NamedTuple):
    """A complex tensor, which a Fourier transform or a cast makes."""

    real: Value
    imag: Value


def edge_dtype(tensor: TFLiteTensor) -> np.dtype:
    """The dtype of a tensor as an input or an output of the model."""
    if tensor.type not in _DTYPES:
        raise UnsupportedError(f"tensors of type {tensor.type.lower()} are not supported")
    return _DTYPES[tensor.type]


def inner_dtype(tensor: TFLiteTensor) -> np.dtype:
    """A variable's handle is a number, and quantized 16-bit integers are whole floats."""
    if tensor.type == "INT16" and tensor.quantization:
        return F32
    return I32 if tensor.type == "RESOURCE" else edge_dtype(tensor)


def real_dtype(tensor: TFLiteTensor) -> np.dtype:
    return F32 if tensor.quantization else inner_dtype(tensor)


def entered(tensor: TFLiteTensor, x: Value) -> Value:
    """What `tensor` holds when `x` is fed for it."""
    if tensor.type not in SIXTEEN_BITS:
        return x
    return casts.clamped(x, SIXTEEN_BITS[tensor.type]).astype(inner_dtype(tensor))


def wrapped(tensor: TFLiteTensor, x: Value) -> Value:
    """Integers that an op has computed, cut to the width of `tensor`."""
    return casts.wrapped(x, SIXTEEN_BITS[tensor.type]) if tensor.type in SIXTEEN_BITS and x.dtype == I32 else x


def stored(tensor: TFLiteTensor, result: Value) -> Value:
    """What `tensor` holds when an op gives `result` for it."""
    dtype, quantization = inner_dtype(tensor), tensor.quantization
    if quantization and result.dtype == F32:
        if dtype == F32:
            return ops.Clip(-32768.0, 32767.0)(ops.Unary("round")(result / quantization.scale) + _zero(quantization))
        return ops.Quantize(quantization.axis)(result, quantization.scale, quantization.zero.astype(dtype))
    if (result.dtype == F32) != (dtype == F32):
        raise UnsupportedError(f"an op that computes {result.dtype} into a tensor of type {tensor.type.lower()}")
    return result.astype(dtype)


def real(tensor: TFLiteTensor, x: Value) -> Value:
    """The numbers that the stored `x` stands for. Weights stay integers; a bias becomes floats."""
    quantization = tensor.quantization
    if quantization is None or tensor.blocks:
        return x
    if x.dtype == F32:
        return (x - _zero(quantization)) * quantization.scale
    y = ops.Dequantize(quantization.axis, bits_of(tensor))(x, quantization.scale, quantization.zero.astype(x.dtype))
    return y if x.dtype in (I8, U8) else folded(y)


def _zero(quantization: Quantization) -> np.ndarray:
    if quantization.axis is not None:
        raise UnsupportedError("16-bit activations with a scale for each channel")
    return quantization.zero.astype(F32)


def hybrid(tensor: TFLiteTensor, weights: Const) -> Value:
    """The weights of an op with float activations. They are symmetric int8, even where an early file says uint8."""
    assert tensor.quantization
    symmetric = replace(tensor.quantization, zero=np.zeros_like(tensor.quantization.zero))
    return real(replace(tensor, quantization=symmetric), Const(weights.array.view(I8)))


def folded(x: Value) -> Value:
    """`x` as a plain constant, if it depends on constants alone."""
    array = None if isinstance(x, Const) else constant(x)
    return x if array is None else Const(array)


def transposed(w: Value, perm: tuple[int, ...]) -> Value:
    """Weights in another order. Quantized ones are rearranged as integers, so they still lie under Dequantize."""
    match w:
        case Value(op=ops.Dequantize() as op, inputs=[Const() as integers, scale, zero]):
            axis = None if op.axis is None else perm.index(op.axis)
            return replace(op, axis=axis)(integers.transpose(perm), scale, zero)
    return w.transpose(perm)
