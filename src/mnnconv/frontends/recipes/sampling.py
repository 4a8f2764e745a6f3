"""Ops that read an image at computed positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from mnnconv.frontends.recipes.axes import along
from mnnconv.frontends.recipes.resizing import cubic_weights
from mnnconv.ir import F32, I32, Const, Value, build, channels_first, ops
from mnnconv.ir.interpolation import (
    GRID_TAPS,
    Padding,
    Taps,
    axis_size,
    clamp,
    interpolate,
    linear_taps,
    sample_grid,
    weighted_pixels,
)
from mnnconv.ir.limits import check_folded
from mnnconv.ir.ops import Binary, Select, Unary


def grid_sample(
    x: Value, grid: Value, kind: Literal["nearest", "linear", "cubic"], padding: Padding, align_corners: bool
) -> Value:
    if x.rank == 4 and kind != "cubic":
        return ops.GridSample(kind, padding, align_corners)(x.astype(F32), grid).astype(x.dtype)
    taps = _cubic_taps if kind == "cubic" else GRID_TAPS[kind]
    return sample_grid(x.astype(F32), grid, taps, padding, align_corners).astype(x.dtype)


def _cubic_taps(at: Value, padded: Callable[[Value], Value]) -> Taps:
    cells = [Unary("floor")(at) + offset for offset in (-1, 0, 1, 2)]
    return [(padded(cell), cubic_weights(Unary("abs")(cell - at), -0.75)) for cell in cells]


def roi_align(
    x: Value, corners: Value, images: Value, cells: Sequence[int], ratio: int, *, aligned: bool, averaged: bool = True
) -> Value:
    """`corners` are (left, top, right, bottom) in pixels. Unless `aligned`, a region spans at least one.

    Samples lie in a tensor [region, row, sample, column, sample]; a region with fewer gives the rest no weight.
    """
    taps = []
    for axis, bins, new_axes in ((2, cells[0], (3, 4)), (3, cells[1], (1, 2))):
        start, end = (build.take(corners, 3 - axis + side, 1).unsqueeze(1, 2) for side in (0, 2))
        extent = (end - start if aligned else Binary("max")(end - start, 1)) / bins
        at, weight = _region_samples(start, extent, bins, ratio, averaged)
        size = axis_size(x, axis)
        weight = Select()(Binary("and")(Binary("ge")(at, -1), Binary("le")(at, size)), weight, 0)
        pairs = linear_taps(clamp(at, size))
        taps.append([(cell.unsqueeze(*new_axes), (share * weight).unsqueeze(*new_axes)) for cell, share in pairs])
    # ONNX takes the maximum of the four weighted corners, not of their sum.
    y = functools.reduce(
        Binary("add" if averaged else "max"), weighted_pixels(x, along(images.astype(I32), 0, 5), taps)
    )
    return build.reduce("sum" if averaged else "max", y, [2, 4]).transpose(channels_first(4))


def _region_samples(start: Value, extent: Value, bins: int, ratio: int, averaged: bool) -> tuple[Value, Value]:
    """Positions and weights [region, bin, sample]. Under a maximum, spare samples repeat the last one."""
    count = Const(float(ratio)) if ratio > 0 else Unary("ceil")(extent)
    most = build.reduce("max", build.concat([count.reshape(-1), Const([1.0])], 0))
    samples, divisor = build.arange(most, F32), Binary("max")(count, 1)
    offsets = (Binary("min")(samples, divisor - 1) + 0.5) * extent / divisor
    weight = Binary("lt")(samples, count).astype(F32) / divisor if averaged else Binary("gt")(count, 0).astype(F32)
    return start + build.arange(bins, F32).unsqueeze(1) * extent + offsets, weight


def deform_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None,
    mask: Value | None,
    kernel: Sequence[int],
    window: ops.Windowed,
    group: int,
    offset_group: int,
) -> Value:
    """Gathers what each cell of the kernel meets into channels, then convolves those with a kernel of size 1."""
    check_folded(math.prod(kernel))
    count, cells = len(kernel), np.indices(kernel).reshape(len(kernel), -1)
    sizes = offsets.dims()[2:]
    images = x.reshape(-1, w.dim(1) * group // offset_group, *x.dims()[2:])
    offsets = offsets.reshape(-1, cells.shape[1], count, *sizes)
    taps = []
    for i, (before, _) in enumerate(window.explicit_pads((), kernel)):
        origins = along(build.arange(sizes[i], F32) * window.strides[i] - before, i + 2, x.rank)
        spread = along(Const((cells[i] * window.dilations[i]).astype(F32)), 1, x.rank)
        taps.append(linear_taps(build.take(offsets, i, 2) + origins + spread))
    seen = interpolate(images, along(build.arange(images.dim(0)), 0, x.rank), taps)
    seen = seen * mask.reshape(-1, cells.shape[1], *sizes, 1) if mask else seen
    columns = seen.transpose(channels_first(seen.rank)).reshape(-1, w.dim(1) * group * cells.shape[1], *sizes)
    pointwise = ops.Conv(groups=group, strides=(1,) * count, dilations=(1,) * count, pads=((0, 0),) * count)
    return pointwise(columns, w.reshape(0, -1, *[1] * count), bias or np.zeros(w.dim(0), F32))
