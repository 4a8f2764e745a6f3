"""TopK. Stock leaves equal values in any order, so their positions are put in order by further sorts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from mnnconv.ir import F32, I32, Const, Value, as_value, build, normal_axis, ops
from mnnconv.ir.types import product
from mnnconv.schema import tables as t
from mnnconv.schema.gpu.long_rows import GPU_EXACT_K, GPU_EXACT_ROW, Sorter, in_heats, suits_heats
from mnnconv.schema.gpu.pieces import MAX_APART
from mnnconv.schema.idioms import same, with_shape
from mnnconv.schema.reshapes import as_rows
from mnnconv.schema.rules import PACKED, Native, Rules, Site, Target, integers

rules = Rules()

# A rank and a position share one int32 key, which bounds the k for which ties are put in order.
_POSITION_BITS = 15
MAX_ORDERED = 1 << _POSITION_BITS
_GRADE_SHIFT = 28
_LAST_POSITION = (1 << _GRADE_SHIFT) - 1

# Stock's Vulkan kernels sort the bits of integers as floats. That order is right from here up to 0x7F800000.
_LEAST_KEY = 1 << 23

_JOIN = ops.Binary("or")

#: It gives the values of a TopK alone.
Finder = Callable[[ops.TopK, Value, Value], Value]


def _needs_cpu(op: ops.TopK, x: Value, k: Value) -> bool:
    """Whether `x` is a few rows that a GPU could get wrong: long ones, or integers that are not sort keys."""
    length, (count,) = x.shape[op.axis], k.items
    rows = product([size for axis, size in enumerate(x.shape) if axis != op.axis])
    if not rows or rows > MAX_APART:
        return False
    if count is None and length is None:  # MNN 3.0 to 3.2 fail on a packed row if both depend on values
        return False
    if x.dtype != F32 and x.op != _JOIN:
        return True
    return (count is None or count > GPU_EXACT_K) and (length is None or length > GPU_EXACT_ROW)


def _native(op: ops.TopK, x: Value, k: Value, *, on_cpu: bool = False) -> tuple[Value, ...]:
    """GPU backends leave a packed input to the CPU, where a packed [1, n] row has the same memory as a plain one."""
    on_cpu = on_cpu or (op.axis == 1 and x.rank == 2 and _needs_cpu(op, x, k))
    if on_cpu and x.shape[0] != 1:
        rows = [_native(op, x.slice(0, i, i + 1), k, on_cpu=True) for i in range(x.dim(0))]
        return tuple(_unpacked_and_joined(parts) for parts in zip(*rows, strict=True))
    table = t.TopKV2(sorted=True, largest=op.largest)
    return Native("TopKV2", table, op.infer(x, k), PACKED if on_cpu else ()).apply(x, k, op.axis)


def _unpacked_and_joined(rows: Sequence[Value]) -> Value:
    return Native("Concat", t.Axis(axis=0), (ops.Concat(0).infer(*rows),))(*rows)


def any_order(x: Value, *, largest: bool) -> Value:
    """The positions that sort a vector."""
    return _native(ops.TopK(1, largest), x.unsqueeze(0), as_value(x.dim(0)), on_cpu=True)[1].squeeze(0)


def _as_key(positions: Value) -> Value:
    """Integers from 0 to 2 ** 29 in the same order, and in the range that every backend sorts rightly."""
    return _JOIN(positions, 1 << 30)


def _ordered_positions(op: ops.TopK, x: Value, k: Value, values: Value, sort: Sorter, best: Finder | None) -> Value:
    """Take the elements beyond the last value and then the first ones equal to it; sort those by (rank, position).

    The keys are put together with bit operations, because OpenCL adds integers in float32. With `best`, which
    then finds the keys, the positions are read from their bits.
    """
    axis, gather = op.axis, ops.GatherElements(op.axis)
    last = ops.Reduce("min" if op.largest else "max", (axis,), keepdims=True)(values)
    pair = (x, last) if op.largest else (last, x)
    grade = ops.Binary("gt")(*pair).astype(I32) + ops.Binary("ge")(*pair).astype(I32)
    own = build.arange(x.dim(axis)).unsqueeze(*range(1, x.rank - axis))
    graded = _JOIN(ops.Binary("shl")(grade, _GRADE_SHIFT), _as_key(_LAST_POSITION - own))
    if best:
        chosen = ops.Binary("xor")(ops.Binary("and")(best(ops.TopK(axis), graded, k), _LAST_POSITION), _LAST_POSITION)
    else:
        chosen = sort(ops.TopK(axis), graded, k)[1]
    order = sort(op, gather(x, chosen), k)[1]
    previous = build.take(values, ops.Binary("max")(build.arange(k) - 1, 0), axis)
    ranks = ops.CumSum(axis)(ops.Binary("ne")(values, previous).astype(I32)) + (_LEAST_KEY >> _POSITION_BITS)
    keys = _JOIN(ops.Binary("shl")(ranks, _POSITION_BITS), order)
    return gather(chosen, gather(order, sort(ops.TopK(axis, largest=False), keys, k)[1]))


def _as_matrix(op: ops.TopK, x: Value, k: Value) -> tuple[Value, ...]:
    """Vulkan's image kernel takes any tensor for a matrix. Stock itself makes one only for an inner axis."""
    before, length, after = x.dims()[: op.axis], x.dim(op.axis), x.dims()[op.axis + 1 :]
    if any(size != 1 for size in x.shape[op.axis + 1 :]):
        swap = [*range(op.axis), x.rank - 1, *range(op.axis + 1, x.rank - 1), op.axis]
        return tuple(y.transpose(swap) for y in ops.TopK(x.rank - 1, op.largest).apply(x.transpose(swap), k))
    results = ops.TopK(1, op.largest).apply(as_rows(x, op.axis, length), k)
    return tuple(with_shape(y, *before, k.astype(I32), *after) for y in results)


@rules.lowers(ops.TopK)
def lower_top_k(op: ops.TopK, out: Target, x: Value, k: Value) -> tuple[Value, ...]:
    has_heats = x.dtype == F32 and suits_heats(op, x, k) and not _needs_cpu(op, x, k)
    if (op.axis, x.rank) != (1, 2) and (has_heats or _needs_cpu(op, x, k) or op.axis == x.rank - 1 > 1):
        return _as_matrix(op, x, k)
    if has_heats:
        best = partial(in_heats, sort=_native)
        values = best(op, x, k)
        return values, _ordered_positions(op, x, k, values, _native, best)
    values, positions = _native(op, x, k)
    if k.items == (1,):
        return values, ops.ArgReduce(op.axis, "max" if op.largest else "min", keepdims=True)(x)
    if isinstance(k, Const) and k.array > MAX_ORDERED:
        return values, positions
    ordered = _ordered_positions(op, x, k, values, _native, None)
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
    forms = (_ordered_positions(op, x, k, values, ops.TopK.apply, best) for best in (None, _values))
    return positions if any(same(y, form) for form in forms) else None


def _values(op: ops.TopK, x: Value, k: Value) -> Value:
    return op.apply(x, k)[0]


@rules.raises("TopKV2")
def raise_top_k(site: Site, x: Value, k: Value, axis: Value | None = None) -> tuple[Value, ...]:
    site.gives = site.tags[:2]
    along = normal_axis(integers(axis, "an axis")[0] if axis else -1, x.rank)
    return ops.TopK(along, site.table(t.TopKV2).largest).apply(x, k.reshape())
