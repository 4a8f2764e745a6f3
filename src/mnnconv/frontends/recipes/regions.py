"""Pooling over regions of interest."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, I32, Value, build, loop, ops
from mnnconv.ir.types import require

LOWEST = float(np.finfo(F32).min)


def max_in_regions(x: Value, rois: Value, pooled_h: int, pooled_w: int, spatial_scale: float) -> Value:
    """A region is (image, left, top, right, bottom), and an empty bin gives 0."""
    require(x.rank == 4, "regions need an N,C,H,W image")
    require(min(pooled_h, pooled_w) > 0, "pooled_h and pooled_w must be positive")
    rois = rois.reshape(-1, 5)
    corners = rois.slice(1, 1) * spatial_scale
    corners = ops.Unary("sign")(corners) * ops.Unary("floor")(ops.Unary("abs")(corners) + 0.5)
    left, top, right, bottom = build.split(corners, 1, [1] * 4)
    rows, columns = _bins(top, bottom, pooled_h, x.dim(2)), _bins(left, right, pooled_w, x.dim(3))
    images = build.take(rois, 0, axis=1).astype(I32)

    def region(i: Value) -> tuple[bool, list[Value], list[Value]]:
        y = build.take(x, build.take(images, i))
        for bins in (rows, columns):  # each turn pools axis 1 and moves it to the end
            inside = build.take(bins, i).unsqueeze(2)
            y = build.reduce("max", ops.Select()(inside, y.unsqueeze(1), LOWEST), [2]).transpose((0, 2, 1))
        return True, [], [ops.Select()(ops.Binary("gt")(y, LOWEST), y, 0.0)]

    return loop(rois.dim(0), True, [], region)[0].reshape(rois.dim(0), x.dim(1), pooled_h, pooled_w)


def _bins(first: Value, last: Value, count: int, size: int | Value) -> Value:
    """[regions, count, size]: does a cell belong to a bin?"""
    step = ops.Binary("max")(last - first + 1, 1.0) / float(count)
    starts = ops.Unary("floor")(step * build.arange(count, F32)) + first
    ends = ops.Unary("ceil")(step * (build.arange(count, F32) + 1)) + first
    cells = build.arange(size, F32)
    return ops.Binary("and")(ops.Binary("ge")(cells, starts.unsqueeze(2)), ops.Binary("lt")(cells, ends.unsqueeze(2)))
