"""A source model's own casts."""

from __future__ import annotations

from numpy.typing import DTypeLike

from mnnconv.ir import Const, Value


def convert(x: Value, dtype: DTypeLike) -> Value:
    """Unlike `astype`, this wraps an int64 constant that is too large for int32."""
    if isinstance(x, Const) and x.dtype.kind == "i" and x.dtype != dtype:
        return Const(x.array.astype(dtype))
    return x.astype(dtype)
