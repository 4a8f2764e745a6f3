"""Gathers and scatters. Stock does not count a negative index from the end, so the size is added to it first."""

from __future__ import annotations

from typing import Any

from mnnconv.ir import F32, I32, Const, Type, Value, build, normal_axis, ops
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import reversed_positions, same, size_of, sizes_in, was_bool, with_shape
from mnnconv.schema.ops import sorted_scatter
from mnnconv.schema.ops.ranking import as_top_k
from mnnconv.schema.rules import Native, Rules, Site, Target, choose, flipped, integers

rules = Rules()

_COMBINE = {"replace": "-1", "add": "ADD", "mul": "MUL", "max": "MAXIMUM", "min": "MINIMUM"}


def _wrapped(indices: Value, sizes: Any) -> Value:
    if isinstance(indices, Const) and indices.array.min(initial=0) >= 0:
        return indices
    source = indices.inputs[0] if isinstance(indices.op, ops.Cast) else indices
    if isinstance(source.op, ops.ArgReduce | ops.NonZero | ops.NonMaxSuppression) or (
        isinstance(source.op, ops.TopK) and source.index == 1
    ):
        return indices
    indices = indices.astype(I32)
    negative, moved = ops.Binary("lt")(indices, 0), indices + sizes
    if isinstance(moved, Const):
        return ops.Select()(negative, moved, indices)
    return Native("Select", None, (indices.type,))(negative, moved, indices)


def _unwrapped(indices: Value, x: Value, *axes: int) -> Value:
    """The indices before `_wrapped`, if they went through it."""
    if isinstance(indices.op, ops.Select):
        negative, moved, given = indices.inputs
        if moved.op == ops.Binary("add") and moved.inputs[0] is given and given.shape == indices.shape:
            sizes = [size_of(x, axis) for axis in axes]
            if same(negative, ops.Binary("lt")(given, 0)) and sizes_in(moved.inputs[1]) == sizes:
                return given
    return indices


def _axis(x: Value, axis: Value | None) -> int:
    return normal_axis(integers(axis, "an axis")[0], x.rank) if axis else 0


def _computed_axis(axis: int) -> Value:
    """Stock moves a constant to the GPU unless the op declares that it reads it on the host, and two ops forget to."""
    return Native("Identity", None, (Type(I32, ()),))(axis)


@rules.lowers(ops.Gather)
def lower_gather(op: ops.Gather, out: Target, x: Value, indices: Value) -> Value:
    return out("GatherV2", None, x, _wrapped(indices, x.dim(op.axis)) if op.negative else indices, op.axis)


@rules.raises("Gather", "GatherV2")
def raise_gather(site: Site, x: Value, indices: Value, given: Value | None = None) -> Value:
    axis = normal_axis(site.op.main.axis, x.rank) if isinstance(site.op.main, t.Axis) else _axis(x, given)
    if indices.rank == 1 and not x.type.static and same(indices, reversed_positions(x, axis)):
        return x.slice(axis, step=-1)
    return ops.Gather(axis)(x, _unwrapped(indices, x, axis))


@rules.lowers(ops.GatherElements)
def lower_gather_elements(op: ops.GatherElements, out: Target, x: Value, indices: Value) -> Value:
    return out("GatherElements", None, x, _wrapped(indices, x.dim(op.axis)), _computed_axis(op.axis))


@rules.raises("GatherElements")
def raise_gather_elements(site: Site, x: Value, indices: Value, given: Value | None = None) -> Value:
    axis = _axis(x, given)
    y = ops.GatherElements(axis)(x, _unwrapped(indices, x, axis))
    return as_top_k(y) or y


def _rows(x: Value, indices: Value, first: int = 0) -> Value:
    return _wrapped(indices, build.vector(*x.dims()[first : first + indices.dim(-1)]))


@rules.lowers(ops.GatherND)
def lower_gather_nd(op: ops.GatherND, out: Target, x: Value, indices: Value) -> Value:
    """Batch axes become leading coordinates."""
    if indices.shape[-1] == 0:
        kept = x.unsqueeze(*range(op.batch_dims, indices.rank - 1))
        return ops.Broadcast()(kept, build.vector(*indices.dims()[:-1], *x.dims()[op.batch_dims :]))
    rows = _rows(x, indices, op.batch_dims).astype(I32)
    if op.batch_dims:
        column = build.vector(*indices.dims()[:-1], 1)
        own = [
            ops.Broadcast()(build.arange(indices.dim(axis)).unsqueeze(*range(1, indices.rank - axis)), column)
            for axis in range(op.batch_dims)
        ]
        rows = build.concat([*own, rows], -1)
    if indices.type.static or (indices.rank == 2 and x.rank == rows.dim(-1) + 1):
        return out("GatherND", None, x, rows)
    # Without indices, stock's result is always a matrix.
    return with_shape(out("GatherND", None, x, rows), *indices.dims()[:-1], *x.dims()[rows.dim(-1) :])


@rules.raises("GatherND")
def raise_gather_nd(site: Site, x: Value, indices: Value) -> Value:
    batch_dims = site.table(t.Axis).axis
    if batch_dims:  # the first coordinate then counts through the batch axes as well
        x = x.reshape(-1, *x.dims()[batch_dims + 1 :])
    return ops.GatherND()(x, _unwrapped(indices, x, *range(indices.dim(-1))))


def _combines(combine: str, x: Value) -> bool:
    return combine == "replace" or (combine in ("add", "mul") and x.dtype == F32)


def _cells(x: Value) -> Value:
    return with_shape(build.arange(build.volume(x.dims())), *x.dims())


def _combining(combine: str) -> t.BinaryOp:
    return t.BinaryOp(opType=_COMBINE[combine])


def _combine(site: Site) -> Any:
    name = site.table(t.BinaryOp).opType if site.op.main else "-1"
    return choose(flipped(_COMBINE), name, "a scatter that combines by")


@rules.lowers(ops.ScatterElements)
def lower_scatter_elements(op: ops.ScatterElements, out: Target, x: Value, indices: Value, updates: Value) -> Value:
    if not _combines(op.combine, x):
        return sorted_scatter.combined(op.combine, x, ops.GatherElements(op.axis)(_cells(x), indices), updates)
    indices = _wrapped(indices, x.dim(op.axis))
    return out("ScatterElements", _combining(op.combine), x, indices, updates, _computed_axis(op.axis))


@rules.raises("ScatterElements")
def raise_scatter_elements(site: Site, x: Value, indices: Value, updates: Value, given: Value | None = None) -> Value:
    axis = _axis(x, given)
    return ops.ScatterElements(axis, _combine(site))(x, _unwrapped(indices, x, axis), updates)


@rules.lowers(ops.ScatterND)
def lower_scatter_nd(op: ops.ScatterND, out: Target, x: Value, indices: Value, updates: Value) -> Value:
    """Stock finds the size of an update rightly only if as many axes list the rows as each row has coordinates."""
    if not _combines(op.combine, x):
        return sorted_scatter.combined(op.combine, x, ops.GatherND()(_cells(x), indices), updates)
    depth, rows = indices.dim(-1), _rows(x, indices)
    if indices.rank - 1 != depth:
        leading = (*[1] * (depth - 1), -1)
        rows, updates = rows.reshape(*leading, depth), updates.reshape(*leading, *x.dims()[depth:])
    return out("ScatterNd", _combining(op.combine), rows, updates, ops.Shape()(x), x)


@rules.raises("ScatterNd")
def raise_scatter_nd(site: Site, indices: Value, updates: Value, shape: Value, x: Value | None = None) -> Value:
    site.gives = site.tags[1]
    x = x or build.full([shape], 0, updates.dtype)
    return ops.ScatterND(_combine(site))(x, _unwrapped(indices, x, *range(indices.dim(-1))), updates)


@rules.lowers(ops.NonZero)
def lower_non_zero(op: ops.NonZero, out: Target, x: Value) -> Value:
    """Stock's op finds the elements above zero, and counts them only if it has a table."""
    return out("Where", t.Extra(), x.astype(bool))


@rules.raises("Where")
def raise_where(site: Site, x: Value) -> Value:
    return ops.NonZero()(was_bool(x) or ops.Binary("gt")(x, 0))


@rules.raises("OneHot")
def raise_one_hot(site: Site, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = normal_axis(site.table(t.OneHotParam).axis, indices.rank + 1)
    classes = build.arange(depth.reshape()).unsqueeze(*range(1, indices.rank + 1 - axis))
    return ops.Select()(ops.Binary("eq")(indices.astype(I32).unsqueeze(axis), classes), on.reshape(), off.reshape())


@rules.raises("MatrixBandPart")
def raise_band_part(site: Site, x: Value, below: Value, above: Value) -> Value:
    offset = build.arange(x.dim(-1)) - build.arange(x.dim(-2)).unsqueeze(1)
    for limit, distance in ((below.reshape(), -offset), (above.reshape(), offset)):
        x = ops.Select()(ops.Binary("or")(ops.Binary("lt")(limit, 0), ops.Binary("le")(distance, limit)), x, 0)
    return x
