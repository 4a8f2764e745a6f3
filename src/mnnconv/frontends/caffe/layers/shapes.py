"""Layers that move elements without changing them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mnnconv.frontends.caffe.layers.table import Shape, layer
from mnnconv.ir import I32, Value, build, normal_axis, ops
from mnnconv.ir.types import require, show


@layer("Split")
def split(x: Value, *, tops: int) -> list[Value]:
    return [x] * tops


@layer("Silence")
def silence(*_: Value) -> list[Value]:
    return []


@layer("Flatten", reads=["flatten"])
def flatten(x: Value, *, axis: int = 1, end_axis: int = -1) -> Value:
    first, last = normal_axis(axis, x.rank), normal_axis(end_axis, x.rank)
    require(first <= last, "end_axis comes before axis")
    return x.reshape(*[0] * first, -1, *x.dims()[last + 1 :])


@layer("Reshape", reads=["reshape"])
def reshape(x: Value, *, shape: Shape, axis: int = 0, num_axes: int = -1) -> Value:
    """`shape` replaces `num_axes` axes from `axis`, which counts the gaps between axes, so -1 is after the last."""
    first = normal_axis(axis, x.rank + 1)
    require(-1 <= num_axes <= x.rank - first, f"{num_axes} axes from axis {axis} do not fit rank {x.rank}")
    return x.reshape(*[0] * first, *shape.dim, *([] if num_axes == -1 else x.dims()[first + num_axes :]))


@layer("Permute", reads=["permute"])
def permute(x: Value, *, order: Sequence[int] = ()) -> Value:
    """The axes that `order` leaves out follow it."""
    return x.transpose([*order, *(axis for axis in range(x.rank) if axis not in order)])


@layer("Concat", reads=["concat"])
def concat(first: Value, *rest: Value, axis: int = 1, concat_dim: int | None = None) -> Value:
    return build.concat([first, *rest], axis if concat_dim is None else concat_dim)


@layer("Slice", reads=["slice"])
def slice_(
    x: Value, *, tops: int, axis: int = 1, slice_dim: int | None = None, slice_point: Sequence[int] = ()
) -> list[Value]:
    axis = normal_axis(axis if slice_dim is None else slice_dim, x.rank)
    size = x.shape[axis]
    if not slice_point:
        require((size or 0) % tops == 0, f"a size of {size} does not split evenly into {tops}")
        return build.split(x, axis, [x.dim(axis) // tops] * tops)
    rising = all(a < b for a, b in itertools.pairwise([0, *slice_point])) and (size is None or slice_point[-1] < size)
    require(rising, f"the slice points {list(slice_point)} must rise, and lie inside a size of {size}")
    return [x.slice(axis, start, end) for start, end in itertools.pairwise([0, *slice_point, None])]


@layer("Crop", reads=["crop"])
def crop(x: Value, like: Value, *, axis: int = 2, offset: Sequence[int] = (0,)) -> Value:
    require(x.rank == like.rank, "its bottoms differ in rank")
    axes = tuple(range(normal_axis(axis, x.rank), x.rank))
    require(len(offset) in (1, len(axes)), f"it has {len(offset)} offsets for {len(axes)} axes")
    starts = list(offset) * (len(axes) // len(offset))
    ends = [like.dim(i) + start for i, start in zip(axes, starts, strict=True)]
    y = ops.Slice(axes, (1,) * len(axes))(x, starts, build.vector(*ends))
    fits = min(starts) >= 0 and all(y.shape[i] in (None, like.shape[i]) for i in axes)
    require(fits, f"{show(like.shape)} at the offsets {starts} does not fit in {show(x.shape)}")
    return y


@layer("Tile", reads=["tile"])
def tile(x: Value, *, tiles: int, axis: int = 1) -> Value:
    return ops.Tile()(x, [tiles if i == normal_axis(axis, x.rank) else 1 for i in range(x.rank)])


@layer("Reverse", reads=["reverse"])
def reverse(x: Value, *, axis: int = 0) -> Value:
    """The layer with which text recognisers run an LSTM backwards."""
    return x.slice(axis, step=-1)


@layer("ShuffleChannel", reads=["shuffle_channel"])
def shuffle_channel(x: Value, *, group: int = 1) -> Value:
    require(x.rank >= 2 and group > 0, "it needs channels and a positive group")
    _, channels, *sizes = x.dims()
    y = x.reshape(0, group, channels // group, *sizes)
    return y.transpose((0, 2, 1, *range(3, y.rank))).reshape(0, channels, *sizes)


@layer("BatchReindex")
def batch_reindex(x: Value, indices: Value) -> Value:
    require(indices.rank == 1, "its second bottom must be a vector")
    return ops.Gather(0, negative=False)(x, indices.astype(I32))


@layer("Filter")
def filter_(first: Value, *rest: Value) -> list[Value]:
    """The last bottom has a number for each sample, and the samples with 0 are dropped from the others."""
    *data, selector = first, *rest
    kept = ops.NonZero()(selector.reshape(-1)).squeeze(1)
    return [ops.Gather(0, negative=False)(x, kept) for x in data]
