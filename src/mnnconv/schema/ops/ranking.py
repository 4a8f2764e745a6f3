"""TopK. Stock leaves equal values in any order, so their positions are put in order by further sorts."""

from __future__ import annotations

from collections.abc import Callable

from mnnconv.ir import I32, Const, Value, as_value, build, normal_axis, ops
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import same
from mnnconv.schema.rules import Native, Rules, Site, Target, integers

rules = Rules()

# A rank and a position share one int32 key, which bounds the k for which ties are put in order.
_POSITION_BITS = 16
MAX_ORDERED = 1 << 15

Sorter = Callable[[ops.TopK, Value, Value], tuple[Value, ...]]


def _native(op: ops.TopK, x: Value, k: Value) -> tuple[Value, ...]:
    return Native("TopKV2", t.TopKV2(sorted=True, largest=op.largest), op.infer(x, k)).apply(x, k, op.axis)


def any_order(x: Value, *, largest: bool) -> Value:
    """The positions that sort a vector."""
    return _native(ops.TopK(0, largest), x, as_value(x.dim(0)))[1]


def _ordered_positions(op: ops.TopK, x: Value, k: Value, values: Value, sort: Sorter) -> Value:
    """Take the elements beyond the last value and then the first ones equal to it; sort those by (rank, position)."""
    axis, gather = op.axis, ops.GatherElements(op.axis)
    last = ops.Reduce("min" if op.largest else "max", (axis,), keepdims=True)(values)
    pair = (x, last) if op.largest else (last, x)
    grade = ops.Binary("gt")(*pair).astype(I32) + ops.Binary("ge")(*pair).astype(I32)
    own = build.arange(x.dim(axis)).unsqueeze(*range(1, x.rank - axis))
    chosen = sort(ops.TopK(axis), ops.Binary("shl")(grade, 29) - own, k)[1]
    order = sort(op, gather(x, chosen), k)[1]
    previous = build.take(values, ops.Binary("max")(build.arange(k) - 1, 0), axis)
    ranks = ops.CumSum(axis)(ops.Binary("ne")(values, previous).astype(I32))
    keys = ops.Binary("shl")(ranks, _POSITION_BITS) + order
    return gather(chosen, gather(order, sort(ops.TopK(axis, largest=False), keys, k)[1]))


@rules.lowers(ops.TopK)
def lower_top_k(op: ops.TopK, out: Target, x: Value, k: Value) -> tuple[Value, Value]:
    values, positions = _native(op, x, k)
    if k.items == (1,):
        return values, ops.ArgReduce(op.axis, "max" if op.largest else "min", keepdims=True)(x)
    if isinstance(k, Const) and k.array > MAX_ORDERED:
        return values, positions
    ordered = _ordered_positions(op, x, k, values, _native)
    if isinstance(k, Const) or (x.shape[op.axis] or MAX_ORDERED + 1) <= MAX_ORDERED:
        return values, ordered
    return values, ops.Select()(ops.Binary("le")(k, MAX_ORDERED), ordered, positions)


def as_top_k(y: Value) -> Value | None:
    """The positions of one TopK, if `y` is what `_ordered_positions` makes of it."""
    if not (isinstance(y.op, ops.GatherElements) and isinstance(y.inputs[1].op, ops.GatherElements)):
        return None
    order = y.inputs[1].inputs[0]
    if not (isinstance(op := order.op, ops.TopK) and isinstance(order.inputs[0].op, ops.GatherElements)):
        return None
    x, k = order.inputs[0].inputs[0], order.inputs[1]
    values, positions = op.apply(x, k)
    return positions if same(y, _ordered_positions(op, x, k, values, ops.TopK.apply)) else None


@rules.raises("TopKV2")
def raise_top_k(site: Site, x: Value, k: Value, axis: Value | None = None) -> tuple[Value, ...]:
    site.gives = site.tags[:2]
    along = normal_axis(integers(axis, "an axis")[0] if axis else -1, x.rank)
    return ops.TopK(along, site.table(t.TopKV2).largest).apply(x, k.reshape())
