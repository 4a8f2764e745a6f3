"""The range of float16, and the constants of a graph that fall outside it."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import Const, Value

LARGEST = 65504.0
SMALLEST = 2.0**-24
#: The powers of two from 2 ** -MAX_EXPONENT to 2 ** MAX_EXPONENT have all of float16's bits.
MAX_EXPONENT = 14

# Twice the relative error of rounding a number in range.
_TOLERATED = 2.0**-10


def is_lost(array: np.ndarray, *, each: bool = False) -> bool:
    """Whether float16 changes finite numbers by more than its rounding, relative to `each` or else to the largest."""
    magnitudes = np.abs(array[np.isfinite(array)])
    errors = np.abs(np.minimum(magnitudes, LARGEST).astype(np.float16) - magnitudes)
    return bool((errors > _TOLERATED * (magnitudes if each else magnitudes.max(initial=0))).any())


def number(x: Value) -> float | None:
    """The value of a constant of one element."""
    return x.array.item() if isinstance(x, Const) and x.array.size == 1 else None


def power_of_two(x: Value) -> float | None:
    """The value of a scalar constant, if it is a power of two."""
    value = number(x) if x.rank == 0 else None
    return value if value and math.frexp(value)[0] == 0.5 else None
