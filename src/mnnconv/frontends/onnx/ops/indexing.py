"""Ops that read or write at positions given as data."""

from __future__ import annotations

from mnnconv.frontends.onnx.ops.elementwise import saturated
from mnnconv.frontends.onnx.ops.table import along, option, translates
from mnnconv.ir import I32, I64, INT_MAX, Value, build, normal_axis, ops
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


@translates("ScatterElements", "Scatter")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return ops.ScatterElements(normal_axis(axis, x.rank), option("reduction", reduction, _COMBINE))(x, indices, updates)


@translates("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return ops.ScatterND(option("reduction", reduction, _COMBINE))(x, indices, updates)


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
    axis, depth = normal_axis(axis, indices.rank + 1), depth.reshape().astype(I32)
    indices = indices.astype(I32).unsqueeze(axis)
    indices = Select()(Binary("lt")(indices, 0), indices + depth, indices)
    hot = Binary("eq")(indices, along(build.arange(depth), axis, indices.rank))
    return Select()(hot, build.take(values, 1), build.take(values, 0))


def reverse_prefixes(x: Value, lengths: Value, time_axis: int = 0, batch_axis: int = 1) -> Value:
    time, ends = (
        along(build.arange(x.dim(time_axis)), time_axis, x.rank),
        along(lengths.astype(I32), batch_axis, x.rank),
    )
    source = Select()(Binary("lt")(time, ends), ends - 1 - time, time)
    return ops.GatherElements(time_axis)(x, ops.Broadcast()(source, ops.Shape()(x)))


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return reverse_prefixes(x, lengths, time_axis, batch_axis)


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
