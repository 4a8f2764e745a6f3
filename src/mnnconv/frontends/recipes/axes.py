"""Small helpers for single axes."""

from __future__ import annotations

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Value


def known_size(x: Value, axis: int, what: str) -> int:
    size = x.dim(axis)
    if isinstance(size, Value):
        raise UnsupportedError(f"{what} must be known at conversion; fix the model's sizes with --inputShape")
    return int(size)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector shaped to broadcast along one axis."""
    return vector.unsqueeze(*range(1, rank - axis))
