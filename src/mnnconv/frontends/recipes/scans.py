"""Running products."""

from __future__ import annotations

from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import Value, build


def cumulative_product(x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """By doubling: after the step for distance d, each element holds the product of the 2d that end at it."""
    size = known_size(x, axis, "the size of the axis")

    def shifted(y: Value, distance: int) -> Value:
        widths = [*[(0, 0)] * axis, (0, distance) if reverse else (distance, 0)]
        start = distance if reverse else 0
        return build.pad(y, widths, fill=1).slice(axis, start, start + size)

    x = shifted(x, 1) if exclusive else x
    for step in range(max(size - 1, 0).bit_length()):
        x = x * shifted(x, 1 << step)
    return x
