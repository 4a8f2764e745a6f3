"""Ops that read or write at positions given as data."""

from __future__ import annotations

from collections.abc import Callable

from mnnconv.frontends.onnx.ops.elementwise import saturated
from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.recipes.axes import along
from mnnconv.frontends.recipes.unique import unique_entries
from mnnconv.ir import F32, I32, I64, INT_MAX, Op, Value, build, normal_axis, ops
from mnnconv.ir.ops import Binary, Select

_COMBINE: dict[str, ops.Combine] = {"none": "replace", "add": "add", "mul": "mul", "max": "max", "min": "min"}


@translates("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return build.take(x, indices, axis)


@translates("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.GatherElements(normal_axis(axis, x.rank))(x, indices)


@translates("GatherND", "com.microsoft.GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.GatherND(batch_dims)(x, indices)


def _scatter(make: Callable[[ops.Combine], Op], x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    if reduction != "mean":
        return make(option("reduction", reduction, _COMBINE))(x, indices, updates)
    wide = I32 if x.dtype.itemsize == 1 else x.dtype
    total = make("add")(x.astype(wide), indices, updates.astype(wide))
    count = make("add")(build.full(x.dims(), 1, wide), indices, build.full(updates.dims(), 1, wide))
    return (total / count if x.dtype == F32 else total // count).astype(x.dtype)


@translates("ScatterElements", "Scatter")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return _scatter(
        lambda combine: ops.ScatterElements(normal_axis(axis, x.rank), combine), x, indices, updates, reduction
    )


@translates("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(ops.ScatterND, x, indices, updates, reduction)


@translates("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = normal_axis(axis, cache.rank)
    positions = along(build.arange(update.dim(axis)), axis, cache.rank)
    if starts is not None:
        positions = positions + along(starts.astype(I32), 0, cache.rank)
    if option("mode", mode, {"linear": False, "circular": True}):
        positions = positions % cache.dim(axis)
    return ops.ScatterElements(axis)(cache, ops.Broadcast()(positions, ops.Shape()(update)), update)


@translates("NonZero")
def non_zero(x: Value) -> Value:
    return ops.NonZero()(x if x.rank else x.unsqueeze(0)).transpose((1, 0)).astype(I64)


@translates("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normal_axis(axis, x.rank))
    return ops.Gather(axis, negative=False)(x, ops.NonZero()(condition.slice(0, 0, x.dim(axis))).squeeze(1))


@translates("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    indices, depth = indices.astype(I32), depth.reshape().astype(I32)
    indices = Select()(Binary("lt")(indices, 0), indices + depth, indices)
    return lookups.one_hot(indices, depth, build.take(values, 1), build.take(values, 0), axis)


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return lookups.reverse_sequence(x, lengths, seq_axis=time_axis, batch_axis=batch_axis)


@translates("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    iou: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if center_point_box:
        centres, halves = boxes.slice(2, 0, 2), boxes.slice(2, 2, 4) * 0.5
        boxes = build.concat([centres - halves, centres + halves], 2)
    count = 0 if limit is None else Binary("min")(saturated(limit).reshape(), INT_MAX).astype(I32)
    thresholds = 0.0 if iou is None else iou.reshape(), -3.4028234e38 if least is None else least.reshape()
    return ops.NonMaxSuppression()(boxes, scores, count, *thresholds).astype(I64)


@translates("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    return unique_entries(x, axis, bool(sorted))
