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

    def permuted(self, perm: Perm) -> Self | None:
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
    """(q - zero) * scale. It does not fold, so quantized weights stay integers; `ir.constant` sees through it.

    With a `block`, the inputs are (q, scale, zero, offset), the result is (q - zero) * scale + offset, and each
    parameter is a scalar or has one entry for each block. That form is for weights; see `ir.packed`.
    """

    #: The width of integers that are held in bytes: an int8 of 4 bits is -8 to 7, and a uint8 is 0 to 15.
    bits: int = 8
    #: The shape of the blocks, in place of `axis`. The last block along an axis may be short.
    block: tuple[int, ...] | None = None
    #: Whether a file is to store the scales and the offsets in float16, if they fit.
    half_scales: bool = False

    folds = False

    def infer(self, q: Value, scale: Value, zero: Value, offset: Value | None = None) -> Type:
        require(1 <= self.bits <= 8, "packed integers cannot have {} bits", self.bits)
        require(q.dtype == zero.dtype, "{} data needs a zero point of that type, not {}", q.dtype, zero.dtype)
        require((offset is None) == (self.block is None), "blocks and an offset go together")
        if offset is None or self.block is None:
            self._check(q, scale, zero)
            return Type(F32, q.shape)
        require(self.axis is None and len(self.block) == q.rank and all(self.block), "the blocks do not fit the data")
        require(scale.dtype == offset.dtype == F32 and q.dtype.kind in "iu", "a scale and an offset must be float")
        grid = self.count_blocks(q.type.sizes, self.block)
        for parameter in scale, zero, offset:
            require(parameter.shape in ((), grid), "the data has {} blocks, not {}", grid, parameter.shape)
        return Type(F32, q.shape)

    def eval(self, q: np.ndarray, scale: np.ndarray, zero: np.ndarray, offset: np.ndarray | None = None) -> np.ndarray:
        if offset is None or self.block is None:
            return (q.astype(F32) - self.along(zero, q.ndim).astype(F32)) * self.along(scale, q.ndim)
        # Each axis is split into its blocks and their extent, so that the parameters broadcast without a copy.
        block, grid = tuple(map(min, self.block, q.shape)), self.count_blocks(q.shape, self.block)
        missing = [(0, count * extent - size) for count, extent, size in zip(grid, block, q.shape, strict=True)]
        whole = (np.pad(q, missing) if np.any(missing) else q).astype(F32, order="C")
        blocks = whole.reshape([n for pair in zip(grid, block, strict=True) for n in pair])
        sparse = [n for count in grid for n in (count, 1)]
        scale, zero, offset = (p.reshape(sparse) if p.ndim else p for p in (scale, zero, offset))
        if zero.any():
            blocks -= zero
        blocks *= scale
        if offset.any():
            blocks += offset
        return whole[tuple(map(slice, q.shape))]

    def permuted(self, perm: Perm) -> Self | None:
        return super().permuted(perm) if self.block is None else None

    @staticmethod
    def count_blocks(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
        """How many blocks lie along each axis."""
        return tuple(-(-size // extent) for size, extent in zip(shape, block, strict=True))
