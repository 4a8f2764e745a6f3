"""Ops that read a shape, or rearrange a tensor by a rule. Shapes and bounds are inputs, so that they can be dynamic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from mnnconv.ir import symbolic
from mnnconv.ir.limits import MAX_RANK
from mnnconv.ir.op import Op, partly_known
from mnnconv.ir.types import (
    F32,
    I32,
    INT_MAX,
    Dim,
    Dims,
    Perm,
    Type,
    agree,
    broadcast,
    check_axes,
    product,
    require,
    total,
    with_dim,
)
from mnnconv.ir.value import Value, from_sizes


def _integers(x: Value, what: str, count: int | None = None) -> Dims:
    require(x.dtype.kind in "iu" and x.rank == 1, "{} must be a vector of integers, not {}", what, x.type)
    require((x.shape[0] or 0) <= MAX_RANK and count in (None, x.shape[0]), "{} has the wrong length", what)
    return x.items


@dataclass(frozen=True)
class Shape(Op):
    """The sizes of the input, as int32."""

    def infer(self, x: Value) -> Type:
        return Type(I32, (x.rank,))

    def eval(self, x: np.ndarray) -> np.ndarray:
        return np.array(x.shape, I32)

    def shortcut(self, x: Value) -> Value | None:
        return from_sizes(x.type.sizes, self.infer(x)) if x.type.static and symbolic.is_symbolic(*x.shape) else None

    def known(self, inputs: Sequence[Value], result: Type) -> np.ma.MaskedArray:
        return partly_known(inputs[0].shape, result)


@dataclass(frozen=True)
class Reshape(Op):
    """(x, shape). One -1 takes what is left. A 0 keeps the input's size, unless `allow_zero` makes it mean 0."""

    allow_zero: bool = False

    copies = True

    def infer(self, x: Value, shape: Value) -> Type:
        return Type(x.dtype, self._resolve(x.shape, _integers(shape, "a shape")))

    def eval(self, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return x.reshape(Type(x.dtype, self._resolve(x.shape, tuple(shape.tolist()))).sizes)

    def shortcut(self, x: Value, shape: Value) -> Value | None:
        if shape.shape != (x.rank,) or None in shape.items or x.shape.count(None) > 1:
            return None
        return x if symbolic.same(self._resolve(x.shape, shape.items), x.shape) else None

    def _resolve(self, source: Dims, target: Dims) -> Dims:
        misfit = "cannot reshape {} to {}", source, target
        if None not in source and all(n is not None and n > 0 for n in target):  # the usual case, and the quickest
            require(product(source) == product(target), *misfit)
            return target
        kept = set() if self.allow_zero else {i for i, n in enumerate(target) if n == 0}
        require(all(i < len(source) for i in kept) and target.count(-1) <= 1, *misfit)
        require(all(n is None or n >= -1 for n in target), *misfit)
        have = product(n for i, n in enumerate(source) if i not in kept)
        want = product(n for i, n in enumerate(target) if i not in kept and n != -1)
        rest = None
        if have is not None and want is not None:
            if -1 in target:
                require(want and have % want == 0, *misfit)
                rest = have // want
            else:
                require(have == want or any(not source[i] for i in kept), *misfit)
        filled = [rest if n == -1 else n for n in target]
        return tuple(source[i] if i in kept else n for i, n in enumerate(filled))


@dataclass(frozen=True)
class Squeeze(Op):
    axes: tuple[int, ...]

    copies = True

    def infer(self, x: Value) -> Type:
        check_axes(x.rank, *self.axes)
        require(all(x.shape[i] in (1, None) for i in self.axes), "cannot squeeze {} of {}", self.axes, x.shape)
        return Type(x.dtype, tuple(n for i, n in enumerate(x.shape) if i not in self.axes))

    def eval(self, x: np.ndarray) -> np.ndarray:
        return x.squeeze(self.axes)

    def shortcut(self, x: Value) -> Value | None:
        return None if self.axes else x


@dataclass(frozen=True)
class Unsqueeze(Op):
    """`axes` are positions in the output."""

    axes: tuple[int, ...]

    copies = True

    def infer(self, x: Value) -> Type:
        rank, sizes = x.rank + len(self.axes), iter(x.shape)
        check_axes(rank, *self.axes)
        return Type(x.dtype, tuple(1 if i in self.axes else next(sizes) for i in range(rank)))

    def eval(self, x: np.ndarray) -> np.ndarray:
        return np.expand_dims(x, self.axes)

    def shortcut(self, x: Value) -> Value | None:
        return None if self.axes else x


@dataclass(frozen=True)
class Transpose(Op):
    perm: Perm

    copies = True

    def infer(self, x: Value) -> Type:
        require(sorted(self.perm) == list(range(x.rank)), "{} does not permute {} axes", list(self.perm), x.rank)
        return Type(x.dtype, tuple(x.shape[axis] for axis in self.perm))

    def eval(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.perm)

    def shortcut(self, x: Value) -> Value | None:
        return x if self.perm == tuple(range(x.rank)) else None


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    data = slice(None)
    copies = True

    def infer(self, *parts: Value) -> Type:
        require(len({x.rank for x in parts}) == 1, "cannot join tensors of different ranks")
        check_axes(parts[0].rank, self.axis)
        axes = enumerate(zip(*(x.shape for x in parts), strict=True))
        shape = (total(dims) if i == self.axis else agree("the sizes of joined tensors", *dims) for i, dims in axes)
        return Type(parts[0].dtype, tuple(shape))

    def eval(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def shortcut(self, *parts: Value) -> Value | None:
        filled = [x for x in parts if x.shape[self.axis] != 0] or [parts[0]]
        if len(filled) == 1:
            return filled[0]
        return self(*filled) if len(filled) < len(parts) else None

    def permuted(self, perm: Perm) -> Self:
        return replace(self, axis=perm[self.axis])


@dataclass(frozen=True)
class Slice(Op):
    """(x, starts, ends): Python's `start:end:step` on each of `axes`. An open end is ±INT_MAX or beyond."""

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    copies = True

    def infer(self, x: Value, starts: Value, ends: Value) -> Type:
        check_axes(x.rank, *self.axes)
        require(len(self.steps) == len(self.axes) and all(self.steps), "each sliced axis needs a non-zero step")
        shape = x.shape
        bounds = _integers(starts, "starts", len(self.axes)), _integers(ends, "ends", len(self.axes))
        for axis, start, end, step in zip(self.axes, *bounds, self.steps, strict=True):
            n = shape[axis]
            length = None if n is None or None in (start, end) else symbolic.slice_range(n, start, end, step)[1]
            shape = with_dim(shape, axis, length)
        return Type(x.dtype, shape)

    def index(self, rank: int, starts: np.ndarray, ends: np.ndarray) -> tuple[slice, ...]:
        cuts = dict(zip(self.axes, map(slice, starts.tolist(), ends.tolist(), self.steps), strict=True))
        return tuple(cuts.get(axis, slice(None)) for axis in range(rank))

    def eval(self, x: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return x[self.index(x.ndim, starts, ends)]

    def shortcut(self, x: Value, starts: Value, ends: Value) -> Value | None:
        cuts = zip(self.axes, starts.items, ends.items, self.steps, strict=True)
        whole = all(a == 0 and b is not None and b >= (x.shape[i] or INT_MAX) and s == 1 for i, a, b, s in cuts)
        return x if whole else None

    def permuted(self, perm: Perm) -> Self:
        return replace(self, axes=tuple(perm[axis] for axis in self.axes))


PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


@dataclass(frozen=True)
class Pad(Op):
    """(x, widths [len(axes), 2], scalar fill), with NumPy's modes. Widths are never negative: cropping is `Slice`."""

    axes: tuple[int, ...]
    mode: PadMode = "constant"

    def infer(self, x: Value, widths: Value, fill: Value) -> Type:
        check_axes(x.rank, *self.axes)
        require(widths.shape == (len(self.axes), 2) and fill.type == Type(x.dtype, ()), "bad pad widths or fill")
        amounts, shape = widths.items, x.shape
        require(all(n is None or n >= 0 for n in amounts), "pad widths must not be negative")
        for i, axis in enumerate(self.axes):
            require(self.mode == "constant" or shape[axis] != 0, "an empty axis has nothing to repeat")
            shape = with_dim(shape, axis, total([shape[axis], *amounts[2 * i : 2 * i + 2]]))
        return Type(x.dtype, shape)

    def eval(self, x: np.ndarray, widths: np.ndarray, fill: np.ndarray) -> np.ndarray:
        pairs = dict(zip(self.axes, widths.tolist(), strict=True))
        every = [pairs.get(axis, (0, 0)) for axis in range(x.ndim)]
        return np.pad(x, every, constant_values=fill) if self.mode == "constant" else np.pad(x, every, self.mode)

    def shortcut(self, x: Value, widths: Value, fill: Value) -> Value | None:
        return x if all(n == 0 for n in widths.items) else None

    def permuted(self, perm: Perm) -> Self:
        return replace(self, axes=tuple(perm[axis] for axis in self.axes))


@dataclass(frozen=True)
class Broadcast(Op):
    """(x, shape): `x` as it would be after broadcasting with a tensor of that shape. Of a scalar, this is a fill."""

    copies = True

    def infer(self, x: Value, shape: Value) -> Type:
        sizes = _integers(shape, "a shape")
        require(all(n is None or n >= 0 for n in sizes), "cannot broadcast to {}", sizes)
        return Type(x.dtype, broadcast(x.shape, sizes))

    def eval(self, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist()))).copy()

    def shortcut(self, x: Value, shape: Value) -> Value | None:
        pairs = zip(reversed(x.shape), reversed(shape.items), strict=False)
        covered = all(want == 1 or have not in (1, None) for have, want in pairs)
        return x if covered and len(shape.items) <= x.rank else None


@dataclass(frozen=True)
class Tile(Op):
    """(x, repeats), one for each axis."""

    copies = True

    def infer(self, x: Value, repeats: Value) -> Type:
        counts = _integers(repeats, "repeats", x.rank)
        require(all(n is None or n >= 0 for n in counts), "repeats must not be negative")
        return Type(x.dtype, tuple(map(product, zip(x.shape, counts, strict=True))))

    def eval(self, x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.tile(x, repeats.tolist())

    def shortcut(self, x: Value, repeats: Value) -> Value | None:
        return x if all(n == 1 for n in repeats.items) else None


_BAD_RANGE = "a range needs finite bounds and a non-zero step"


def _float_count(start: float, limit: float, step: float) -> int:
    require(step != 0 and math.isfinite((limit - start) / step), _BAD_RANGE)
    return max(math.ceil(F32.type(limit - start) / F32.type(step)), 0)


@dataclass(frozen=True)
class Range(Op):
    """(start, limit, step), all scalars."""

    data = slice(None)

    def infer(self, *bounds: Value) -> Type:
        require(len(bounds) == 3 and all(x.rank == 0 for x in bounds), "a range needs three scalars")
        start, limit, step = (x.late_items[0] for x in bounds)
        count: Dim = None if None in (start, limit, step) else self._count(start, limit, step, bounds[0].dtype)
        return Type(bounds[0].dtype, (count,))

    def eval(self, start: np.ndarray, limit: np.ndarray, step: np.ndarray) -> np.ndarray:
        count = self._count(start.item(), limit.item(), step.item(), start.dtype)
        return start + np.arange(count, dtype=start.dtype) * step

    @staticmethod
    def _count(start: Any, limit: Any, step: Any, dtype: np.dtype) -> int:
        if dtype == F32:
            return symbolic.apply(_float_count, start, limit, step)
        require(step != 0, _BAD_RANGE)
        return symbolic.maximum(symbolic.ceil_div(limit - start, step), 0)
