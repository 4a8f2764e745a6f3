"""Tensors as a plan sees them: strided views of buffers that have no address yet.

Because any strides are allowed, a transpose, a slice, a broadcast and most reshapes cost nothing. A kernel that needs
a certain layout gets a copy only if the view does not already have it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from mnnconv.ir import BOOL, F32, I32, Const, Perm
from mnnconv.ir.symbolic import same, slice_range
from mnnconv.ir.tape import Deferred, tape_of

Sizes = tuple[int, ...]


class Origin(NamedTuple):
    """The constant that a buffer is made from, and a key for how it is made."""

    constant: Const
    form: Hashable


@dataclass(eq=False, slots=True)
class Buffer:
    """`size` bytes. They are in the arena unless one of `array` and `slot` says otherwise."""

    size: int
    array: np.ndarray | None = None  # the contents, if they are the same in every run
    slot: int = 0  # which of a run's buffers holds it: 0 is the arena, then come the inputs and the outputs
    origin: Origin | None = None
    table: Deferred | None = None  # the contents, if they depend on symbolic sizes alone
    overwrites: Buffer | None = None  # a buffer whose place it may take, if its first command is the last to use that

    @property
    def temporary(self) -> bool:
        return self.array is None and self.table is None and not self.slot


@dataclass(slots=True)
class View:
    """Strides and the offset count elements. `dtype` is that of the memory: a bool is stored as int32."""

    buffer: Buffer
    shape: Sizes
    strides: Sizes
    offset: int = 0
    dtype: np.dtype = F32

    @staticmethod
    def empty(shape: Sequence[int], order: Sequence[int] | None = None, dtype: np.dtype = F32) -> View:
        """A dense tensor in a new buffer. `order` lists the axes from the outermost in memory; row-major by default."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = size
            size *= shape[axis]
        return View(Buffer(size * dtype.itemsize), tuple(shape), tuple(strides), 0, dtype)

    @staticmethod
    def of(array: np.ndarray, source: Const | None = None) -> View:
        if array.dtype == BOOL:
            array = array.astype(I32)
        elif not array.flags.aligned:
            array = array.copy()
        buffer = Buffer(array.nbytes, array, 0, Origin(source, source.serial) if source else None)
        return View(buffer, array.shape, tuple([stride // array.itemsize for stride in array.strides]), 0, array.dtype)

    @staticmethod
    def deferred(contents: Deferred, shape: Sequence[int], dtype: np.dtype) -> View:
        """A view of a dense array that is computed whenever sizes are bound."""
        view = View.empty(shape, None, dtype)
        view.buffer.table = contents
        return view

    @staticmethod
    def table(shape: Sequence[int], dtype: np.dtype, function: Callable[..., np.ndarray], *arguments: Any) -> View:
        """A view of the dense array `function(*arguments)`. The arguments may hold symbolic sizes."""
        if tape := tape_of(arguments):
            return View.deferred(tape.defer(function, *arguments), shape, dtype)
        return View.of(function(*arguments))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Perm:
        """The axes from the outermost in memory to the innermost. Broadcast ones count as outermost."""
        return tuple(sorted(range(self.rank), key=lambda i: (-(abs(self.strides[i]) or math.inf), self.shape[i] == 1)))

    @property
    def contiguous(self) -> bool:
        """Dense and row-major."""
        return merge_axes(self.shape, self.strides) in ([], [[self.size, 1]])

    @property
    def adjacent(self) -> bool:
        """Whether the elements along the last axis are neighbours in memory."""
        return self.strides[-1] == 1 or self.shape[-1] == 1

    @property
    def pitch(self) -> int | None:
        """The distance between rows, if this is a matrix of adjacent elements once all axes but the last are merged."""
        rows = merge_axes(self.shape[:-1], self.strides[:-1])
        if len(rows) > 1 or not self.adjacent:
            return None
        return rows[0][1] if rows else self.shape[-1]

    def view(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> View:
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + shift, self.dtype)

    def reinterpret(self, dtype: np.dtype) -> View:
        """The same memory as another dtype of the same size."""
        return View(self.buffer, self.shape, self.strides, self.offset, dtype)

    def transpose(self, perm: Sequence[int]) -> View:
        """An axis that `perm` leaves out is dropped: only its first element remains."""
        pick = _picker(tuple(perm))
        return View(self.buffer, pick(self.shape), pick(self.strides), self.offset, self.dtype)

    def move(self, axis: int, to: int) -> View:
        """Move one axis to another position; -1 is the last."""
        pick = _mover(len(self.shape), axis, to)
        return View(self.buffer, pick(self.shape), pick(self.strides), self.offset, self.dtype)

    def slice(self, axis: int, start: int | None, end: int | None, step: int = 1) -> View:
        first, length = slice_range(self.shape[axis], start, end, step)
        return self.section(axis, first, length, step if step == 1 or length > 1 else 1)

    def section(self, axis: int, first: int, length: int, step: int = 1) -> View:
        """`length` elements along `axis`, from `first` on. They must all exist."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.view(shape, strides, first * self.strides[axis])

    def sections(self, axis: int, sizes: Iterable[int]) -> list[View]:
        """Consecutive slices along `axis` of the given sizes."""
        parts, start = [], 0
        for size in sizes:
            parts.append(self.section(axis, start, size))
            start += size
        return parts

    def split(self, axis: int, *sizes: int) -> View:
        """Split one axis into several. With no `sizes`, an axis of one element is dropped."""
        axis %= self.rank
        strides = [self.strides[axis] * math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        return self.view(
            (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
        )

    def unsqueeze(self, axis: int) -> View:
        return self.view((*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:]))

    def broadcast(self, shape: Sequence[int]) -> View:
        own = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.rank) + own)

    def unbroadcast(self) -> View:
        """Keep one element of each axis whose stride is zero."""
        shape = [size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, self.strides)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """A view in another shape, or None where that needs a copy.

        Each new axis must lie within one run of evenly spaced elements.
        """
        runs = iter(merge_axes(self.shape, self.strides))
        left, stride, strides = 1, 1, []
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = next(runs)
            if not same(left % size, 0):
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(shape, strides[::-1])


@lru_cache(1024)
def _picker(axes: Perm) -> Callable[[Sizes], Sizes]:
    """A function that takes these entries from a shape or its strides."""
    return itemgetter(*axes) if len(axes) > 1 else lambda sizes: tuple(sizes[axis] for axis in axes)


@cache
def _mover(rank: int, axis: int, to: int) -> Callable[[Sizes], Sizes]:
    axes = list(range(rank))
    axes.insert(to % rank, axes.pop(axis))
    return _picker(tuple(axes))


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[list[int]]:
    """The fewest loops that visit several views of one shape in row-major order.

    Each loop is its extent followed by its stride in each view. The innermost comes first. A view may have more axes.
    """
    loops: list[list[int]] = []
    inner = 0  # the axis of the previous loop; unused while there is none
    for axis in reversed(range(len(shape))):
        if (extent := shape[axis]) == 1:
            continue
        loop, continues = [extent], bool(loops)
        for view in strides:
            loop.append(step := view[axis])
            if continues and step is not (continued := view[inner] * shape[inner]):
                continues = same(step, continued)
        if continues:
            loops[-1][0] *= extent
        else:
            loops.append(loop)
        inner = axis
    return loops
