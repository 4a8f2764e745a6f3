"""Integers with the least and the most real number that they span, as TF 1's eight-bit ops pass them on.

Sums of products, which TensorFlow holds in 32 bits, stay real numbers for the op that reads them: as integers they
would overflow float16.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mnnconv.ir import F32, I32, Const, Value, as_value, ops

#: The integers, the least real number and the most.
Ranged = tuple[Value, Value, Value]

HALF_OF_INT32 = 2.0**31


def half_away(x: Value) -> Value:
    """C's `round`."""
    return ops.Unary("sign")(x) * ops.Unary("floor")(ops.Unary("abs")(x) + 0.5)


def sums(x: Value, most: Value | float) -> Ranged:
    """Real numbers as 32-bit integers that span -`most` to `most`."""
    most = as_value(most)
    return ops.Unary("round")(x / most * HALF_OF_INT32).astype(I32), -most, most


def real_sums(q: Value, most: Value) -> Value | None:
    """`x`, where `sums(x, most)` gave `q`."""
    x = q
    for op in (ops.Cast(I32), ops.Unary("round"), ops.Binary("mul"), ops.Binary("div")):
        if x.op != op:
            return None
        x, *others = x.inputs
    return x if others == [most] else None


@dataclass(frozen=True)
class Range:
    """real = (q - zero) * step, where the integers of `dtype` span `least` to `most`, moved to put 0 on the grid.

    In a symmetric range 0 lies midway between two integers. Which it becomes depends on the kernel's `arithmetic`.
    """

    least: Value
    most: Value
    dtype: np.dtype
    arithmetic: Literal["quotient", "product", "double"] = "product"

    @cached_property
    def _width(self) -> Value:
        """An empty range holds only 0, which any width gives too."""
        return ops.Select()(ops.Binary("gt")(self.most, self.least), self.most - self.least, 1.0)

    @property
    def _steps(self) -> float:
        return 256.0**self.dtype.itemsize - 1

    @cached_property
    def step(self) -> Value:
        return self._width / self._steps

    @cached_property
    def zero(self) -> Value:
        least, width, lowest = self.least, self._width, float(np.iinfo(self.dtype).min)
        if self.arithmetic == "double" and isinstance(least, Const) and isinstance(width, Const):
            count = self._steps + 1
            offset = least.array.item() * (count / (width.array.item() * (count / self._steps)))
            return Const(lowest - math.copysign(np.floor(abs(offset) + 0.5), offset))
        return lowest - half_away(least / self.step if self.arithmetic == "quotient" else least * (self._steps / width))

    @property
    def _is_affine(self) -> bool:
        """Whether the IR's Quantize and Dequantize can say it, so that it can run in int8."""
        limits = np.iinfo(self.dtype)
        return isinstance(self.zero, Const) and limits.min <= self.zero.array.item() <= limits.max

    def real(self, q: Value) -> Value:
        if self.dtype == I32:
            return real_sums(q, self.most) or q.astype(F32) * self.step + (self.least + self.most) / 2
        if self._is_affine:
            return ops.Dequantize()(q, self.step, self.zero.astype(self.dtype))
        return (q.astype(F32) - self.zero) * self.step

    def quantized(self, x: Value) -> Ranged:
        if self.dtype == I32:
            return sums(x - (self.least + self.most) / 2, self._width / 2)[0], self.least, self.most
        if self._is_affine:
            return ops.Quantize()(x, self.step, self.zero.astype(self.dtype)), self.least, self.most
        limits = np.iinfo(self.dtype)
        levels = ops.Clip(limits.min, limits.max)(ops.Unary("round")(x / self.step) + self.zero)
        return levels.astype(self.dtype), self.least, self.most
