"""Sinking transposes past one node: op(transpose(x)) == transpose(op'(x))."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mnnconv.ir import Node, Perm, Value, build, inverse, ops, sizes
from mnnconv.passes.operands import moves_data


def sink(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
    """The outputs of `node` over `inputs` with the transposes moved past it, or None if it blocks them."""
    op = node.op
    if op.elementwise and len(inputs) > 1:
        return _sink_broadcasting(node, inputs)
    data = inputs[op.data]
    perm = _leading_perm(data, data[0].rank)
    if perm is None:
        return None
    if (moved := op.permuted(perm)) is not None:
        return [y.transpose(perm) for y in moved.apply(*(_ahead(x, perm) for x in data), *inputs[len(data) :])]
    result = _sink_single(node, _ahead(data[0], perm), perm, inputs[1:])
    return None if result is None else [result]


def _leading_perm(values: Sequence[Value], rank: int) -> Perm | None:
    """The transpose to follow: the first that moves data, else the first."""
    found = [(x.inputs[0], x.op.perm) for x in values if isinstance(x.op, ops.Transpose) and x.rank == rank]
    return max(found, key=lambda each: moves_data(*each))[1] if found else None


def _transposed(x: Value, perm: Sequence[int]) -> Value:
    if isinstance(x.op, ops.Transpose):
        return x.inputs[0].transpose([x.op.perm[axis] for axis in perm])
    return x.transpose(perm)


def _ahead(x: Value, perm: Perm) -> Value:
    """The value that gives `x` when transposed by `perm`."""
    return _transposed(x, inverse(perm))


def _sink_broadcasting(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
    rank = node.output.rank
    perm = _leading_perm(inputs, rank)
    if perm is None:
        return None
    operands = (x if x.type.size == 1 else _ahead(x.unsqueeze(*range(rank - x.rank)), perm) for x in inputs)
    return [node.op(*operands).transpose(perm)]


def _sink_single(node: Node, x: Value, perm: Perm, parameters: Sequence[Value]) -> Value | None:
    """Ops that change the rank, or whose parameters go by axis. `x` is the input ahead of its transpose."""
    match node.op:
        case ops.Transpose(second):
            return x.transpose([perm[axis] for axis in second])
        case ops.Shape():
            return build.take(ops.Shape()(x), perm)
        case ops.Reduce(axes=axes) | ops.Squeeze(axes) as op:
            y = replace(op, axes=tuple(sorted(perm[axis] for axis in axes)))(x)
            return _in_order(y, [place for axis, place in enumerate(perm) if axis not in axes])
        case ops.ArgReduce(axis) as op:
            return _in_order(replace(op, axis=perm[axis])(x), [*perm[:axis], *perm[axis + 1 :]])
        case ops.Gather(axis) as op:
            y = replace(op, axis=perm[axis])(x, *parameters)
            return _in_order(y, [*perm[:axis], *[perm[axis]] * parameters[0].rank, *perm[axis + 1 :]])
        case ops.Tile() | ops.Broadcast() as op if parameters[0].shape == (x.rank,):
            return op(x, build.take(parameters[0], inverse(perm))).transpose(perm)
        case ops.Unsqueeze(axes):
            remaining = iter(perm)
            places = _placed([None if axis in axes else next(remaining) for axis in range(node.output.rank)])
            return _in_order(x.unsqueeze(*(_ranks(places)[axis] for axis in axes)), places)
        case ops.Reshape():
            return _sink_reshape(node, x, perm)
    return None


def _ranks(places: Sequence[float]) -> Perm:
    """The position that each number has in sorted order."""
    return inverse(sorted(range(len(places)), key=places.__getitem__))


def _in_order(y: Value, places: Sequence[float]) -> Value:
    """`y` transposed, given a number for each axis of the result that sorts the axes as `y` has them."""
    return y.transpose(_ranks(places))


def _placed(places: Sequence[int | None]) -> list[float]:
    """Sort keys for the axes, with each new axis of size 1 (None) placed so that N,C,H,W order can result.

    It goes just before the next axis. If that is the last one, the channels, it goes just after the previous axis.
    """
    result: list[float] = []
    for axis, place in enumerate(places):
        following = next((p for p in places[axis:-1] if p is not None), None)
        if place is not None:
            result.append(place)
        elif not result or following is None:
            result.append(result[-1] if result else -1)
        else:
            result.append(following - 0.5)
    return result


def _sink_reshape(node: Node, x: Value, perm: Perm) -> Value | None:
    """Possible when the axes that the reshape merges are neighbours in `x` too.

    If they are neighbours in another order, as in a channel shuffle, a transpose of just those axes stays.
    """
    source, wanted = sizes.dims(node.inputs[0]), sizes.dims(node.output)
    runs = sizes.runs(source, wanted)
    filled = sorted(perm[axis] for before, _ in runs for axis in before)
    order: list[float] = list(range(x.rank))
    keeps_batch_of_one = source[:1] == wanted[:1] == (1,) and perm[0] == 0
    places: list[int | None] = [0 if keeps_batch_of_one else None]
    places += [None] * (len(wanted) - 1)
    shape: list[int | Value] = [n if isinstance(n, int) else -1 for n in wanted]
    for before, after in runs:
        held = sorted(perm[axis] for axis in before)
        if not before or not after:
            return None
        span = filled.index(held[-1]) - filled.index(held[0]) + 1
        if span > len(held):  # another axis lies between them
            return None
        for axis, place in zip(before, held, strict=True):
            order[perm[axis]] = place
        for axis in after:
            places[axis] = held[0]
        if len(before) == len(after) == 1:
            shape[after[0]] = x.dim(held[0])
    if not wanted or 0 in wanted or sum(isinstance(n, int) and n == -1 for n in shape) > 1:
        return None
    ranks = _ranks(_placed(places))
    if ranks == tuple(range(len(ranks))) and order != sorted(order):
        return None
    grouped = x.transpose(inverse(_ranks(order)))
    return grouped.reshape(*(shape[axis] for axis in inverse(ranks))).transpose(ranks)
