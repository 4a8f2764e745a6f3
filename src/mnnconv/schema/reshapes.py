"""Reshapes that stay right when a size is unknown or 0."""

from __future__ import annotations

from mnnconv.ir import Value, build
from mnnconv.schema.idioms import with_shape


def as_rows(x: Value, axis: int, *row: int | Value) -> Value:
    """`x` with the axes before `axis` merged into one, and the others in the shape `row`."""
    inferable = all(isinstance(size, int) and size > 0 for size in row)
    return x.reshape(-1, *row) if inferable else with_shape(x, build.volume(x.dims()[:axis]), *row)
