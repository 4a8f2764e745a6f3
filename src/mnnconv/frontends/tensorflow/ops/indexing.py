"""Ops that read or write at positions given as data, and those that work on the diagonals of matrices."""

from __future__ import annotations

import functools

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.ops.reductions import cumprod
from mnnconv.frontends.tensorflow.table import choose, number, numbers, translates
from mnnconv.ir import I32, I64, Const, Value, build, ops

_COMBINES: dict[str, ops.Combine] = {"Update": "replace", "Add": "add", "Max": "max", "Min": "min"}


@translates("Gather", "GatherV2", "ResourceGather", ignores=["validate_indices", "dtype"])
def gather(x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0) -> Value:
    return lookups.gather(x, indices, batch_dims if axis is None else number(axis, "the axis"), batch_dims)


def _check_policy(policy: str) -> None:
    """Refuse a `bad_indices_policy` under which an index out of range is not an error."""
    choose(dict.fromkeys(("", "DEFAULT", "ERROR")), policy, "bad_indices_policy")


@translates("GatherNd", "ResourceGatherNd", ignores=["dtype"])
def gather_nd(x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    _check_policy(bad_indices_policy)
    return ops.GatherND()(x, indices)


@translates("ScatterNd")
def scatter_nd(indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = "") -> Value:
    _check_policy(bad_indices_policy)
    return lookups.scatter_nd(indices, updates, shape)


def scatter(combine: ops.Combine, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    _check_policy(bad_indices_policy)
    return ops.ScatterND(combine)(x, indices, updates)


for _name, _combine in _COMBINES.items():
    translates(f"TensorScatter{_name}")(functools.partial(scatter, _combine))


@translates("TensorScatterSub")
def scatter_sub(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    return scatter("add", x, indices, -updates, bad_indices_policy=bad_indices_policy)


translates("SparseToDense", ignores=["validate_indices"])(lookups.sparse_to_dense)


@translates("OneHot")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    return lookups.one_hot(indices, depth, on, off, axis)


@translates("Where")
def where(x: Value) -> Value:
    return ops.NonZero()(x).astype(I64)


@translates("Unique")
def unique(x: Value, *, out_idx: str = "int32") -> tuple[Value, Value]:
    values, places = lookups.unique(x)
    return values, places.astype(dtype_of(out_idx))


@translates("UniqueWithCounts")
def unique_with_counts(x: Value, *, out_idx: str = "int32") -> tuple[Value, Value, Value]:
    values, places = unique(x, out_idx=out_idx)
    return values, places, build.reduce("sum", ops.Binary("eq")(values.unsqueeze(1), x).astype(places.dtype), [1])


@translates("ListDiff")
def list_diff(x: Value, excluded: Value, *, out_idx: str = "int32") -> tuple[Value, Value]:
    kept = ops.NonZero()(build.reduce("min", ops.Binary("ne")(x.unsqueeze(1), excluded), [1])).squeeze(1)
    return lookups.gather(x, kept), kept.astype(dtype_of(out_idx))


@translates("InvertPermutation")
def invert_permutation(perm: Value) -> Value:
    return ops.ScatterND()(perm, perm.unsqueeze(1), build.arange(perm.dim(0), perm.dtype))


@translates("UnravelIndex")
def unravel_index(indices: Value, dims: Value) -> Value:
    strides = cumprod(dims, Const(0), exclusive=True, reverse=True)
    across = range(1, indices.rank + 1)
    return indices // strides.unsqueeze(*across) % dims.unsqueeze(*across)


def _as_rows(x: Value, leading: int) -> Value:
    """With its `leading` axes merged into one."""
    dims = x.dims()
    return ops.Reshape(allow_zero=True)(x, build.vector(build.volume(dims[:leading]), *dims[leading:]))


@translates("DynamicPartition")
def dynamic_partition(x: Value, partitions: Value, *, num_partitions: int) -> list[Value]:
    rows, labels = _as_rows(x, partitions.rank), partitions.reshape(-1)
    return [lookups.gather(rows, ops.NonZero()(ops.Binary("eq")(labels, i)).squeeze(1)) for i in range(num_partitions)]


@translates("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(*inputs: Value) -> Value:
    count = len(inputs) // 2
    indices = build.concat([_as_rows(x, x.rank) for x in inputs[:count]], 0)
    rows = build.concat([_as_rows(x, at.rank) for at, x in zip(inputs, inputs[count:], strict=False)], 0)
    zeros = build.full([build.reduce("max", indices) + 1, *rows.dims()[1:]], 0, rows.dtype)
    return ops.ScatterND()(zeros, indices.unsqueeze(1), rows)


@translates("MatrixBandPart", "BatchMatrixBandPart")
def band_part(x: Value, below: Value, above: Value) -> Value:
    """A negative width keeps that whole triangle."""
    offsets = build.arange(x.dim(-1)) - build.arange(x.dim(-2)).unsqueeze(1)

    def within(distances: Value, width: Value) -> Value:
        width = width.astype(I32)
        return ops.Binary("or")(ops.Binary("le")(distances, width), ops.Binary("lt")(width, 0))

    return ops.Select()(ops.Binary("and")(within(-offsets, below), within(offsets, above)), x, np.zeros((), x.dtype))


def _check_main(k: Value | None) -> None:
    if k is not None and any(numbers(k, "the diagonal")):
        raise UnsupportedError("a diagonal other than the main one")


# `align` concerns only bands of several diagonals.
@translates("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", ignores=["align"])
def set_diagonal(x: Value, diagonal: Value, k: Value | None = None) -> Value:
    _check_main(k)
    return lookups.set_diagonal(x, diagonal)


@translates("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", ignores=["align"])
def from_diagonal(diagonal: Value, k: Value | None = None, *rest: Value) -> Value:
    _check_main(k)
    rows, columns, padding = rest or (Const(-1), Const(-1), Const(np.zeros((), diagonal.dtype)))
    sizes = [ops.Binary("max")(size, diagonal.dim(-1)) for size in (rows, columns)]
    return lookups.set_diagonal(ops.Broadcast()(padding, build.vector(*diagonal.dims()[:-1], *sizes)), diagonal)


@translates("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", ignores=["align"])
def diagonal_of(x: Value, k: Value | None = None, padding: Value | None = None) -> Value:
    _check_main(k)
    *batch, rows, columns = x.dims()
    places = build.arange(ops.Binary("min")(rows, columns)) * (columns + 1)
    return lookups.gather(x.reshape(*batch, rows * columns), places, -1)
