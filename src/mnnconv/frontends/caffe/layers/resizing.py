"""The forks' layers that change the size of an image."""

from __future__ import annotations

from mnnconv.frontends.caffe.layers.geometry import check_image, per_axis
from mnnconv.frontends.caffe.layers.table import layer
from mnnconv.ir import I32, Value, build, ops
from mnnconv.ir.types import require


@layer("Interp", reads=["interp"])
def interp(
    x: Value,
    like: Value | None = None,
    *,
    height: int = 0,
    width: int = 0,
    zoom_factor: int | None = None,
    shrink_factor: int | None = None,
    pad_beg: int = 0,
    pad_end: int = 0,
) -> Value:
    """DeepLab's bilinear resize. The factors apply to the gaps between cells, and the pads can only crop."""
    check_image(x)
    require(pad_beg <= 0 and pad_end <= 0, "pad_beg and pad_end cannot be positive")
    for axis in (2, 3):
        x = x.slice(axis, -pad_beg, pad_end or None)
    if zoom_factor is not None or shrink_factor is not None:
        zoom, shrink = (1 if factor is None else factor for factor in (zoom_factor, shrink_factor))
        require(min(zoom, shrink) > 0, "its factors must be positive")
        require(not (height or width or like), "it has both a factor and a size")
        sizes = [(size - 1) // shrink * zoom + 1 for size in x.dims()[2:]]
    else:
        sizes = like.dims()[2:] if like else [height, width]
    return ops.Resize("linear", "align_corners")(x, build.vector(*sizes))


@layer("Resize", reads=["img_size"])
def resize(x: Value, *, x_scaling: float = 1.0, y_scaling: float = 1.0) -> Value:
    check_image(x)
    return ops.Resize("linear", "asymmetric")(x, [y_scaling, x_scaling])


@layer("Upsample", reads=["upsample"])
def upsample(
    x: Value,
    mask: Value | None = None,
    *,
    scale: float = 2.0,
    scale_h: float | None = None,
    scale_w: float | None = None,
    upsample_h: int | None = None,
    upsample_w: int | None = None,
    pad_out_h: bool = False,
    pad_out_w: bool = False,
) -> Value:
    """With one bottom, the nearest-neighbour layer of YOLO ports. With a pooling mask, SegNet's unpooling."""
    check_image(x)
    scales = [scale if each is None else each for each in (scale_h, scale_w)]
    nearest = ops.Resize("nearest", "asymmetric")
    if upsample_h is not None or upsample_w is not None:
        sizes = list(per_axis("upsample", 2, (), upsample_h, upsample_w))
    elif mask is None:
        require(not pad_out_h and not pad_out_w, "pad_out_h and pad_out_w need a pooling mask")
        return nearest(x, scales)
    else:
        require(all(each.is_integer() for each in scales), "unpooling needs a whole scale")
        sizes = [x.dim(2) * int(scales[0]) - int(pad_out_h), x.dim(3) * int(scales[1]) - int(pad_out_w)]
    if mask is None:
        return nearest(x, sizes)
    planes = build.full((x.dim(0), x.dim(1), build.volume(sizes)), 0)
    y = ops.ScatterElements(2)(planes, mask.reshape(0, 0, -1).astype(I32), x.reshape(0, 0, -1))
    return y.reshape(0, 0, *sizes)
