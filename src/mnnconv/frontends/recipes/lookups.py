"""Ops that read or write by index, with TensorFlow's meaning."""

from __future__ import annotations

from typing import Literal

import numpy as np

from mnnconv.ir import F32, I32, Operand, Value, as_value, build, inverse, normal_axis, ops
from mnnconv.ir.types import require


def one_hot(indices: Value, depth: Value, on: Operand, off: Operand, axis: int = -1) -> Value:
    """An index outside [0, depth) gives a row of `off`."""
    axis = normal_axis(axis, indices.rank + 1)
    classes = build.arange(depth.reshape()).unsqueeze(*range(1, indices.rank + 1 - axis))
    return ops.Select()(ops.Binary("eq")(indices.astype(I32).unsqueeze(axis), classes), on, off)


def gather(x: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Value:
    """x [B..., A..., n, R...] and indices [B..., I...] give [B..., A..., I..., R...]. No index is negative."""
    axis = normal_axis(axis, x.rank)
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    require(0 <= batch <= min(axis, indices.rank), f"batch_dims {batch_dims} does not fit axis {axis}")
    if batch == 0:
        return ops.Gather(axis, negative=False)(x, indices)
    moved = x.transpose((*range(batch), axis, *range(batch, axis), *range(axis + 1, x.rank)))
    y = ops.GatherND(batch)(moved, indices.unsqueeze(-1))
    rest = indices.rank + axis - batch
    return y.transpose((*range(batch), *range(indices.rank, rest), *range(batch, indices.rank), *range(rest, y.rank)))


def reverse_sequence(x: Value, lengths: Value, *, seq_axis: int, batch_axis: int) -> Value:
    """Reverses the first `lengths[b]` steps of each sequence b, and leaves the others."""
    axes = normal_axis(batch_axis, x.rank), normal_axis(seq_axis, x.rank)
    perm = (*axes, *(axis for axis in range(x.rank) if axis not in axes))
    steps, lengths = build.arange(x.dim(seq_axis)), lengths.astype(I32).unsqueeze(1)
    order = ops.Select()(ops.Binary("lt")(steps, lengths), lengths - 1 - steps, steps)
    return gather(x.transpose(perm), order, 1, 1).transpose(inverse(perm))


def segment_reduce(
    combine: Literal["add", "mul", "max", "min"], x: Value, ids: Value, count: Operand | None = None
) -> Value:
    """Row s combines the entries of `x` whose id is s. `ids` covers the leading axes; a negative one is dropped.

    Without `count`, the highest id settles it. An empty segment holds 0, 1, or the lowest or highest finite number.
    """
    ids = ids.astype(I32)
    count = build.reduce("max", ids) + 1 if count is None else as_value(count).astype(I32).reshape()
    limits = np.finfo(F32) if x.dtype == F32 else np.iinfo(x.dtype)
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combine]
    rows = build.full([count + 1, *x.dims()[ids.rank :]], neutral, x.dtype)  # the last row takes what is dropped
    targets = ops.Select()(ops.Binary("lt")(ids, 0), count, ids)
    return ops.ScatterND(combine)(rows, targets.unsqueeze(-1), x).slice(0, 0, count)


def scatter_nd(indices: Value, updates: Value, shape: Value) -> Value:
    """Zeros of `shape`, plus `updates` at `indices`."""
    return ops.ScatterND("add")(ops.Broadcast()(np.zeros((), updates.dtype), shape), indices, updates)


def sparse_to_dense(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    """`indices` is a scalar, [n] or [n, rank]; `values` is a scalar or [n]."""
    rows = indices if indices.rank == 2 else indices.reshape(-1, 1)
    values = ops.Broadcast()(values, build.vector(rows.dim(0)))
    return ops.ScatterND()(ops.Broadcast()(default.reshape(), shape), rows, values)


def select_rows(condition: Value, a: Value, b: Value) -> Value:
    """TensorFlow's first `Select`, in which a vector of conditions runs along the first axis."""
    return ops.Select()(condition.unsqueeze(*range(1, a.rank)) if condition.rank == 1 else condition, a, b)


def bucketize(x: Value, boundaries: np.ndarray) -> Value:
    """How many of the ascending boundaries each element reaches."""
    reached = ops.Binary("ge")(x.astype(F32).unsqueeze(-1), boundaries.astype(F32))
    return build.reduce("sum", reached.astype(I32), [-1])


def set_diagonal(x: Value, diagonal: Value) -> Value:
    """Replaces the main diagonal of the matrices in the last two axes."""
    rows, columns = x.dim(-2), x.dim(-1)
    on_diagonal = ops.Binary("eq")(build.arange(rows).unsqueeze(1), build.arange(columns))
    widths = [*[(0, 0)] * (diagonal.rank - 1), (0, columns - diagonal.dim(-1))]
    return ops.Select()(on_diagonal, build.pad(diagonal, widths).unsqueeze(-2), x)


def unique(x: Value) -> tuple[Value, Value]:
    """The distinct elements of a vector in order of appearance, and where each element is among them."""
    require(x.rank == 1, "unique needs a vector")
    first = ops.ArgReduce(1)(ops.Binary("eq")(x.unsqueeze(1), x).astype(I32))
    is_new = ops.Binary("eq")(first, build.arange(x.dim(0)))
    places = ops.CumSum(0, exclusive=True)(is_new.astype(I32))
    return gather(x, ops.NonZero()(is_new).squeeze(1)), gather(places, first)
