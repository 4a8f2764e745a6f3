"""Ops that read or write at positions given as data."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.table import aten, axis_of, broadcast_like, cast, extremes, promoted, shaped
from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.recipes.axes import along
from mnnconv.frontends.recipes.unique import unique_entries
from mnnconv.ir import BOOL, F32, I32, U8, Value, as_value, build, inverse, ops
from mnnconv.ir.ops import Binary, Select

Indices = Sequence[Value | None]

_COMBINE: dict[str | None, ops.Combine] = {
    None: "replace", "sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul",
    "amax": "max", "amin": "min",
}  # fmt: skip
_BAG_MODES = ("sum", "mean", "max")


@aten("embedding", ignores=("padding_idx", "scale_grad_by_freq", "sparse"))
def embedding(weight: Value, *, indices: Value) -> Value:
    """The ignored attributes concern gradients."""
    return ops.Gather(0, negative=False)(weight, indices)


@aten("index_select")
def index_select(x: Value, *, dim: int, index: Value) -> Value:
    return ops.Gather(axis_of(x, dim), negative=False)(x, index.reshape(-1)) if x.rank else x


@aten("gather", ignores=("sparse_grad",))
def gather(x: Value, *, dim: int, index: Value) -> Value:
    if not x.rank or not index.rank:
        return build.take(x.reshape(-1), index)
    return ops.GatherElements(axis_of(x, dim))(x, index)


def _positions(indices: Indices) -> dict[int, Value]:
    """The integer indices by axis. A mask stands for the positions of its true elements, on each of its axes."""
    listed: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype not in (BOOL, U8):
            listed.append(index)
        elif not index.rank:
            raise UnsupportedError("a mask without axes is not supported")
        else:
            found = ops.NonZero()(index)
            listed += [build.take(found, axis, 1) for axis in range(index.rank)]
    return {axis: index for axis, index in enumerate(listed) if index is not None}


def _arrangement(x: Value, positions: dict[int, Value]) -> tuple[list[int], Value, list[int]]:
    """The transpose that puts the indexed axes first, the rows for `GatherND`, and the transpose of its result.

    As in NumPy, the axes of the indices take the place of indexed axes that are neighbours, and else come first.
    """
    axes, indices = list(positions), [index.astype(I32) for index in positions.values()]
    common = functools.reduce(Binary("add"), indices)
    rows = build.stack([index if len(axes) == 1 else broadcast_like(index, common) for index in indices], -1)
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rest = range(common.rank, common.rank + x.rank - len(axes))
    placed = [*rest[:first], *range(common.rank), *rest[first:]]
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)], rows, placed


@aten("index _unsafe_index")
def index_(x: Value, *, indices: Indices) -> Value:
    positions = _positions(indices)
    if len(positions) == 1:
        ((axis, index),) = positions.items()
        return build.take(x, index, axis)
    moved, rows, placed = _arrangement(x, positions)
    return ops.GatherND()(x.transpose(moved), rows).transpose(placed)


@aten("index_put _unsafe_index_put _index_put_impl", ignores=("unsafe",))
def index_put(x: Value, *, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    values = cast(values, x.dtype)
    *skipped, mask = indices
    if mask and mask.dtype == BOOL and not any(skipped) and values.type.size == 1:
        mask = mask.unsqueeze(*range(mask.rank, x.rank - len(skipped)))
        return Select()(mask, x + values.reshape() if accumulate else values.reshape(), x)
    moved, rows, placed = _arrangement(x, _positions(indices))
    y = x.transpose(moved)
    values = values.squeeze(*range(values.rank - len(placed))).unsqueeze(*range(len(placed) - values.rank))
    updates = broadcast_like(values.transpose(inverse(placed)), ops.GatherND()(y, rows))
    return ops.ScatterND("add" if accumulate else "replace")(y, rows, updates).transpose(inverse(moved))


@aten("scatter scatter_reduce")
def scatter(
    x: Value,
    *,
    dim: int,
    index: Value,
    src: Value | None = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    """`src` may be larger than `index`. Without `include_self`, an element that is written to starts as neutral."""
    if reduce not in _COMBINE:
        raise UnsupportedError(f"the reduction {reduce!r} is not supported")
    if not x.rank:
        flat = {"index": index.reshape(-1), "src": src and src.reshape(-1), "value": value, "reduce": reduce}
        return scatter(x.reshape(1), dim=0, include_self=include_self, **flat).reshape()
    axis, combine = axis_of(x, dim), _COMBINE[reduce]

    def put(target: Value, number: Any, how: ops.Combine = "replace") -> Value:
        return ops.ScatterElements(axis, how)(target, index, broadcast_like(cast(number, x.dtype), index))

    for other in range(x.rank):
        src = src and src.slice(other, 0, index.dim(other))
    lowest, highest = extremes(x.dtype)
    start = x if include_self else put(x, {"mul": 1, "max": lowest, "min": highest}.get(combine, 0))
    y = ops.ScatterElements(axis, combine)(start, index, src) if src else put(start, value, combine)
    if reduce != "mean":
        return y
    ones = build.full(x.dims(), 1, x.dtype)
    counts = put(ones if include_self else put(ones, 0), 1, "add")
    return y / counts if x.dtype == F32 else y // counts


@aten("scatter_add")
def scatter_add(x: Value, *, dim: int, index: Value, src: Value) -> Value:
    return scatter(x, dim=dim, index=index, src=src, reduce="add")


@aten("index_reduce")
def index_reduce(x: Value, *, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True) -> Value:
    cells = broadcast_like(along(index.reshape(-1), axis_of(x, dim), x.rank), source)
    return scatter(x, dim=dim, index=cells, src=source, reduce=reduce, include_self=include_self)


@aten("take")
def take(x: Value, *, index: Value) -> Value:
    return build.take(x.reshape(-1), index)


@aten("put")
def put_(x: Value, *, index: Value, source: Value, accumulate: bool = False) -> Value:
    flat = index_put(x.reshape(-1), indices=[index.reshape(-1)], values=source.reshape(-1), accumulate=accumulate)
    return shaped(flat, x.dims())


@aten("masked_scatter")
def masked_scatter(x: Value, *, mask: Value, source: Value) -> Value:
    """An element is the source's whose position is the count of true elements before it."""
    mask = broadcast_like(mask, Select()(mask, x, x))
    taken = ops.CumSum(0, exclusive=True)(mask.reshape(-1).astype(I32))
    entries = build.pad(source.reshape(-1), [(0, 1)])
    return Select()(mask, shaped(ops.Gather(0, negative=False)(entries, taken), mask.dims()), x)


@aten("nonzero")
def nonzero(x: Value) -> Value:
    return ops.NonZero()(x)


@aten("nonzero_static")
def nonzero_static(x: Value, *, size: Any, fill_value: int = -1) -> Value:
    filler = build.full([size, x.rank], fill_value, I32)
    return build.concat([ops.NonZero()(x), filler], 0).slice(0, 0, size).reshape(size, x.rank)


@aten("masked_select")
def masked_select(x: Value, *, mask: Value) -> Value:
    both = Select()(mask, x, x)
    return index_(broadcast_like(x, both).reshape(-1), indices=[broadcast_like(mask, both).reshape(-1)])


@aten("one_hot")
def one_hot(x: Value, *, num_classes: Any = -1) -> Value:
    depth = build.reduce("max", x) + 1 if num_classes == -1 else as_value(num_classes)
    return lookups.one_hot(x, depth, cast(1, I32), cast(0, I32))


@aten("searchsorted", ignores=("out_int32", "sorter"))
def search_sorted(sequence: Value, *, x: Any, right: bool = False, side: str | None = None) -> Value:
    """A count of the smaller entries, for which `sorter`, their order, does not matter."""
    sequence, x = promoted(sequence, x)
    entries = sequence.unsqueeze(-2) if sequence.rank > 1 else sequence
    passed = Binary("le" if right or side == "right" else "lt")(entries, x.unsqueeze(-1))
    return build.reduce("sum", passed.astype(I32), [-1])


@aten("bucketize", ignores=("out_int32",))
def bucketize(x: Any, *, boundaries: Value, right: bool = False) -> Value:
    return search_sorted(boundaries, x=x, right=right)


@aten("repeat_interleave.Tensor")
def repeated_positions(repeats: Value, *, output_size: Any = None) -> Value:
    repeats = repeats.astype(I32)
    total = build.reduce("sum", repeats) if output_size is None else output_size
    return search_sorted(ops.CumSum(0)(repeats), x=build.arange(total), right=True)


@aten("repeat_interleave")
def repeat_interleave(x: Value, *, repeats: Any, dim: int | None = None, output_size: Any = None) -> Value:
    x, axis = (x.reshape(-1), 0) if dim is None or not x.rank else (x, axis_of(x, dim))
    if isinstance(repeats, Value) and repeats.type.size != 1:
        return ops.Gather(axis, negative=False)(x, repeated_positions(repeats, output_size=output_size))
    count, sizes = repeats.reshape().astype(I32) if isinstance(repeats, Value) else repeats, x.dims()
    copies = ops.Broadcast()(x.unsqueeze(axis + 1), build.vector(count, *[1] * (x.rank - axis - 1)))
    return shaped(copies, [*sizes[:axis], sizes[axis] * count, *sizes[axis + 1 :]])


@aten("_unique2 _unique unique_dim", ignores=("sorted", "return_inverse", "return_counts"))
def unique(x: Value, *, dim: int | None = None) -> tuple[Value, ...]:
    """PyTorch always sorts. The results that were not asked for are not used."""
    entries, _, places, counts = unique_entries(x, dim, ascending=True)
    return entries, shaped(places, x.dims()) if dim is None else places, counts


@aten("embedding_bag _embedding_bag _embedding_bag_forward_only", ignores=("scale_grad_by_freq", "sparse"))
def embedding_bag(
    weight: Value,
    *,
    indices: Value,
    offsets: Value,
    mode: int = 0,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = -1,
) -> tuple[Value]:
    """An empty bag gives zeros."""
    indices, count = indices.reshape(-1), offsets.dim(0) - include_last_offset
    rows = embedding(weight, indices=indices)
    rows = rows * per_sample_weights.reshape(-1, 1) if per_sample_weights else rows
    bags = search_sorted(offsets, x=build.arange(indices.dim(0)), right=True) - 1
    if padding_idx is not None and padding_idx >= 0:
        bags = Select()(Binary("eq")(indices, padding_idx), -1, bags)
    kind = _BAG_MODES[mode]
    y = lookups.segment_reduce("max" if kind == "max" else "add", rows, bags, count)
    sizes = lookups.segment_reduce("add", build.full([indices.dim(0), 1], 1), bags, count)
    if kind == "max":
        return (Select()(Binary("gt")(sizes, 0), y, 0.0),)
    return (y / Binary("max")(sizes, 1) if kind == "mean" else y,)
