"""Reductions, running sums and rankings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from mnnconv.frontends.onnx.ops import late_axes
from mnnconv.frontends.onnx.ops.table import known, translates
from mnnconv.frontends.recipes import scans
from mnnconv.ir import F32, I32, I64, Value, build, normal_axis, ops
from mnnconv.ir.ops import Unary

Reducer = Callable[[Value, Sequence[int], bool], Value]


def _sum(x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    return build.reduce("sum", x, axes, keepdims)


def _log_sum_exp(x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    x, limit = x.astype(F32), float(np.finfo(F32).max)
    peak = ops.Clip(-limit, limit)(build.reduce("max", x, axes, keepdims=True))
    y = Unary("log")(_sum(Unary("exp")(x - peak), axes, True)) + peak
    return y if keepdims else y.squeeze(*axes)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": _sum,
    "ReduceMean": functools.partial(build.reduce, "mean"),
    "ReduceProd": functools.partial(build.reduce, "prod"),
    "ReduceMax": functools.partial(build.reduce, "max"),
    "ReduceMin": functools.partial(build.reduce, "min"),
    "ReduceL1": lambda x, axes, keep: _sum(Unary("abs")(x), axes, keep),
    "ReduceL2": lambda x, axes, keep: Unary("sqrt")(_sum(Unary("square")(x.astype(F32)), axes, keep)),
    "ReduceSumSquare": lambda x, axes, keep: _sum(Unary("square")(x), axes, keep),
    "ReduceLogSum": lambda x, axes, keep: Unary("log")(_sum(x, axes, keep).astype(F32)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    reducer: Reducer,
    x: Value,
    chosen: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if chosen and late_axes.is_late(chosen):
        return late_axes.reduced(x, chosen, bool(keepdims), reducer).astype(x.dtype)
    axes = () if chosen and chosen.shape == (0,) else known(chosen or axes, "the axes")
    axes = sorted({normal_axis(axis, x.rank) for axis in axes}) if axes or noop_with_empty_axes else range(x.rank)
    return reducer(x, axes, bool(keepdims)).astype(x.dtype)


def _arg_reduce(
    kind: Literal["max", "min"], x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    op = ops.ArgReduce(normal_axis(axis, x.rank), kind, bool(keepdims))
    return (x.dim(axis) - 1 - op(x.slice(axis, step=-1)) if select_last_index else op(x)).astype(I64)


for _name, _reducer in _REDUCERS.items():
    translates(_name)(functools.partial(_reduce, _reducer))
translates("ArgMax")(functools.partial(_arg_reduce, "max"))
translates("ArgMin")(functools.partial(_arg_reduce, "min"))


def _along(x: Value, axis: Value, compute: Callable[[Value, int], Value]) -> Value:
    if late_axes.is_late(axis):
        return late_axes.along(x, axis, compute)
    return compute(x, normal_axis(known(axis, "the axis")[0], x.rank))


@translates("CumSum")
def cumulative_sum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _along(x, axis, lambda y, along: ops.CumSum(along, bool(exclusive), bool(reverse))(y))


@translates("CumProd")
def cumulative_product(x: Value, chosen: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _along(x, chosen, lambda y, along: scans.cumulative_product(y, along, bool(exclusive), bool(reverse)))


# Without `sorted` any order will do, so the sorted one does.
@translates("TopK", ignores=("sorted",))
def top_k(x: Value, count: Value | None = None, *, axis: int = -1, k: int = -1, largest: int = 1) -> tuple[Value, ...]:
    op = ops.TopK(normal_axis(axis, x.rank), bool(largest))
    values, positions = op.apply(x, k if count is None else count.reshape().astype(I32))
    return values, positions.astype(I64)
