"""Ops that order elements, or count them."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from mnnconv.frontends.pytorch.ops.table import aten, axis_of, cast, extremes, shaped
from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.recipes.axes import along
from mnnconv.ir import BOOL, F32, I32, Value, build, ops
from mnnconv.ir.ops import Binary, Select


# Without `sorted` any order will do, and without `stable` any order of equal elements.
@aten("topk", ignores=("sorted",))
def top_k(x: Value, *, k: Any, dim: int = -1, largest: bool = True) -> tuple[Value, ...]:
    if not x.rank:
        return x, cast(0, I32)
    return ops.TopK(axis_of(x, dim), largest).apply(x.astype(I32) if x.dtype == BOOL else x, k)


@aten("sort", ignores=("stable",))
def sort(x: Value, *, dim: int = -1, descending: bool = False) -> tuple[Value, ...]:
    return top_k(x, k=x.dim(dim) if x.rank else 1, dim=dim, largest=descending)


@aten("argsort", ignores=("stable",))
def argsort(x: Value, *, dim: int = -1, descending: bool = False) -> Value:
    return sort(x, dim=dim, descending=descending)[1]


@aten("kthvalue")
def kth_smallest(x: Value, *, k: Any, dim: int = -1, keepdim: bool = False) -> tuple[Value, ...]:
    smallest = top_k(x, k=k, dim=dim, largest=False)
    if not x.rank:
        return smallest
    return tuple(y.slice(dim, -1) if keepdim else build.take(y, -1, dim) for y in smallest)


@aten("median")
def median(x: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, ...]:
    """The lower of two middle elements. It is NaN if any element is."""
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim)
    middle, position = kth_smallest(x, k=(x.dim(dim) + 1) // 2 if x.rank else 1, dim=dim, keepdim=keepdim)
    if x.dtype != F32 or not x.rank:
        return middle, position
    nans = Binary("ne")(x, x)
    any_nan, first = build.reduce("max", nans, [dim], keepdim), ops.ArgReduce(axis_of(x, dim), keepdims=keepdim)
    return Select()(any_nan, float("nan"), middle), Select()(any_nan, first(nans.astype(I32)), position)


def _running_extreme(kind: Literal["max", "min"], x: Value, /, *, dim: int) -> tuple[Value, Value]:
    """Each element is compared with all before it. Of equal extremes the last counts."""
    if not x.rank:
        return x, cast(0, I32)
    axis = axis_of(x, dim)
    steps = build.arange(x.dim(axis))
    earlier = Binary("le")(steps, steps.unsqueeze(1)).unsqueeze(*range(2, x.rank - axis + 1))
    neutral = extremes(x.dtype)[kind == "min"]
    y = build.reduce(kind, Select()(earlier, x.unsqueeze(axis), neutral), [axis + 1])
    records = Select()(Binary("eq")(x, y), along(steps, axis, x.rank), 0)
    return y, build.reduce("max", Select()(earlier, records.unsqueeze(axis), 0), [axis + 1])


aten("cummax")(partial(_running_extreme, "max"))
aten("cummin")(partial(_running_extreme, "min"))


@aten("bincount")
def bincount(x: Value, *, weights: Value | None = None, minlength: Any = 0) -> Value:
    count = Binary("max")(build.reduce("max", build.pad(x.astype(I32), [(0, 1)], fill=-1)) + 1, minlength)
    return lookups.segment_reduce("add", weights or build.full(x.dims(), 1, I32), x, count)


@aten("unique_consecutive", ignores=("return_inverse", "return_counts"))
def unique_consecutive(x: Value, *, dim: int | None = None) -> tuple[Value, ...]:
    """The results that were not asked for are not used."""
    y, axis = (x.reshape(-1), 0) if dim is None else (x, axis_of(x, dim))
    changes = Binary("ne")(y.slice(axis, 1), y.slice(axis, 0, -1))
    changes = build.reduce("max", changes, (other for other in range(y.rank) if other != axis)).astype(I32)
    opens = build.pad(changes, [(1, 0)], fill=1).slice(0, 0, y.dim(axis))
    starts, places = ops.NonZero()(opens).squeeze(1), ops.CumSum(0)(opens) - 1
    counts = build.concat([starts, build.vector(y.dim(axis))], 0).slice(0, 1) - starts
    return ops.Gather(axis, negative=False)(y, starts), shaped(places, x.dims()) if dim is None else places, counts
