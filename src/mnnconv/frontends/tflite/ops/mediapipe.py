"""MediaPipe's custom ops. Their options are LiteRT's C structures, copied byte for byte."""

from __future__ import annotations

import itertools
import struct

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import lookups, nhwc
from mnnconv.frontends.tflite.storage import transposed
from mnnconv.frontends.tflite.table import activate, translates
from mnnconv.ir import F32, Const, Value, build, ops
from mnnconv.ir.types import require

_PADDINGS = {1: "SAME", 2: "VALID"}
_MAX_WINDOW = 1 << 10


def _fields(custom: bytes, count: int) -> tuple[str, list[int]]:
    """The padding, which comes first, and the integers after it."""
    require(len(custom) >= 4 * count, "its options are cut short")
    padding, *rest = struct.unpack_from(f"<{count}i", custom)
    require(padding in _PADDINGS, f"unknown padding {padding}")
    return _PADDINGS[padding], rest


@translates("Convolution2DTransposeBias")
def transposed_convolution(x: Value, w: Value, bias: Value, *, custom: bytes) -> Value:
    padding, (stride_w, stride_h) = _fields(custom, 3)
    strides = stride_h, stride_w
    sizes = [
        size * stride if padding == "SAME" else (size - 1) * stride + kernel
        for size, stride, kernel in zip(x.dims()[1:3], strides, w.type.sizes[1:3], strict=True)
    ]
    return nhwc.conv_transpose(x, transposed(w, (3, 0, 1, 2)), bias, sizes=sizes, strides=strides, padding=padding)


def _tiles(custom: bytes) -> tuple[str, int, int, int]:
    """The padding, the window's height and width, and the fused activation."""
    padding, (stride_w, stride_h, width, height, activation) = _fields(custom, 6)
    require(min(width, height) > 0 and width * height <= _MAX_WINDOW, f"a window of {height} by {width}")
    if (stride_h, stride_w) != (height, width):
        raise UnsupportedError("strides that differ from the window are not supported")
    return padding, height, width, activation


@translates("MaxPoolingWithArgmax2D")
def max_pool_with_argmax(x: Value, *, custom: bytes) -> tuple[Value, Value]:
    """The maxima, and the row-major position of each within its window, as a float."""
    padding, height, width, activation = _tiles(custom)
    y = nhwc.pool(x, "max", window=(height, width), strides=(height, width), padding=padding)
    rows, columns = y.dim(1) * height, y.dim(2) * width
    if padding == "SAME":
        extras = rows - x.dim(1), columns - x.dim(2)
        x = build.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in extras)], fill=np.finfo(F32).min)
    cells = itertools.product(range(height), range(width))
    taps = [x.slice(1, row, rows, height).slice(2, column, columns, width) for row, column in cells]
    return activate(y, activation), ops.ArgReduce(4)(build.stack(taps, 4)).astype(F32)


@translates("MaxUnpooling2D")
def max_unpool(x: Value, positions: Value, *, custom: bytes) -> Value:
    """Each element goes to its position within a window of zeros."""
    _, height, width, activation = _tiles(custom)
    batch, rows, columns, channels = x.dims()
    spread = lookups.one_hot(positions, Const(height * width), x.unsqueeze(3), 0.0, axis=3)
    y = spread.reshape(-1, columns, height, width * channels).transpose((0, 2, 1, 3))
    return activate(y.reshape(batch, rows * height, columns * width, channels), activation)
