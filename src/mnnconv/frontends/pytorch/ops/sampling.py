"""Resizing, ops that read an image at computed positions, and torchvision's ops for detection."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.table import Sizes, aten, cast, fixed, translates
from mnnconv.frontends.pytorch.ops.windows import geometry
from mnnconv.frontends.recipes import regions, sampling, suppression
from mnnconv.frontends.recipes.resizing import Method, Target, by_count, by_scale
from mnnconv.ir import F32, I32, INT_MAX, Const, Value, build, ops
from mnnconv.ir.interpolation import Padding

Mode = Literal["nearest", "linear", "cubic"]

_GRID_MODES: tuple[Mode, ...] = ("linear", "nearest", "cubic")
_GRID_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)
_METHODS = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": Method("nearest", "asymmetric"),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": Method("nearest", "tf_half_pixel"),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": Method("linear", "half_pixel"),
    "upsample_bicubic2d": Method("cubic", "half_pixel"),
    "_upsample_bilinear2d_aa": Method("linear", "half_pixel", antialias=True, exclude_outside=True),
    "_upsample_bicubic2d_aa": Method("cubic", "half_pixel", cubic_a=-0.5, antialias=True, exclude_outside=True),
}


def _upsample(
    method: Method,
    x: Value,
    /,
    *,
    output_size: Sizes | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    if x.dtype != F32 and method.mode != "nearest":
        raise UnsupportedError("interpolating integers is not supported; cast the image to float first")
    if align_corners and method.antialias:
        raise UnsupportedError("antialiasing with aligned corners is not supported")
    axes = range(2, x.rank)
    factors = scale_factors or [scales_d, scales_h, scales or scales_w][-len(axes) :]
    wanted = zip(axes, output_size or [None] * len(axes), factors, strict=True)
    targets = {axis: _target(x, axis, count, fixed(factor, "a scale")) for axis, count, factor in wanted}
    if all(target.scale.items == (1,) for target in targets.values()):
        return x
    if align_corners:
        counts = {axis: by_count(x, axis, target.count) for axis, target in targets.items()}
        return Method(method.mode, "align_corners").apply(x, counts)
    if method.mode == "nearest":
        return _nearest(x, targets, 0.5 if method.coordinates == "tf_half_pixel" else 0.0)
    return method.apply(x, targets)


def _target(x: Value, axis: int, count: Any, factor: float | None) -> Target:
    """A factor places the cells even where the size that it gives was rounded down."""
    size = x.dim(axis)
    if count is None and factor and isinstance(size, Value):
        return by_scale(x, axis, float(factor))
    count = int(size * factor) if count is None else count
    if not factor or (isinstance(size, int) and count in (size, size * factor)):
        return by_count(x, axis, count)
    return Target(cast(count, I32), Const(float(factor)), "scale" if factor % 1 == 0 else "both")


def _nearest(x: Value, targets: dict[int, Target], shift: float) -> Value:
    """PyTorch multiplies by the inverse factor in float32, which decides the cell where a position is whole.

    The IR's op divides, so it is used only where that picks the same cells.
    """
    cells = {}
    for axis, target in targets.items():
        size = cast(x.dim(axis), F32)
        step = size / target.count.astype(F32) if target.given == "count" else 1 / target.scale
        cells[axis] = ops.Binary("min")((build.arange(target.count, F32) + shift) * step, size - 1).astype(I32)
    if all(_is_plain(x.shape[axis], target, cells[axis]) for axis, target in targets.items()):
        return Method("nearest", "asymmetric").apply(x, targets)
    for axis, picked in cells.items():
        x = ops.Gather(axis, negative=False)(x, picked)
    return x


def _is_plain(size: int | None, target: Target, cells: Value) -> bool:
    if size is None or target.given != "count" or not isinstance(cells, Const):
        return target.scale.items[0] in _EXACT_FACTORS
    return np.array_equal(ops.Resize("nearest", "asymmetric").taps(size, cells.array.size)[0].ravel(), cells.array)


for _names, _method in _METHODS.items():
    aten(_names)(partial(_upsample, _method))


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Value, *, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Value:
    return sampling.grid_sample(x, grid, _GRID_MODES[interpolation_mode], _GRID_PADDINGS[padding_mode], align_corners)


@translates("torchvision.nms")
def non_max_suppression(boxes: Value, *, scores: Value, iou_threshold: float) -> Value:
    return suppression.select_boxes(boxes, scores, INT_MAX, iou_threshold)


@translates("torchvision.roi_align")
def roi_align(
    x: Value,
    *,
    rois: Value,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    corners, images = rois.slice(1, 1) * spatial_scale - 0.5 * aligned, build.take(rois, 0, 1)
    return sampling.roi_align(x, corners, images, (pooled_height, pooled_width), sampling_ratio, aligned=aligned)


@translates("torchvision.roi_pool")
def roi_pool(x: Value, *, rois: Value, spatial_scale: float, pooled_height: int, pooled_width: int) -> Value:
    return regions.max_in_regions(x, rois, pooled_height, pooled_width, spatial_scale)


@translates("torchvision.deform_conv2d")
def deform_conv(
    x: Value,
    *,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    window = ops.Windowed(**geometry(2, (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)))
    kernel = weight.type.sizes[2:]
    return sampling.deform_conv(
        x, weight, offset, bias, mask if use_mask else None, kernel, window, groups, offset_groups
    )
