"""Tensor types, and the arithmetic of shapes whose sizes may be unknown. Ranks are always known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.ir.symbolic import same

Dim = int | None
Dims = tuple[Dim, ...]
Perm = tuple[int, ...]

F32, I64, I32, I8, U8, BOOL = map(np.dtype, ("float32", "int64", "int32", "int8", "uint8", "bool"))
DTYPES = (F32, I64, I32, I8, U8, BOOL)
INT_MAX = 2**31 - 1


class ShapeError(InvalidModelError):
    """The inputs of an op do not fit it, or each other."""


def require(condition: object, message: str, *details: object) -> None:
    """`details` fill the message's braces, a tuple as a shape. Formatting waits, as it costs more than most checks."""
    if not condition:
        texts = [show(detail) if isinstance(detail, tuple) else detail for detail in details]
        raise ShapeError(message.format(*texts) if details else message)


@dataclass(slots=True, unsafe_hash=True)
class Type:
    """It is never changed. Freezing it would triple the cost of making one."""

    dtype: np.dtype
    shape: Dims

    @staticmethod
    def of(array: np.ndarray) -> Type:
        return Type(array.dtype, array.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape) if None in self.shape else math.prod(self.shape)  # type: ignore[arg-type]

    @property
    def static(self) -> bool:
        return None not in self.shape

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a static type."""
        if None in self.shape:
            raise ShapeError(f"{self} has unknown sizes")
        return self.shape  # type: ignore[return-value]

    def admits(self, shape: Sequence[Dim]) -> bool:
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))

    def union(self, other: Type) -> Type:
        """The narrowest type that covers both."""
        require(self.dtype == other.dtype and len(self.shape) == len(other.shape), "{} and {} differ", self, other)
        return Type(self.dtype, tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)))

    def __str__(self) -> str:
        return f"{self.dtype}{show(self.shape)}"


def show(shape: Iterable[Dim]) -> str:
    return f"[{','.join('?' if dim is None else str(dim) for dim in shape)}]"


def product(dims: Iterable[Dim]) -> Dim:
    dims = list(dims)
    if 0 in dims:
        return 0
    return None if None in dims else math.prod(dims)  # type: ignore[arg-type]


def total(dims: Iterable[Dim]) -> Dim:
    dims = list(dims)
    return None if None in dims else sum(dim for dim in dims if dim is not None)


def agree(what: str, *dims: Dim) -> Dim:
    """The one size that `dims` must all be."""
    if len(dims) == 2 and dims[0] == dims[1]:
        return dims[0]
    sizes = _distinct(dims)
    if len(sizes) > 1:
        raise ShapeError(f"{what} differ: {' and '.join(map(str, sorted(sizes)))}")
    return sizes[0] if sizes else None


def _distinct(dims: Iterable[Dim], ignored: int | None = None) -> list[int]:
    """The known sizes, each once. A set would pin symbolic ones."""
    sizes: list[int] = []
    for n in dims:
        if n is not None and n != ignored and n not in sizes:
            sizes.append(n)
    return sizes


def broadcast(*shapes: Dims) -> Dims:
    if len(shapes) == 2 and same(*shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = _distinct(dims, ignored=1)
        if len(sizes) > 1:
            raise ShapeError(f"shapes {' and '.join(map(show, shapes))} do not broadcast")
        otherwise = None if None in dims else 1
        result.append(sizes.pop() if sizes else otherwise)
    return tuple(result)


def with_dim(shape: Dims, axis: int, *dims: Dim) -> Dims:
    """`shape` with `axis` replaced by `dims`; by none, to drop it."""
    check_axes(len(shape), axis)
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def check_axes(rank: int, *axes: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise ShapeError(f"axes {list(axes)} do not fit rank {rank}")


def normal_axis(axis: int, rank: int) -> int:
    """Ops take no negative axis; this makes one that counts from the end positive."""
    require(-rank <= axis < rank, "axis {} does not fit rank {}", axis, rank)
    return int(axis) % rank


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def channels_first(rank: int) -> Perm:
    """The transpose from N,...,C to N,C,..."""
    return (0, rank - 1, *range(1, rank - 1))


def channels_last(rank: int) -> Perm:
    """The transpose from N,C,... to N,...,C."""
    return (0, *range(2, rank), 1)
