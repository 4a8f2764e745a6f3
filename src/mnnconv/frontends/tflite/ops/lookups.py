"""Ops that read or write at positions given as data."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.recipes.strided import entries
from mnnconv.frontends.tflite.table import translates
from mnnconv.ir import I32, Value, as_value, build, ops
from mnnconv.ir.types import require

translates("MATRIX_SET_DIAG")(lookups.set_diagonal)
translates("SCATTER_ND")(lookups.scatter_nd)
translates("SEGMENT_SUM", "UNSORTED_SEGMENT_SUM")(functools.partial(lookups.segment_reduce, "add"))
translates("UNSORTED_SEGMENT_MAX")(functools.partial(lookups.segment_reduce, "max"))
translates("UNSORTED_SEGMENT_MIN")(functools.partial(lookups.segment_reduce, "min"))
translates("UNSORTED_SEGMENT_PROD")(functools.partial(lookups.segment_reduce, "mul"))
translates("SPARSE_TO_DENSE", ignores=("validate_indices",))(lookups.sparse_to_dense)
# The output tensor's type says what `idx_out_type` does.
translates("UNIQUE", ignores=("idx_out_type",))(lookups.unique)


@translates("GATHER")
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    return lookups.gather(x, indices, axis, batch_dims)


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(ids: Value, table: Value) -> Value:
    return lookups.gather(table, ids)


@translates("GATHER_ND")
def gather_nd(x: Value, indices: Value) -> Value:
    return ops.GatherND()(x, indices)


@translates("ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0) -> Value:
    return lookups.one_hot(indices, depth, on.reshape(), off.reshape(), axis)


@translates("REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    return lookups.reverse_sequence(x, lengths, seq_axis=seq_dim, batch_axis=batch_dim)


@translates("WHERE")
def where(condition: Value) -> Value:
    return ops.NonZero()(condition)


@translates("BUCKETIZE")
def bucketize(x: Value, *, boundaries: Sequence[float]) -> Value:
    return lookups.bucketize(x, np.array(boundaries))


@translates("MATRIX_DIAG")
def matrix_diag(diagonal: Value) -> Value:
    return lookups.set_diagonal(build.full([*diagonal.dims(), diagonal.dim(-1)], 0, diagonal.dtype), diagonal)


@translates("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    """Each start is moved until the update fits. Stretching the update over `x` keeps every size known."""
    require(starts.shape == (x.rank,) and update.rank == x.rank, "the update or its position does not fit")
    covered = as_value(np.True_)
    for axis, start in enumerate(entries(starts)):
        if x.shape[axis] is not None and x.shape[axis] == update.shape[axis]:
            continue
        size, span = x.dim(axis), update.dim(axis)
        wanted = build.arange(size) - _within(as_value(start).astype(I32), size - span)
        cells = _within(wanted, span - 1)
        update = update if update.shape[axis] == 1 else lookups.gather(update, cells, axis)
        inside = ops.Binary("eq")(cells, wanted).unsqueeze(*range(1, x.rank - axis))
        covered = ops.Binary("and")(covered, inside)
    return ops.Select()(covered, update, x)


def _within(x: Value, highest: int | Value) -> Value:
    return ops.Binary("max")(ops.Binary("min")(x, highest), 0)
