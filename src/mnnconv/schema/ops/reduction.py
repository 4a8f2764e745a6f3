"""Reductions, running sums and rankings."""

from __future__ import annotations

from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, F32, I32, Value, build, normal_axis, ops
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import was_bool
from mnnconv.schema.rules import PACKED, Rules, Site, Target, choose, flipped, integers

rules = Rules()

_REDUCTIONS = {"sum": "SUM", "mean": "MEAN", "prod": "PROD", "max": "MAXIMUM", "min": "MINIMUM"}
_KINDS = flipped(_REDUCTIONS) | {"ANY": "max", "ALL": "min"}


@rules.lowers(ops.Reduce)
def lower_reduce(op: ops.Reduce, out: Target, x: Value) -> Value:
    if op.kind == "mean" and x.dtype == F32 and x.rank == 4 and op.axes == (2, 3):
        if not op.keepdims:
            return ops.Reduce("mean", op.axes, keepdims=True)(x).squeeze(2, 3)
        return out("Pooling", t.Pool(type="AVEPOOL", isGlobal=True), x, layouts=PACKED)
    if op.kind == "mean" and x.dtype != F32:  # stock would truncate after each axis
        return ops.Reduce("sum", op.axes, op.keepdims)(x) / build.volume(x.dim(axis) for axis in op.axes)
    return out("Reduction", t.ReductionParam(operation=_REDUCTIONS[op.kind], dim=op.axes, keepDims=op.keepdims), x)


@rules.raises("Reduction")
def raise_reduce(site: Site, x: Value, given: Value | None = None) -> Value:
    table = site.table(t.ReductionParam)
    axes = table.dim or (integers(given, "the axes of a reduction") if given else None)
    kind = choose(_KINDS, table.operation, "the reduction")
    if table.operation in ("ANY", "ALL"):
        x = x.astype(BOOL)
    elif kind in ("max", "min") and x.dtype == I32:
        x = was_bool(x) or x
    return build.reduce(kind, x, axes, table.keepDims)


@rules.lowers(ops.ArgReduce)
def lower_arg_reduce(op: ops.ArgReduce, out: Target, x: Value) -> Value:
    if op.keepdims:
        return ops.ArgReduce(op.axis, op.kind)(x).unsqueeze(op.axis)
    if x.dtype != F32:  # stock compares floats, which cannot tell large integers apart
        extreme = ops.Reduce(op.kind, (op.axis,), keepdims=True)(x)
        return ops.ArgReduce(op.axis)(ops.Binary("eq")(x, extreme).astype(F32))
    return out("ArgMax" if op.kind == "max" else "ArgMin", t.ArgMax(axis=op.axis, topK=1), x)


@rules.raises("ArgMax", "ArgMin")
def raise_arg_reduce(site: Site, x: Value) -> Value:
    table = site.table(t.ArgMax)
    if site.tags[0] != "NC4HW4":
        return ops.ArgReduce(normal_axis(table.axis, x.rank), "max" if site.op.type == "ArgMax" else "min")(x)
    if table.axis in (0, 10000) or table.softmaxThreshold:
        raise UnsupportedError("Caffe's ArgMax without an axis")
    values, positions = ops.TopK(normal_axis(table.axis, x.rank)).apply(x, table.topK)
    return values if table.outMaxVal else positions.astype(F32)


@rules.lowers(ops.Softmax)
def lower_softmax(op: ops.Softmax, out: Target, x: Value) -> Value:
    return out("Softmax", t.Axis(axis=op.axis), x)


@rules.raises("Softmax")
def raise_softmax(site: Site, x: Value) -> Value:
    return ops.Softmax(normal_axis(site.table(t.Axis).axis, x.rank))(x)


@rules.lowers(ops.CumSum)
def lower_cumsum(op: ops.CumSum, out: Target, x: Value) -> Value:
    return out("CumSum", t.CumSum(exclusive=op.exclusive, reverse=op.reverse), x, op.axis)


@rules.raises("CumSum")
def raise_cumsum(site: Site, x: Value, axis: Value) -> Value:
    table = site.table(t.CumSum)
    return ops.CumSum(normal_axis(integers(axis, "an axis")[0], x.rank), table.exclusive, table.reverse)(x)


@rules.lowers(ops.TopK)
def lower_top_k(op: ops.TopK, out: Target, x: Value, k: Value) -> tuple[Value, ...]:
    return out.all("TopKV2", t.TopKV2(sorted=True, largest=op.largest), x, k, op.axis)


@rules.raises("TopKV2")
def raise_top_k(site: Site, x: Value, k: Value, axis: Value | None = None) -> tuple[Value, ...]:
    site.gives = site.tags[:2]
    along = normal_axis(integers(axis, "an axis")[0] if axis else -1, x.rank)
    return ops.TopK(along, site.table(t.TopKV2).largest).apply(x, k.reshape())
