"""Pooling layers."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.caffe.layers.geometry import check_image, fixed_sizes, per_axis
from mnnconv.frontends.caffe.layers.shapes import flatten
from mnnconv.frontends.caffe.layers.table import layer
from mnnconv.frontends.recipes.regions import LOWEST, max_in_regions
from mnnconv.ir import F32, Value, build, ops
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import require

TINY = float(np.finfo(F32).tiny)


class Method(enum.Enum):
    MAX = 0
    AVE = 1
    STOCHASTIC = 2


class RoundMode(enum.Enum):
    CEIL = 0
    FLOOR = 1


def window(kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]) -> ops.Pool:
    """Caffe's average: the count of windows rounds up, and padding counts as cells."""
    require(all(p < k for p, k in zip(pads, kernel, strict=True)), "its padding must be smaller than its kernel")
    return ops.Pool(
        kind="average",
        window=tuple(kernel),
        strides=tuple(strides),
        dilations=(1,) * len(kernel),
        pads=tuple((n, n) for n in pads),
        ceil=True,
        count_pads=True,
    )


def _pooled(x: Value, average: ops.Pool, method: Method) -> Value:
    if method is Method.STOCHASTIC:  # at inference, the mean with each cell weighted by itself
        return _pooled(x * x, average, Method.AVE) / (_pooled(x, average, Method.AVE) + TINY)
    y = (average if method is Method.AVE else replace(average, kind="max", count_pads=False))(x)
    if average.ceil and not np.any(average.pads):
        for size, count, kernel, stride in zip(x.shape[2:], y.shape[2:], average.window, average.strides, strict=True):
            if size and count != -((kernel - size) // stride) + 1:
                raise UnsupportedError("its last window lies wholly outside the bottom, where Caffe gives no number")
    return y


@layer("Pooling", reads=["pooling"])
def pooling(
    x: Value,
    *,
    tops: int,
    pool: Method = Method.MAX,
    global_pooling: bool = False,
    kernel_size: Sequence[int] = (),
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Sequence[int] = (),
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Sequence[int] = (),
    pad_h: int | None = None,
    pad_w: int | None = None,
    round_mode: RoundMode = RoundMode.CEIL,
    ceil_mode: bool = True,
    avg_include_pad: bool = True,
) -> list[Value]:
    require(x.rank > 2, "its bottom has no spatial axes")
    count, masked = x.rank - 2, tops == 2 and pool is Method.MAX
    strides = per_axis("stride", count, stride, stride_h, stride_w, default=1)
    pads = per_axis("pad", count, pad, pad_h, pad_w, default=0)
    if global_pooling:
        require(not any(pads), "global pooling cannot be padded")
        if pool is not Method.STOCHASTIC and not masked:
            return [build.reduce("max" if pool is Method.MAX else "mean", x, range(2, x.rank), keepdims=True)]
        kernel = tuple(fixed_sizes(x, *range(2, x.rank)))
    else:
        kernel = per_axis("kernel", count, kernel_size, kernel_h, kernel_w)
    op = window(kernel, strides, pads)
    y = _pooled(x, replace(op, ceil=ceil_mode and round_mode is RoundMode.CEIL, count_pads=avg_include_pad), pool)
    return [y, _mask(x, y, kernel, strides, pads)] if masked else [y]


def _mask(x: Value, y: Value, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]) -> Value:
    """Where in its plane of `x` each maximum in `y` first stands."""
    check_image(x)
    (height, width), counts = fixed_sizes(x, 2, 3), fixed_sizes(y, 2, 3)
    widths = [(0, 0), (0, 0), *((p, p + s) for p, s in zip(pads, strides, strict=True))]
    check_folded((height + sum(widths[2])) * (width + sum(widths[3])))
    positions = np.arange(height * width, dtype=F32).reshape(1, 1, height, width)
    x, positions = build.pad(x, widths, fill=LOWEST), np.pad(positions, widths, constant_values=-1)
    cut, mask = ops.Slice((2, 3), tuple(strides)), build.full((), -1)
    for cell in reversed(list(itertools.product(*map(range, kernel)))):
        ends = [start + (n - 1) * s + 1 for start, n, s in zip(cell, counts, strides, strict=True)]
        mask = ops.Select()(ops.Binary("eq")(cut(x, cell, ends), y), cut(positions, cell, ends), mask)
    return mask


@layer("Pooling3D", reads=["pooling3d"])
def pooling_3d(
    x: Value,
    *,
    kernel_size: int,
    kernel_depth: int,
    pool: Method = Method.MAX,
    stride: int = 1,
    temporal_stride: int = 1,
    pad: int = 0,
    temporal_pad: int = 0,
) -> Value:
    """C3D's layer."""
    op = window((kernel_depth, kernel_size, kernel_size), (temporal_stride, stride, stride), (temporal_pad, pad, pad))
    return _pooled(x, op, pool)


@layer("SPP", reads=["spp"])
def spatial_pyramid(x: Value, *, pyramid_height: int, pool: Method = Method.MAX) -> Value:
    """Level i has 2**i bins on a side. A pyramid of one level is not flattened."""
    check_image(x)
    require(0 < pyramid_height < 16, f"a pyramid cannot have {pyramid_height} levels")
    sizes, levels = fixed_sizes(x, 2, 3), []
    for bins in (2**level for level in range(pyramid_height)):
        kernel = [-(-size // bins) for size in sizes]
        pads = [(k * bins - size + 1) // 2 for k, size in zip(kernel, sizes, strict=True)]
        levels.append(_pooled(x, window(kernel, kernel, pads), pool))
    return levels[0] if pyramid_height == 1 else build.concat([flatten(y) for y in levels], 1)


@layer("ROIPooling", reads=["roi_pooling"])
def roi_pooling(x: Value, rois: Value, *, pooled_h: int, pooled_w: int, spatial_scale: float = 1.0) -> Value:
    """Fast R-CNN's layer."""
    check_image(x)
    return max_in_regions(x, rois, pooled_h, pooled_w, spatial_scale)
