"""Ops that read or write at positions given as data. Negative positions count from the end, as in NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.types import I32, ShapeError, Type, check_axes, require, with_dim
from mnnconv.ir.value import Const, Value

Combine = Literal["replace", "add", "mul", "max", "min"]
_UFUNCS: dict[Combine, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@contextmanager
def _bounds_checked() -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise ShapeError(str(error)) from None


def _check_indices(indices: Value) -> None:
    require(indices.dtype.kind in "iu", "indices must be integers, not {}", indices.dtype)


def _check_updates(updates: Value, read: Type) -> None:
    """The updates may be broadcast, but must have the full rank."""
    fit = all(n is None or m in (n, 1, None) for m, n in zip(updates.shape, read.shape, strict=False))
    alike = updates.dtype == read.dtype and updates.rank == len(read.shape)
    require(fit and alike, "updates {} are not {}", updates.type, read)


def _depth(x: Value, indices: Value, batch_dims: int = 0) -> int:
    """How many axes each row of `indices` addresses."""
    _check_indices(indices)
    depth = indices.shape[-1] if indices.rank > batch_dims else None
    if depth is None or depth + batch_dims > x.rank:
        raise ShapeError(f"indices {indices.type} do not address {x.type}")
    return depth


def _along(indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    """The index that takes `indices` on `axis` and each element's own position on the others."""
    own = np.indices(indices.shape, sparse=True)
    return (*own[:axis], indices, *own[axis + 1 :])


def _scatter(x: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray, combine: Combine) -> np.ndarray:
    y = x.copy()
    with _bounds_checked():
        if combine == "replace":
            y[index] = updates
        else:
            _UFUNCS[combine].at(y, index, updates)
    return y


@dataclass(frozen=True)
class Gather(Op):
    """(x, indices): NumPy's `take`. `negative=False` promises that none is negative, which saves a file some ops."""

    axis: int
    negative: bool = True

    copies = True

    def infer(self, x: Value, indices: Value) -> Type:
        _check_indices(indices)
        shape = with_dim(x.shape, self.axis, *indices.shape)
        size = x.shape[self.axis]
        if size is not None and isinstance(indices, Const) and indices.array.size:
            low, high = indices.array.min(), indices.array.max()
            require(-size <= int(low) and int(high) < size, "indices {} to {} do not fit a size of {}", low, high, size)
        return Type(x.dtype, shape)

    def eval(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        with _bounds_checked():
            return x.take(indices, self.axis)


@dataclass(frozen=True)
class GatherElements(Op):
    """(x, indices) of one rank; the result has the shape of `indices`."""

    axis: int

    def infer(self, x: Value, indices: Value) -> Type:
        _check_indices(indices)
        check_axes(x.rank, self.axis)
        require(x.rank == indices.rank, "the data and the indices must have one rank")
        return Type(x.dtype, indices.shape)

    def eval(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        with _bounds_checked():
            return x[_along(indices, self.axis)]


@dataclass(frozen=True)
class GatherND(Op):
    """(x, indices [..., depth]). The first `batch_dims` axes of both go together."""

    batch_dims: int = 0

    def infer(self, x: Value, indices: Value) -> Type:
        depth = _depth(x, indices, self.batch_dims)
        require(self.batch_dims >= 0, "the count of batch axes must not be negative")
        return Type(x.dtype, (*indices.shape[:-1], *x.shape[self.batch_dims + depth :]))

    def eval(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims]
        with _bounds_checked():
            return x[(*batch, *np.moveaxis(indices, -1, 0))]


@dataclass(frozen=True)
class ScatterElements(Op):
    """(x, indices, updates): a copy of `x` with `updates` where `GatherElements` would read."""

    axis: int
    combine: Combine = "replace"

    def infer(self, x: Value, indices: Value, updates: Value) -> Type:
        _check_updates(updates, GatherElements(self.axis).infer(x, indices))
        return x.type

    def eval(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        return _scatter(x, _along(indices, self.axis), updates, self.combine)


@dataclass(frozen=True)
class ScatterND(Op):
    """(x, indices, updates): a copy of `x` with `updates` where `GatherND` would read."""

    combine: Combine = "replace"

    def infer(self, x: Value, indices: Value, updates: Value) -> Type:
        _check_updates(updates, GatherND().infer(x, indices))
        return x.type

    def eval(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        return _scatter(x, tuple(np.moveaxis(indices, -1, 0)), updates, self.combine)


@dataclass(frozen=True)
class NonZero(Op):
    """The int32 positions [count, rank] of the non-zero elements, in row-major order."""

    def infer(self, x: Value) -> Type:
        return Type(I32, (None, x.rank))

    def eval(self, x: np.ndarray) -> np.ndarray:
        return np.argwhere(x).astype(I32)
