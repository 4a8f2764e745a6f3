"""The two ends of a quantized tensor. Ops between them stay float; a file or a plan may run them in integers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.types import F32, Perm, Type, agree, check_axes, require
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class Affine(Op):
    """(x, scale, zero). Scale and zero are scalars, or vectors along `axis`. The integers have the dtype of `zero`."""

    axis: int | None = None

    def _check(self, x: Value, scale: Value, zero: Value) -> None:
        require(scale.dtype == F32 and zero.dtype.kind in "iu", "a scale must be float and a zero point an integer")
        require(scale.rank == zero.rank == (self.axis is not None), "a scale and a zero point do not fit their axis")
        if self.axis is not None:
            check_axes(x.rank, self.axis)
            agree("the counts of channels, scales and zero points", x.shape[self.axis], *scale.shape, *zero.shape)

    def along(self, parameter: np.ndarray, rank: int) -> np.ndarray:
        """A scale or a zero point, shaped to broadcast."""
        return parameter if self.axis is None else parameter.reshape(-1, *[1] * (rank - self.axis - 1))

    def permuted(self, perm: Perm) -> Self:
        return self if self.axis is None else replace(self, axis=perm[self.axis])


@dataclass(frozen=True)
class Quantize(Affine):
    """round(x / scale) + zero, halves to even, saturated."""

    def infer(self, x: Value, scale: Value, zero: Value) -> Type:
        self._check(x, scale, zero)
        require(x.dtype == F32, "only floats can be quantized")
        return Type(zero.dtype, x.shape)

    def eval(self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        q = np.rint(x / self.along(scale, x.ndim)).astype(np.float64) + self.along(zero, x.ndim)
        return np.clip(q, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max).astype(zero.dtype)


@dataclass(frozen=True)
class Dequantize(Affine):
    """(q - zero) * scale. It does not fold, so quantized weights stay integers; `ir.constant` sees through it."""

    folds = False

    def infer(self, q: Value, scale: Value, zero: Value) -> Type:
        self._check(q, scale, zero)
        require(q.dtype == zero.dtype, "{} data needs a zero point of that type, not {}", q.dtype, zero.dtype)
        return Type(F32, q.shape)

    def eval(self, q: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return (q.astype(F32) - self.along(zero, q.ndim).astype(F32)) * self.along(scale, q.ndim)
