"""Images as the patches under a sliding window, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnconv.ir import build, ops
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import F32
from mnnconv.ir.value import Value


def im2col(x: Value, kernel: Sequence[int], window: ops.Windowed) -> Value:
    """[N, C * cells of the kernel, positions of the window], gathered along one axis after the other."""
    y = build.pad(x, [(0, 0), (0, 0), *window.explicit_pads(x.shape[2:], kernel)])  # type: ignore[arg-type]
    axes = zip(range(2, x.rank), kernel, window.extents(kernel), window.strides, window.dilations, strict=True)
    for axis, size, extent, stride, dilation in reversed(list(axes)):
        starts = build.arange((y.dim(axis) - extent) // stride + 1) * stride
        y = ops.Gather(axis, negative=False)(y, (build.arange(size) * dilation).unsqueeze(1) + starts)
    y = y.transpose((0, 1, *range(2, y.rank, 2), *range(3, y.rank, 2)))
    return y.reshape(0, x.dim(1) * math.prod(kernel), -1)


def col2im(x: Value, sizes: Sequence[Any], kernel: Sequence[int], window: ops.Windowed) -> Value:
    """A transposed convolution whose weights put each row of a block at its cell."""
    pads, cells, count = window.explicit_pads((), kernel), math.prod(kernel), len(kernel)
    axes = zip(sizes, pads, window.extents(kernel), window.strides, strict=True)
    counts = [(size + sum(margins) - extent) // stride + 1 for size, margins, extent, stride in axes]
    starts = build.vector(*(before for before, _ in pads))
    op = ops.ConvTranspose(
        strides=window.strides, dilations=window.dilations, pads=((0, 0),) * count, output_pads=(0,) * count
    )
    check_folded(cells * cells)
    y = op(x.astype(F32).reshape(-1, cells, *counts), np.eye(cells, dtype=F32).reshape(cells, 1, *kernel), [0.0])
    y = build.pad(y, [(0, 0), (0, 0), *((0, stride - 1) for stride in op.strides)])
    y = ops.Slice(tuple(range(2, y.rank)), (1,) * count)(y, starts, starts + build.vector(*sizes))
    return y.reshape(x.dim(0), x.dim(1) // cells, *sizes).astype(x.dtype)
