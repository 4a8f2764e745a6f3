"""Ops whose axes arrive at run time. Their number is known, and so is every rank; the sizes follow from arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mnnconv.errors import UnsupportedError
from mnnconv.ir import I32, INT_MAX, Value, branch, build, ops
from mnnconv.ir.ops import Binary, Select

# `reduced` doubles the rank, and MNN has up to 9 axes.
_MAX_REDUCED_RANK = 4

_reshape = ops.Reshape(allow_zero=True)


def is_late(*parameters: Value | None) -> bool:
    """Whether any of them depends on the run."""
    return any(x is not None and not x.fixed and x.type.size != 0 for x in parameters)


def _matches(axes: Value, rank: int) -> Value:
    """[rank, len(axes)]: 1 where the entry of `axes` means that axis, else 0."""
    return Binary("eq")(build.arange(rank).unsqueeze(1), axes.astype(I32).reshape(-1) % rank).astype(I32)


def _chosen(axes: Value, rank: int) -> Value:
    """[rank]: 1 for each axis among `axes`, else 0."""
    return build.reduce("max", _matches(axes, rank), [1])


def spread(entries: Value, axes: Value, rank: int, default: int) -> Value:
    """`entries`, one for each of `axes`, as a vector with one for every axis."""
    given = build.reduce("sum", _matches(axes, rank) * entries.astype(I32), [1])
    return given + (1 - _chosen(axes, rank)) * default


def _others(axes: Value, rank: int) -> Value:
    """[rank, rank - len(axes)]: 1 where that axis is the column's among those that are not in `axes`."""
    kept = 1 - _chosen(axes, rank)
    places = build.arange(rank - len(axes.items))
    return Binary("eq")((ops.CumSum(0)(kept) - 1).unsqueeze(1), places).astype(I32) * kept.unsqueeze(1)


def squeezed(x: Value, axes: Value) -> Value:
    if len(axes.items) == x.rank:
        return x.reshape()
    return _reshape(x, build.reduce("sum", _others(axes, x.rank) * ops.Shape()(x).unsqueeze(1), [0]))


def unsqueezed(x: Value, axes: Value) -> Value:
    rank = x.rank + len(axes.items)
    if x.rank == 0:
        return x.unsqueeze(*range(rank))
    return _reshape(x, build.reduce("sum", _others(axes, rank) * ops.Shape()(x), [1]) + _chosen(axes, rank))


def _as_three_axes(x: Value, axis: Value) -> Value:
    """`x` as [the axes before `axis`, `axis`, those after it]."""
    side = ops.Unary("sign")(build.arange(x.rank) - axis.astype(I32).reshape() % x.rank)
    sizes = Select()(Binary("eq")(side, [[-1], [0], [1]]), ops.Shape()(x), 1)
    return _reshape(x, build.reduce("prod", sizes, [1]))


def along(x: Value, axis: Value, compute: Callable[[Value, int], Value]) -> Value:
    """`compute(x, axis)`, which keeps the shape."""
    return _reshape(compute(_as_three_axes(x, axis), 1), ops.Shape()(x))


def reduced(x: Value, axes: Value, keepdims: bool, compute: Callable[[Value, Sequence[int], bool], Value]) -> Value:
    """With several axes, each axis of `x` becomes two, [size, 1] or [1, size], and every second one is reduced."""
    if 0 in x.shape:
        raise UnsupportedError("axes of an empty tensor that are known only at run time")
    shape, chosen = ops.Shape()(x), Binary("gt")(_chosen(axes, x.rank), 0)
    kept = Select()(chosen, 1, shape)
    if len(axes.items) == 1:
        y = _reshape(compute(_as_three_axes(x, axes), [1], False), kept)
    elif x.rank <= _MAX_REDUCED_RANK:
        pairs = build.stack([kept, Select()(chosen, shape, 1)], 1).reshape(2 * x.rank)
        y = compute(_reshape(x, pairs), range(1, 2 * x.rank, 2), False)
    else:
        raise UnsupportedError(f"several axes known only at run time, in more than {_MAX_REDUCED_RANK} dimensions")
    return y if keepdims else squeezed(y, axes)


def sliced(x: Value, starts: Value, ends: Value, axes: Value, steps: Value | None) -> Value:
    """With steps, each axis is a gather of the positions that its bounds select."""
    starts, ends = spread(starts, axes, x.rank, 0), spread(ends, axes, x.rank, INT_MAX)
    if steps is None or set(steps.items) == {1}:
        return ops.Slice(tuple(range(x.rank)), (1,) * x.rank)(x, starts, ends)
    steps, shape = spread(steps, axes, x.rank, 1), ops.Shape()(x)
    backward = Binary("lt")(steps, 0).astype(I32)

    def position(bounds: Value, least: Value | int) -> Value:
        wrapped = bounds + shape * Binary("lt")(bounds, 0).astype(I32)
        return Binary("min")(Binary("max")(wrapped, least), shape - backward)

    bounds = position(starts, 0), position(ends, -backward), steps
    for axis in range(x.rank):
        x = ops.Gather(axis, negative=False)(x, ops.Range()(*(build.take(each, axis) for each in bounds)))
    return x


def by_cases(axis: Value, rank: int, cases: Sequence[int], compute: Callable[[int], Value]) -> Value:
    """`compute` of whichever of `cases` the axis is, for an op that must know the size along it."""
    first, *others = cases
    if not others:
        return compute(first)
    is_first = Binary("eq")(axis.astype(I32).reshape() % rank, first)
    return branch(is_first, lambda: [compute(first)], lambda: [by_cases(axis, rank, others, compute)])[0]
