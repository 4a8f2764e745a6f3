"""The best values of many long rows. Stock's OpenCL and Vulkan kernels are exact only for short rows, or a small k."""

from __future__ import annotations

from collections.abc import Callable

from mnnconv.ir import Value, build, ops
from mnnconv.schema.gpu.pieces import whole_of
from mnnconv.schema.idioms import again, same, unreshaped

# The kernels keep the best 8 values in each of 128 threads.
GPU_EXACT_K = 8
GPU_EXACT_ROW = 128 * GPU_EXACT_K

Sorter = Callable[[ops.TopK, Value, Value], tuple[Value, ...]]


def suits_heats(op: ops.TopK, x: Value, k: Value) -> bool:
    """Whether the rows of `x` are too long for a GPU, and each round of `in_heats` would halve their whole parts."""
    (count,) = k.items
    return (x.shape[op.axis] or 0) > GPU_EXACT_ROW and GPU_EXACT_K < (count or 0) <= GPU_EXACT_ROW // 2


def in_heats(op: ops.TopK, x: Value, k: Value, sort: Sorter) -> Value:
    """The values of a TopK in a matrix. Each whole part of a row sends its best on, until the rest is short enough."""
    (count,) = k.items
    while (length := x.shape[1] or 0) > GPU_EXACT_ROW:
        parts, rest = divmod(length, GPU_EXACT_ROW)
        best = sort(op, x.slice(1, 0, length - rest).reshape(-1, GPU_EXACT_ROW), k)[0].reshape(-1, parts * count)
        x = build.concat([best, x.slice(1, length - rest)], 1) if rest else best
    return sort(op, x, k)[0]


def plain_values(y: Value) -> Value | None:
    """The values of one TopK, for those of a final."""
    if not isinstance(op := y.op, ops.TopK) or y.index:
        return None
    x, k = y.inputs
    while (earlier := _before_heats(op, x, k)) is not None:
        x = earlier
    return None if x is y.inputs[0] else again(y, x, k)


def _before_heats(op: ops.TopK, x: Value, k: Value) -> Value | None:
    """The rows that one round made `x` of."""
    joined = x.op == ops.Concat(1) and len(x.inputs) == 2
    winners = x.inputs[0] if joined else x
    best = unreshaped(winners)[-1]
    if (x.rank, op.axis, best.op, best.index) != (2, 1, op, 0) or not same(best.inputs[1], k):
        return None
    parts, (count,) = best.inputs[0], k.items
    width = parts.shape[1] if parts.rank == 2 else None
    if not width or not count or not winners.shape[1] or winners.shape[1] % count:
        return None
    length = winners.shape[1] // count * width
    head = next((v for v in unreshaped(parts) if v.shape[1:] == (length,)), None)
    if joined:
        return head and whole_of([head, x.inputs[1]], 1)
    return head or unreshaped(parts)[-1].reshape(-1, length)
