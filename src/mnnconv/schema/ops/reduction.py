"""Reductions, softmax and running sums."""

from __future__ import annotations

from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, F32, I32, I64, Value, build, normal_axis, ops
from mnnconv.schema import empty, releases
from mnnconv.schema import tables as t
from mnnconv.schema.float16.averages import fits_one_pool
from mnnconv.schema.idioms import same, was_bool
from mnnconv.schema.ops.integers import stacked_factors
from mnnconv.schema.rules import PACKED, Rules, Site, Target, choose, flipped, integers
from mnnconv.schema.selections import lacks_known_entry

rules = Rules()

_REDUCTIONS: dict[ops.ReduceKind, str] = {
    "sum": "SUM",
    "mean": "MEAN",
    "prod": "PROD",
    "max": "MAXIMUM",
    "min": "MINIMUM",
}
_KINDS: dict[str, ops.ReduceKind] = flipped(_REDUCTIONS) | {"ANY": "max", "ALL": "min"}
_FEWEST_LANES, _MOST_LANES = 4, 16


@rules.lowers(ops.Reduce)
def lower_reduce(op: ops.Reduce, out: Target, x: Value) -> Value:
    if op.kind == "mean" and x.dtype == F32 and x.rank == 4 and op.axes == (2, 3) and fits_one_pool(x):
        if not op.keepdims:
            return ops.Reduce("mean", op.axes, keepdims=True)(x).squeeze(2, 3)
        return out("Pooling", t.Pool(type="AVEPOOL", isGlobal=True), x, layouts=PACKED)
    if op.kind == "mean" and x.dtype != F32:  # stock would truncate after each axis
        return ops.Reduce("sum", op.axes, op.keepdims)(x) / build.volume(x.dim(axis) for axis in op.axes)
    if op.kind in ("sum", "prod") and len(op.axes) > 1 and any(x.shape[axis] is None for axis in op.axes):
        for axis in op.axes:  # over several axes at once, stock sets only the first result of an empty input
            x = ops.Reduce(op.kind, (axis,), keepdims=True)(x)
        return x if op.keepdims else x.squeeze(*op.axes)
    if op.kind in ("sum", "prod") and out.release < releases.EMPTY_REDUCTIONS and _may_reduce_nothing(op, x, out):
        x = empty.with_neutral_entry(op, x)
    table = t.ReductionParam(operation=_REDUCTIONS[op.kind], dim=op.axes, keepDims=op.keepdims)
    if out.may_overflow:
        table.dType = "DT_INT64"
    return out("Reduction", table, x)


def _may_reduce_nothing(op: ops.Reduce, x: Value, out: Target) -> bool:
    """Whether several results may each have no terms. An image is taken to have pixels."""
    axis = op.axes[0]
    return lacks_known_entry(x, axis) and out.type.size != 1 and not (x.rank >= 4 and axis >= 2)


@rules.raises("Reduction")
def raise_reduce(site: Site, x: Value, given: Value | None = None) -> Value:
    table = site.table(t.ReductionParam)
    axes = table.dim or (integers(given, "the axes of a reduction") if given else None)
    kind = choose(_KINDS, table.operation, "the reduction")
    if table.operation in ("ANY", "ALL"):
        x = x.astype(BOOL)
    elif kind in ("max", "min") and x.dtype == I32:
        x = was_bool(x) or x
    x = empty.without_neutral_entry(kind, axes or (), x)
    checked = table.dType == "DT_INT64" and x.dtype == I32 and kind in ("sum", "prod")
    multiplies_rows = kind == "prod" and x.dtype == I32 and list(axes or ()) == [0]
    if multiplies_rows and (factors := stacked_factors(x)):
        product = ops.CheckedBinary("mul")(*factors) if checked else ops.Binary("mul")(*factors)
        return product.unsqueeze(0) if table.keepDims else product
    if checked:
        along = range(x.rank) if axes is None else sorted({normal_axis(axis, x.rank) for axis in axes})
        return ops.CheckedReduce(kind, tuple(along), table.keepDims)(x)
    inner = x.op
    if axes and type(inner) is ops.Reduce and inner.kind == kind != "mean" and inner.keepdims and table.keepDims:
        x, axes = x.inputs[0], [*inner.axes, *axes]
    return build.reduce(kind, x, axes, table.keepDims)


@rules.lowers(ops.ArgReduce)
def lower_arg_reduce(op: ops.ArgReduce, out: Target, x: Value) -> Value:
    """Stock's op reads floats. Integers have taken the form of `gpu.extremes`."""
    if op.keepdims:
        return ops.ArgReduce(op.axis, op.kind)(x).unsqueeze(op.axis)
    return out("ArgMax" if op.kind == "max" else "ArgMin", t.ArgMax(axis=op.axis, topK=1), x)


@rules.raises("ArgMax", "ArgMin")
def raise_arg_reduce(site: Site, x: Value) -> Value:
    table = site.table(t.ArgMax)
    if site.tags[0] != "NC4HW4":
        return ops.ArgReduce(normal_axis(table.axis, x.rank), "max" if site.op.type == "ArgMax" else "min")(x)
    # On a packed tensor it is Caffe's layer.
    if table.axis in (0, 10000) or table.softmaxThreshold or table.outMaxVal:
        raise UnsupportedError("Caffe's ArgMax without an axis, or with its values")
    return ops.TopK(normal_axis(table.axis, x.rank)).apply(x, table.topK)[1].astype(F32)


def _below_zero(x: Value, axis: int) -> Value:
    return x - ops.Reduce("max", (axis,), keepdims=True)(x)


@rules.lowers(ops.Softmax)
def lower_softmax(op: ops.Softmax, out: Target, x: Value) -> Value:
    """Over fewer classes than a vector has lanes, with more than that behind them, stock forgets the maximum."""
    behind = x.shape[op.axis + 1 :]
    if (x.shape[op.axis] or 0) < _MOST_LANES and (None in behind or build.volume(behind) > _FEWEST_LANES):
        x = _below_zero(x, op.axis)
    return out("Softmax", t.Axis(axis=op.axis), x)


@rules.raises("Softmax")
def raise_softmax(site: Site, x: Value) -> Value:
    axis = normal_axis(site.table(t.Axis).axis, x.rank)
    if x.op == ops.Binary("sub") and x.inputs[0].rank == x.rank and same(x, _below_zero(x.inputs[0], axis)):
        x = x.inputs[0]
    return ops.Softmax(axis)(x)


@rules.lowers(ops.CumSum)
def lower_cumsum(op: ops.CumSum, out: Target, x: Value) -> Value:
    if out.may_overflow:  # its table has no type field, so the last term of each sum is added or taken off by itself
        other = ops.CumSum(op.axis, not op.exclusive, op.reverse)(x.astype(I32)).astype(I64)
        return other - x if op.exclusive else other + x
    if isinstance(x.op, ops.Slice | ops.Gather | ops.Pad) and not x.type.static:
        x = x * 1.0 if x.dtype == F32 else x + 0  # after a resize, MNN 3.0 to 3.2 sum such a view wrongly
    return out("CumSum", t.CumSum(exclusive=op.exclusive, reverse=op.reverse), x, op.axis)


@rules.raises("CumSum")
def raise_cumsum(site: Site, x: Value, axis: Value) -> Value:
    table = site.table(t.CumSum)
    return ops.CumSum(normal_axis(integers(axis, "an axis")[0], x.rank), table.exclusive, table.reverse)(x)
