"""The distinct entries of a tensor."""

from __future__ import annotations

from mnnconv.ir import I32, I64, Value, build, normal_axis, ops
from mnnconv.ir.ops import Binary


def unique_entries(x: Value, axis: int | None, ascending: bool) -> tuple[Value, ...]:
    """The distinct entries along `axis`, where each first is, which of them each entry is, and their counts.

    It compares every entry with every other, so its memory grows as the square of their number.
    """
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normal_axis(axis, x.rank))
    rows = x.transpose([axis, *(other for other in range(x.rank) if other != axis)]).reshape(0, -1)
    differs = Binary("ne")(rows.unsqueeze(1), rows).astype(I32)
    same = 1 - build.reduce("max", differs, [2])
    first = ops.ArgReduce(1)(same)
    is_first = Binary("eq")(first, build.arange(rows.dim(0))).astype(I32)
    if ascending:
        less = Binary("lt")(rows, rows.unsqueeze(1)).astype(I32)
        before = ops.GatherElements(2)(less, ops.ArgReduce(2, keepdims=True)(differs)).squeeze(2)
    else:
        before = Binary("lt")(first, first.unsqueeze(1)).astype(I32)
    places = build.reduce("sum", before * is_first, [1])
    members = Binary("eq")(build.arange(build.reduce("sum", is_first)).unsqueeze(1), places).astype(I32)
    chosen, counts = ops.ArgReduce(1)(members), build.reduce("sum", members, [1])
    return ops.Gather(axis, negative=False)(x, chosen), *(y.astype(I64) for y in (chosen, places, counts))
