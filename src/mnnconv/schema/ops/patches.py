"""Ops that only stock's converter writes: for 3-D convolutions, for PyTorch's unfold and fold, and for EyeLike."""

from __future__ import annotations

from mnnconv.ir import ShapeError, Value, build, ops, patches
from mnnconv.schema import tables as t
from mnnconv.schema.ops.convolution import window_attributes
from mnnconv.schema.rules import Rules, Site

rules = Rules()


def _window(site: Site) -> tuple[tuple[int, int], ops.Windowed]:
    if (common := site.table(t.Convolution2D).common) is None:
        raise ShapeError("it has no parameters")
    attributes = window_attributes(common, 4)
    del attributes["act"]
    site.gives = "NCHW"
    return (common.kernelY, common.kernelX), ops.Windowed(**attributes)


@rules.raises("Im2Col")
def raise_im2col(site: Site, x: Value) -> Value:
    """The images of the batch lie side by side in one matrix."""
    columns = patches.im2col(x.transpose((0, 3, 1, 2)) if site.tags[0] == "NHWC" else x, *_window(site))
    return columns.transpose((1, 0, 2)).reshape(0, -1)


@rules.raises("Col2Im")
def raise_col2im(site: Site, x: Value, sizes: Value) -> Value:
    height, width = (build.take(sizes.reshape(2), i) if n is None else n for i, n in enumerate(sizes.items))
    return patches.col2im(x.unsqueeze(0) if x.rank == 2 else x, [height, width], *_window(site))


@rules.raises("EyeLike")
def raise_eye_like(site: Site, x: Value, diagonal: Value | None = None) -> Value:
    columns = build.arange(x.dim(-2)).unsqueeze(1) + (0 if diagonal is None else diagonal.reshape())
    return ops.Broadcast()(ops.Binary("eq")(columns, build.arange(x.dim(-1))).astype(x.dtype), ops.Shape()(x))
