"""Ops that combine or rank the elements along axes."""

from __future__ import annotations

import functools
from typing import Literal

from mnnconv.frontends.recipes import logits, lookups
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.table import number, numbers, translates
from mnnconv.ir import F32, I32, Const, Value, build, normal_axis, ops

_REDUCTIONS: dict[str, ops.ReduceKind] = {
    "Sum": "sum", "Mean": "mean", "Prod": "prod", "Max": "max", "Min": "min", "Any": "max", "All": "min",
}  # fmt: skip
_Combine = Literal["add", "mul", "max", "min"]
_SEGMENTS: dict[str, _Combine] = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def reduce(kind: ops.ReduceKind, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return build.reduce(kind, x, numbers(axes, "the axes"), keep_dims)


def arg_reduce(kind: Literal["max", "min"], x: Value, axis: Value, *, output_type: str = "int64") -> Value:
    return ops.ArgReduce(_axis(axis, x), kind)(x).astype(dtype_of(output_type))


def sorted_segments(combine: _Combine, x: Value, ids: Value) -> Value:
    """Unlike in the unsorted form, the maximum or minimum of an empty segment is 0."""
    y = lookups.segment_reduce(combine, x, ids)
    return y if combine in ("add", "mul") else ops.Select()(ops.Binary("gt")(_sizes(x, ids), 0), y, 0)


def _sizes(x: Value, ids: Value) -> Value:
    """How many entries each segment has, shaped to broadcast over its row."""
    return lookups.segment_reduce("add", build.full(ids.dims(), 1, I32), ids).unsqueeze(*range(1, x.rank))


for _name, _kind in _REDUCTIONS.items():
    translates(_name)(functools.partial(reduce, _kind))
for _name, _combine in _SEGMENTS.items():
    translates(f"Segment{_name}")(functools.partial(sorted_segments, _combine))
    translates(f"UnsortedSegment{_name}")(functools.partial(lookups.segment_reduce, _combine))
translates("ArgMax")(functools.partial(arg_reduce, "max"))
translates("ArgMin")(functools.partial(arg_reduce, "min"))


def _axis(axis: Value, x: Value) -> int:
    return normal_axis(number(axis, "the axis"), x.rank)


@translates("SegmentMean")
def segment_mean(x: Value, ids: Value) -> Value:
    return lookups.segment_reduce("add", x, ids) / ops.Binary("max")(_sizes(x, ids), 1).astype(x.dtype)


@translates("SparseSegmentSum", ignores=["sparse_gradient"])
def sparse_segment_sum(x: Value, indices: Value, ids: Value) -> Value:
    return lookups.segment_reduce("add", lookups.gather(x, indices), ids)


@translates("SparseSegmentMean", ignores=["sparse_gradient"])
def sparse_segment_mean(x: Value, indices: Value, ids: Value) -> Value:
    return segment_mean(lookups.gather(x, indices), ids)


@translates("Bincount")
def bincount(x: Value, size: Value, weights: Value) -> Value:
    """Empty weights count 1 each. Numbers from `size` on are dropped."""
    x, weights = x.reshape(-1), weights.reshape(-1)
    if not weights.type.size:  # they are empty, or only a run can tell
        weights = build.concat([weights, build.full(x.dims(), 1, weights.dtype)], 0).slice(0, 0, x.dim(0))
    return lookups.segment_reduce("add", weights, ops.Select()(ops.Binary("lt")(x, size), x, -1), size)


@translates("EuclideanNorm")
def euclidean_norm(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return ops.Unary("sqrt")(reduce("sum", x * x, axes, keep_dims=keep_dims).astype(F32)).astype(x.dtype)


@translates("L2Loss")
def l2_loss(x: Value) -> Value:
    return build.reduce("sum", x * x) / 2


@translates("Softmax")
def softmax(x: Value) -> Value:
    return ops.Softmax(x.rank - 1)(x)


@translates("LogSoftmax")
def log_softmax(x: Value) -> Value:
    return logits.log_softmax(x)


@translates("Cumsum")
def cumsum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return ops.CumSum(_axis(axis, x), exclusive, reverse)(x)


@translates("Cumprod")
def cumprod(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """Each result is a product over the whole axis, with ones for the elements that do not count."""
    along = _axis(axis, x)
    steps = build.arange(x.dim(along))
    first, second = (steps.unsqueeze(1), steps) if reverse else (steps, steps.unsqueeze(1))
    counts = ops.Binary("lt" if exclusive else "le")(first, second).unsqueeze(*range(2, x.rank + 1 - along))
    return build.reduce("prod", ops.Select()(counts, x.unsqueeze(along), 1), [along + 1])


# Unsorted results may come in any order, so the sorted one will do.
@translates("TopKV2", ignores=["sorted"])
def top_k(x: Value, k: Value, *, index_type: str = "int32") -> tuple[Value, Value]:
    values, indices = ops.TopK(x.rank - 1).apply(x, k.astype(I32))
    return values, indices.astype(dtype_of(index_type))


@translates("TopK", ignores=["sorted"])
def top_k_by_attribute(x: Value, *, k: int) -> tuple[Value, Value]:
    return top_k(x, Const(k))


@translates("NthElement")
def nth_element(x: Value, n: Value, *, reverse: bool = False) -> Value:
    return ops.TopK(x.rank - 1, largest=reverse).apply(x, n + 1)[0].slice(-1, -1).squeeze(-1)


@translates("InTopKV2")
def in_top_k(scores: Value, targets: Value, k: Value) -> Value:
    """Classes that tie at the boundary are all in."""
    own = lookups.gather(scores, targets.unsqueeze(1), 1, 1)
    return ops.Binary("lt")(build.reduce("sum", ops.Binary("gt")(scores, own).astype(I32), [1]), k)


def search_sorted(before: ops.BinaryKind, rows: Value, x: Value, *, out_type: str = "int32") -> Value:
    passed = ops.Binary(before)(rows.unsqueeze(1), x.unsqueeze(2))
    return build.reduce("sum", passed.astype(dtype_of(out_type)), [2])


translates("LowerBound")(functools.partial(search_sorted, "lt"))
translates("UpperBound")(functools.partial(search_sorted, "le"))
