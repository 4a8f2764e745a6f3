"""Writes to a part of a tensor, as a new tensor."""

from __future__ import annotations

from collections.abc import Callable

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Const, Graph, Value, build, inline, inverse, ops


def write_through(x: Value, view: Callable[[Value], Value], new: Value) -> Value:
    """`x` with `new` in the place of `view(x)`. The view's ops are undone one by one, from the last."""
    stand_in = Value(x.type)
    steps = [view(stand_in)]
    if steps[0].type.size == 0:
        return x
    while steps[-1] is not stand_in:
        steps.append(steps[-1].inputs[0])
    for step in steps[:-1]:
        assert step.op
        whole, *parameters = inline(Graph.positional([stand_in], step.inputs), [x])
        new = _undone(step.op, whole, parameters, new)
    return new


def _undone(op: object, whole: Value, parameters: list[Value], new: Value) -> Value:
    match op:
        case ops.Transpose(perm):
            return new.transpose(inverse(perm))
        case ops.Squeeze(axes):
            return new.unsqueeze(*axes)
        case ops.Unsqueeze(axes):
            return new.squeeze(*axes)
        case ops.Reshape():
            return ops.Reshape(allow_zero=True)(new, ops.Shape()(whole))
        case ops.Slice([axis], [1]):
            before = whole.slice(axis, 0, parameters[0])
            return build.concat([before, new, whole.slice(axis, before.dim(axis) + new.dim(axis))], axis)
        case ops.Gather(axis) if isinstance(index := parameters[0], Const) and not index.rank:
            return _undone(ops.Slice((axis,), (1,)), whole, [index], new.unsqueeze(axis))
        case ops.Slice([axis]) | ops.Gather(axis):
            along_first = ops.Gather(0) if isinstance(op, ops.Gather) else ops.Slice((0,), op.steps)
            cells = along_first(build.arange(whole.dim(axis)), *parameters)
            return _scattered(whole, axis, cells, new)
    raise UnsupportedError("writing to a tensor that repeats its elements, as after expand(), is not supported")


def _scattered(whole: Value, axis: int, cells: Value, new: Value) -> Value:
    """A gather from the old entries and the new ones. If the cells are constant, so are its indices."""
    size, count = whole.dim(axis), build.volume(cells.dims())
    sources = ops.ScatterElements(0)(build.arange(size), cells.reshape(-1), build.arange(count) + size)
    entries = new.reshape(*whole.dims()[:axis], count, *whole.dims()[axis + 1 :])
    return ops.Gather(axis, negative=False)(build.concat([whole, entries], axis), sources)
