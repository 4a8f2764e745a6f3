"""Ops that combine the elements along axes: reductions, normalisations, sums and rankings."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from mnnconv.ir import build
from mnnconv.ir.op import Composite, Op
from mnnconv.ir.ops.elementwise import Binary
from mnnconv.ir.types import BOOL, F32, I32, Perm, Type, agree, check_axes, require, with_dim
from mnnconv.ir.value import Value

ReduceKind = Literal["sum", "mean", "prod", "max", "min"]


@dataclass(frozen=True)
class Reduce(Op):
    """On bool, max is "any" and min is "all". The mean of integers truncates. `axes` ascend."""

    kind: ReduceKind
    axes: tuple[int, ...]
    keepdims: bool = False

    def infer(self, x: Value) -> Type:
        check_axes(x.rank, *self.axes)
        require(x.dtype != BOOL or self.kind in ("max", "min"), "{} does not take bool", self.kind)
        kept = [(1 if i in self.axes else n) for i, n in enumerate(x.shape) if self.keepdims or i not in self.axes]
        return Type(x.dtype, tuple(kept))

    def eval(self, x: np.ndarray) -> np.ndarray:
        if self.kind in ("max", "min"):
            lowest, highest = limits(x.dtype)
            pick, neutral = (np.max, lowest) if self.kind == "max" else (np.min, highest)
            return pick(x, self.axes, keepdims=self.keepdims, initial=neutral)
        combine = np.prod if self.kind == "prod" else np.sum
        y = combine(x, self.axes, np.float64 if x.dtype == F32 else None, keepdims=self.keepdims)
        if self.kind == "mean":
            y = y / math.prod(x.shape[axis] for axis in self.axes)
        return np.asarray(y).astype(x.dtype)

    def shortcut(self, x: Value) -> Value | None:
        return None if self.axes else x

    def permuted(self, perm: Perm) -> Self | None:
        return replace(self, axes=tuple(sorted(perm[axis] for axis in self.axes))) if self.keepdims else None


def limits(dtype: np.dtype) -> tuple[float, float]:
    """The lowest and the highest value of a dtype."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-math.inf, math.inf)


@dataclass(frozen=True)
class AlongAxis(Op):
    axis: int

    def permuted(self, perm: Perm) -> Self | None:
        return replace(self, axis=perm[self.axis])


@dataclass(frozen=True)
class ArgReduce(AlongAxis):
    """The int32 position of the first extreme."""

    kind: Literal["max", "min"] = "max"
    keepdims: bool = False

    def infer(self, x: Value) -> Type:
        shape = with_dim(x.shape, self.axis, 1) if self.keepdims else with_dim(x.shape, self.axis)
        require(x.shape[self.axis] != 0, "an empty axis has no extreme")
        return Type(I32, shape)

    def eval(self, x: np.ndarray) -> np.ndarray:
        return (np.argmax if self.kind == "max" else np.argmin)(x, self.axis, keepdims=self.keepdims).astype(I32)

    def permuted(self, perm: Perm) -> Self | None:
        return super().permuted(perm) if self.keepdims else None


@dataclass(frozen=True)
class Softmax(AlongAxis):
    def infer(self, x: Value) -> Type:
        check_axes(x.rank, self.axis)
        require(x.dtype == F32, "softmax needs floats")
        return x.type

    def eval(self, x: np.ndarray) -> np.ndarray:
        e = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return e / e.sum(self.axis, keepdims=True)


@dataclass(frozen=True)
class CumSum(AlongAxis):
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: Value) -> Type:
        check_axes(x.rank, self.axis)
        return x.type

    def eval(self, x: np.ndarray) -> np.ndarray:
        step = -1 if self.reverse else 1
        y = np.cumsum(np.moveaxis(x, self.axis, 0)[::step], 0, x.dtype)
        if self.exclusive:
            y = np.concatenate([np.zeros_like(y[:1]), y[:-1]])
        return np.moveaxis(y[::step], 0, self.axis)


@dataclass(frozen=True)
class TopK(AlongAxis):
    """(x, scalar k) gives sorted values and their int32 positions. Of equal values the earlier comes first."""

    largest: bool = True

    def infer(self, x: Value, k: Value) -> tuple[Type, Type]:
        require(k.rank == 0, "k must be a scalar")
        shape = with_dim(x.shape, self.axis, *k.items)
        count, size = shape[self.axis], x.shape[self.axis]
        require(count is None or 0 <= count <= (count if size is None else size), "cannot take {} of {}", count, size)
        return Type(x.dtype, shape), Type(I32, shape)

    def eval(self, x: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = x
        if self.largest:
            keys = -x if x.dtype == F32 else ~x  # negating the lowest integer would overflow
        order = np.argsort(keys, self.axis, kind="stable").take(range(int(k)), self.axis)
        return np.take_along_axis(x, order, self.axis), order.astype(I32)


def _standardize(x: np.ndarray, axes: tuple[int, ...], epsilon: float, centre: bool = True) -> np.ndarray:
    mean = Reduce("mean", axes, keepdims=True).eval
    x = x - mean(x) if centre else x
    return x / np.sqrt(mean(np.square(x)) + F32.type(epsilon))


@dataclass(frozen=True)
class LayerNorm(Op):
    """(x) or (x, gamma, beta), over the axes from `axis` to the last, whose shape gamma and beta have.

    With `rms` the mean is not subtracted.
    """

    axis: int
    epsilon: float
    rms: bool = False

    def infer(self, x: Value, *affine: Value) -> Type:
        check_axes(x.rank, self.axis)
        require(all(v.dtype == F32 for v in (x, *affine)) and len(affine) in (0, 2), "bad inputs of a layer norm")
        for v in affine:
            require(v.rank == x.rank - self.axis, "gamma and beta must span the normalised axes")
            for sizes in zip(v.shape, x.shape[self.axis :], strict=True):
                agree("the sizes of the input and of gamma or beta", *sizes)
        return x.type

    def eval(self, x: np.ndarray, *affine: np.ndarray) -> np.ndarray:
        y = _standardize(x, tuple(range(self.axis, x.ndim)), self.epsilon, centre=not self.rms)
        return y * affine[0] + affine[1] if affine else y


@dataclass(frozen=True)
class GroupNorm(Op):
    """Standardises each group of channels of each sample. One group per channel is instance normalisation."""

    groups: int
    epsilon: float

    def infer(self, x: Value) -> Type:
        require(x.dtype == F32 and x.rank >= 2, "group normalisation needs floats with a channel axis")
        require(self.groups > 0 and (x.shape[1] or 0) % self.groups == 0, "cannot form {} equal groups", self.groups)
        return x.type

    def eval(self, x: np.ndarray) -> np.ndarray:
        grouped = x.reshape(len(x), self.groups, math.prod(x.shape[1:]) // self.groups)
        return _standardize(grouped, (2,), self.epsilon).reshape(x.shape)


@dataclass(frozen=True)
class LRN(Composite):
    """x / (bias + alpha * the mean of x² over `size` neighbouring channels) ** beta"""

    size: int
    alpha: float
    beta: float
    bias: float = 1.0

    def expand(self, x: Value) -> Value:
        require(x.dtype == F32 and x.rank >= 2 and self.size > 0, "LRN needs floats with a channel axis, and a size")
        squares = build.pad(x * x, [(0, 0), ((self.size - 1) // 2, self.size // 2)])
        total = functools.reduce(operator.add, (squares.slice(1, i, x.dim(1) + i) for i in range(self.size)))
        return x * Binary("pow")(total * (self.alpha / self.size) + self.bias, -self.beta)
