"""Ops that read or write an image at computed positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from mnnconv.frontends.onnx.ops.resize import cubic_weights
from mnnconv.frontends.onnx.ops.shape import entries
from mnnconv.frontends.onnx.ops.table import along, known, known_size, option, translates
from mnnconv.frontends.onnx.ops.windows import geometry
from mnnconv.frontends.recipes.regions import max_in_regions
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

Ints = Sequence[int]

_PADDINGS: dict[str, Padding] = {"zeros": "zeros", "border": "border", "reflection": "reflection"}
_MODES: dict[str, Literal["nearest", "linear", "cubic"]] = {
    "nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic",
}  # fmt: skip


@translates("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    kind, padding = option("mode", mode, _MODES), option("padding_mode", padding_mode, _PADDINGS)
    if x.rank == 4 and kind != "cubic":
        return ops.GridSample(kind, padding, bool(align_corners))(x.astype(F32), grid).astype(x.dtype)
    taps = _cubic_taps if kind == "cubic" else GRID_TAPS[kind]
    return sample_grid(x.astype(F32), grid, taps, padding, bool(align_corners)).astype(x.dtype)


def _cubic_taps(at: Value, padded: Callable[[Value], Value]) -> Taps:
    cells = [Unary("floor")(at) + offset for offset in (-1, 0, 1, 2)]
    return [(padded(cell), cubic_weights(Unary("abs")(cell - at), -0.75)) for cell in cells]


@translates("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    height, width = pooled_shape
    return max_in_regions(x, rois, height, width, spatial_scale)


@translates("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    """Samples lie in a tensor [region, row, sample, column, sample]; a region with fewer gives the rest no weight."""
    coordinates = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    shift = option("coordinate_transformation_mode", coordinates, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    averaged, corners = option("mode", mode, {"avg": True, "max": False}), rois * spatial_scale - shift
    taps = []
    for axis, bins, new_axes in ((2, output_height, (3, 4)), (3, output_width, (1, 2))):
        start, end = (build.take(corners, 3 - axis + side, 1).unsqueeze(1, 2) for side in (0, 2))
        extent = (end - start if shift else Binary("max")(end - start, 1)) / bins
        at, weight = _region_samples(start, extent, bins, sampling_ratio, averaged)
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


@translates("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Gathers what each cell of the kernel meets into channels, then convolves those with a kernel of size 1."""
    kernel = kernel_shape or [known_size(w, axis, "the shape of the weights") for axis in range(2, w.rank)]
    check_folded(math.prod(kernel))
    count, cells = len(kernel), np.indices(kernel).reshape(len(kernel), -1)
    window, sizes = ops.Windowed(**geometry(count, strides, dilations, pads)), offsets.dims()[2:]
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
    pointwise = ops.Conv(groups=group, **geometry(count, (), (), ()))
    return pointwise(columns, w.reshape(0, -1, *[1] * count), bias or np.zeros(w.dim(0), F32))


@translates("Col2Im")
def col2im(x: Value, image: Value, block: Value, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()) -> Value:
    """A transposed convolution whose weights put each row of a block at its cell."""
    kernel, sizes = known(block, "the shape of the blocks"), entries(image)
    fields, cells = geometry(len(kernel), strides, dilations, pads), math.prod(kernel)
    axes = zip(sizes, fields["pads"], ops.Windowed(**fields).extents(kernel), fields["strides"], strict=True)
    counts = [(size + sum(margins) - extent) // stride + 1 for size, margins, extent, stride in axes]
    starts = build.vector(*(before for before, _ in fields["pads"]))
    op = ops.ConvTranspose(**geometry(len(kernel), strides, dilations, ()), output_pads=(0,) * len(kernel))
    check_folded(cells * cells)
    y = op(x.astype(F32).reshape(-1, cells, *counts), np.eye(cells, dtype=F32).reshape(cells, 1, *kernel), [0.0])
    y = build.pad(y, [(0, 0), (0, 0), *((0, stride - 1) for stride in op.strides)])
    y = ops.Slice(tuple(range(2, y.rank)), (1,) * len(kernel))(y, starts, starts + image)
    return y.reshape(x.dim(0), x.dim(1) // cells, *sizes).astype(x.dtype)


@translates("MaxUnpool")
def max_unpool(
    x: Value, positions: Value, shape: Value | None = None, *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    fields = geometry(len(kernel_shape), strides, (), pads)
    axes = zip(x.dims()[2:], fields["strides"], fields["pads"], kernel_shape, strict=True)
    natural: list[Any] = [*x.dims()[:2], *((n - 1) * stride - sum(margins) + k for n, stride, margins, k in axes)]
    sizes = natural if shape is None else entries(shape)
    flat = ops.ScatterElements(0)(build.full([build.volume(sizes)], 0), positions.reshape(-1), x.reshape(-1))
    return flat.reshape(*sizes)
