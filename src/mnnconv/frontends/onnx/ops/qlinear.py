"""The ops that onnxruntime's quantizer adds to the standard's. Most take each tensor as (integers, scale, zero)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops import activations, recurrent, windows
from mnnconv.frontends.onnx.ops.linear import gemm, matmul
from mnnconv.frontends.onnx.ops.quantization import (
    dequantize,
    dequantize_bias,
    dequantize_blocks,
    dynamic_quantize,
    quantize,
)
from mnnconv.frontends.onnx.ops.table import forwarding, known, option, translates
from mnnconv.frontends.onnx.tensors import PACKED_BITS, Widened
from mnnconv.ir import U8, Const, Value, build, channels_first, channels_last, ops
from mnnconv.ir.ops import Binary, Unary

Ints = Sequence[int]


def _around(function: Callable[..., Value], *inputs: Any) -> Value:
    """`inputs` are three for each operand, then the result's scale and perhaps its zero point."""
    count = (len(inputs) - 1) // 3
    y = function(*(dequantize(*inputs[3 * i : 3 * i + 3]) for i in range(count)))
    scale, *zero = inputs[3 * count :]
    return quantize(y, scale, *zero or [Const(np.zeros((), inputs[0].dtype))])


def _in_layout(function: Callable[[Value], Value], last: int) -> Callable[[Value], Value]:
    if not last:
        return function
    return lambda x: function(x.transpose(channels_first(x.rank))).transpose(channels_last(x.rank))


translates("com.microsoft.QLinearAdd")(functools.partial(_around, Binary("add")))
translates("com.microsoft.QLinearMul")(functools.partial(_around, Binary("mul")))
translates("com.microsoft.QLinearSigmoid")(functools.partial(_around, Unary("sigmoid")))


@translates("com.microsoft.QLinearLeakyRelu")
def leaky_relu(*inputs: Value | None, alpha: float = 0.01) -> Value:
    return _around(ops.LeakyRelu(alpha), *inputs)


@translates("com.microsoft.QLinearSoftmax")
def softmax(*inputs: Value | None, axis: int = -1, opset: int) -> Value:
    return _around(functools.partial(activations.softmax, axis=axis, opset=opset), *inputs)


@translates("com.microsoft.QLinearWhere")
def where(condition: Value, *inputs: Value | None) -> Value:
    return _around(functools.partial(ops.Select(), condition), *inputs)


@translates("com.microsoft.QLinearConcat")
def concat(scale: Value, zero: Value, *parts: Value | None, axis: int) -> Value:
    return _around(lambda *floats: build.concat(floats, axis), *parts, scale, zero)


@translates("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(*inputs: Value | None, channels_last: int = 0) -> Value:
    return _around(_in_layout(windows.global_average_pool, channels_last), *inputs)


@translates("com.microsoft.QLinearAveragePool")
def average_pool(
    *inputs: Value | None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    fields = windows.pooling(kernel_shape, strides, (), pads, auto_pad, ceil_mode)
    pool = ops.Pool(kind="average", count_pads=bool(count_include_pad), **fields)
    return _around(_in_layout(pool, channels_last), *inputs)


@translates("com.microsoft.QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero, axis=0 if transB else 1)
    bias = dequantize_bias(bias, a_scale, b_scale) if bias else None
    y = gemm(a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return quantize(y, scale, zero) if scale else y


@translates("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul(dequantize(a, a_scale, a_zero, axis=-1), dequantize(b, b_scale, b_zero, axis=-1))
    return y + bias if bias else y


@translates("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None) -> Value:
    q, scale, zero = dynamic_quantize(a)
    return matmul_to_float(q, b, scale, b_scale, zero, b_zero, bias)


@translates("com.microsoft.DynamicQuantizeLSTM")
@forwarding(recurrent.lstm)
def dynamic_lstm(x: Value, w: Value, r: Value, *rest: Any, **attributes: Any) -> tuple[Value, ...]:
    """onnxruntime rounds the input and each hidden state to bytes, so this is a loop."""
    *others, w_scale, w_zero, r_scale, r_zero = rest

    def weights(q: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (v.reshape(0, 1, -1) for v in (scale, zero))
        return dequantize(q, scale, zero).transpose((0, 2, 1))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return recurrent.rounding_lstm(lambda v: dequantize(*dynamic_quantize(v)), x, w, r, *others, **attributes)


# `accuracy_level` permits a coarser product; ours is in float32.
@translates("com.microsoft.MatMulNBits", ignores=("accuracy_level",))
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Value:
    """The weights are [N, K], in blocks along K, with the first of a byte's numbers in its low bits.

    `groups` gives the block of each position along K. The weights and `a` are then sorted by it.
    """
    if weight_prepacked:
        raise UnsupportedError("weights that are packed for a GPU")
    q = unpacked(packed.reshape(N, -1), bits, K)
    zeros = unpacked(zeros.reshape(N, -1), bits, -(-K // block_size)) if zeros else Const(np.uint8(2 ** (bits - 1)))
    if groups:
        blocks = np.array(known(groups, "g_idx")[:K])
        if not np.array_equal(np.sort(blocks), np.arange(K) // block_size):
            raise UnsupportedError("a g_idx whose groups are not of the block size")
        order = np.argsort(blocks, kind="stable").astype(np.int32)
        a, q = build.take(a, order, -1), build.take(q, order, 1)
    w = dequantize_blocks(q, scales.reshape(N, -1), zeros, axis=1, block_size=block_size, bits=bits)
    y = matmul(a, w.transpose((1, 0)))
    return y + bias if bias else y


@translates("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """Data of type uint8 is packed along its last axis, and its default zero point is the middle of its range."""
    if isinstance(data, Widened):
        bits, zeros = PACKED_BITS.get(data.source, 8), zeros or Const(data.dtype.type(0))
    else:
        data = unpacked(data, bits)
        zeros = unpacked(zeros, bits, scales.dim(-1)) if zeros else Const(np.uint8(2 ** (bits - 1)))
    table = dequantize_blocks(data, scales, zeros, axis=quantize_axis, block_size=block_size, bits=bits)
    return build.take(table, indices, gather_axis)


def unpacked(x: Value, bits: int, count: int | None = None) -> Value:
    """The first `count` numbers along the last axis. Bytes hold several, the first in their low bits."""
    shifts = np.array(option("bits", bits, {2: (0, 2, 4, 6), 4: (0, 4), 8: (0,)}), U8)
    if not isinstance(x, Const):
        raise UnsupportedError("the weights and their zero points must be constant")
    numbers = (x.array[..., None] >> shifts) & (2**bits - 1) if x.dtype == U8 else x.array
    return Const(numbers.reshape(*x.array.shape[:-1], -1)[..., :count])
