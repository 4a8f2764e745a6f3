"""Quantized graphs whose scales are powers of two. Their float arithmetic is exact, so a kernel must give every byte
of their meaning, and many results fall on a tie."""

import math

import numpy as np

from mnnconv.ir import ops

STEP = 2.0**-5


def random_bytes(*shape, dtype=np.int8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8).view(dtype)


def dequantize(q, zero=3, scale=STEP):
    """`zero` counts from the middle of the type's range."""
    return ops.Dequantize()(q, np.float32(scale), _zero(zero, q.dtype))


def quantize(x, zero=-7, scale=STEP, dtype=np.int8):
    return ops.Quantize()(x, np.float32(scale), _zero(zero, np.dtype(dtype)))


def _zero(zero, dtype):
    return dtype.type(zero + 128 * (dtype == np.uint8))


def rounded(x, zero=5, scale=STEP):
    return dequantize(quantize(x, zero, scale), zero, scale)


def weights(*shape, zero=0, dtype=np.int8):
    """They span all bytes, and about keep the size of their input."""
    exponents = -7 - math.ceil(math.log2(math.prod(shape[1:])) / 2) + np.arange(shape[0]) % 2
    zeros = np.broadcast_to(zero, shape[0]).astype(dtype)
    return ops.Dequantize(0)(random_bytes(*shape, dtype=dtype), np.float32(2.0**exponents), zeros)


def bias(count):
    return random_bytes(count, seed=1) * np.float32(STEP / 8)


def conv(x, outputs, kernel, stride=1, dilation=1, pads="same_upper", groups=1, act=None, **integers):
    count = len(kernel)
    op = ops.Conv(strides=(stride,) * count, dilations=(dilation,) * count, pads=pads, groups=groups, act=act)
    return op(x, weights(outputs, x.shape[1] // groups, *kernel, **integers), bias(outputs))


def pool(kind, window, stride=1, dilation=1, pads="same_upper", **options):
    count = len(window)
    geometry = {"strides": (stride,) * count, "dilations": (dilation,) * count, "pads": pads}
    return ops.Pool(kind=kind, window=window, **geometry, **options)


def in_int8(function):
    return lambda *integers: quantize(function(*map(dequantize, integers)))


def computing(kernels):
    """Without the tables that change the sign of a test's inputs and outputs on some processors."""
    return [kernel for kernel in kernels if kernel != "int8 table"]
