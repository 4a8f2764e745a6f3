"""Ops that read or write an image at computed positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from mnnconv.frontends.onnx.ops.table import known, option, translates
from mnnconv.frontends.onnx.ops.windows import geometry
from mnnconv.frontends.recipes import sampling
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.frontends.recipes.regions import max_in_regions
from mnnconv.ir import Value, build, ops, patches
from mnnconv.ir.interpolation import (
    Padding,
)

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
    return sampling.grid_sample(x, grid, kind, padding, bool(align_corners))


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
    coordinates = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    shift = option("coordinate_transformation_mode", coordinates, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    averaged = option("mode", mode, {"avg": True, "max": False})
    corners, size = rois * spatial_scale - shift, (output_height, output_width)
    return sampling.roi_align(x, corners, images, size, sampling_ratio, aligned=bool(shift), averaged=averaged)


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
    kernel = kernel_shape or [known_size(w, axis, "the shape of the weights") for axis in range(2, w.rank)]
    window = ops.Windowed(**geometry(len(kernel), strides, dilations, pads))
    return sampling.deform_conv(x, w, offsets, bias, mask, kernel, window, group, offset_group)


@translates("Col2Im")
def col2im(x: Value, image: Value, block: Value, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()) -> Value:
    kernel = known(block, "the shape of the blocks")
    return patches.col2im(
        x, build.elements(image), kernel, ops.Windowed(**geometry(len(kernel), strides, dilations, pads))
    )


@translates("MaxUnpool")
def max_unpool(
    x: Value, positions: Value, shape: Value | None = None, *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    fields = geometry(len(kernel_shape), strides, (), pads)
    axes = zip(x.dims()[2:], fields["strides"], fields["pads"], kernel_shape, strict=True)
    natural: list[Any] = [*x.dims()[:2], *((n - 1) * stride - sum(margins) + k for n, stride, margins, k in axes)]
    sizes = natural if shape is None else build.elements(shape)
    flat = ops.ScatterElements(0)(build.full([build.volume(sizes)], 0), positions.reshape(-1), x.reshape(-1))
    return flat.reshape(*sizes)
