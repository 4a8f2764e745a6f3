"""Reshapes that stay right when a size is unknown or 0."""

from __future__ import annotations

from mnnconv.ir import Value, build, ops
from mnnconv.schema.idioms import with_shape
from mnnconv.schema.selections import Selections


def as_rows(x: Value, axis: int, *row: int | Value) -> Value:
    """`x` with the axes before `axis` merged into one, and the others in the shape `row`."""
    inferable = all(isinstance(size, int) and size > 0 for size in row)
    return x.reshape(-1, *row) if inferable else with_shape(x, build.volume(x.dims()[:axis]), *row)


def with_leading_axes(rows: Value, x: Value, length: int, selections: Selections) -> Value:
    """`rows` of that length, under all axes of `x` but its last. A size that may be 0 takes three more ops."""
    allow_zero = selections.may_empty(x, *range(1, x.rank - 1))
    return ops.Reshape(allow_zero)(rows, build.vector(ops.Shape()(x).slice(0, 0, x.rank - 1), length))
