"""A source model's own casts."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from mnnconv.ir import Const, Value, ops


def convert(x: Value, dtype: DTypeLike) -> Value:
    """Unlike `astype`, this wraps an int64 constant that is too large for int32."""
    if isinstance(x, Const) and x.dtype.kind == "i" and x.dtype != dtype:
        return Const(x.array.astype(dtype))
    return x.astype(dtype)


def clamped(x: Value, narrow: DTypeLike) -> Value:
    """An int32 input that stands for one of a `narrow` integer type, kept within that type's range."""
    limits = np.iinfo(narrow)
    return ops.Binary("min")(ops.Binary("max")(x, limits.min), limits.max)


def wrapped(x: Value, narrow: DTypeLike) -> Value:
    """What a `narrow` integer type keeps of the integers `x`: their low bits."""
    limits = np.iinfo(narrow)
    if not limits.min:
        return ops.Binary("and")(x, limits.max)
    return ops.Binary("xor")(ops.Binary("and")(x, limits.max - limits.min), -limits.min) + limits.min
