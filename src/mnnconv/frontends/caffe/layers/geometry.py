"""The sizes of windows and images, as prototxts spell them."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Value
from mnnconv.ir.types import require, show


def per_axis(
    what: str,
    count: int,
    values: Sequence[int],
    height: int | None = None,
    width: int | None = None,
    default: int | None = None,
) -> tuple[int, ...]:
    """A size for each of `count` axes, from one for all, one for each, or a height and a width."""
    if height is not None or width is not None:
        require(count == 2 and not values, f"{what}_h and {what}_w are for 2 axes, and exclude a general {what}")
        require(default == 0 or None not in (height, width), f"{what}_h and {what}_w go together")
        return height or 0, width or 0
    values = values or ([] if default is None else [default])
    require(values, f"it has no {what} size")
    require(len(values) in (1, count), f"it has {len(values)} {what} sizes for {count} axes")
    return tuple(values) if len(values) == count else (values[0],) * count


def check_image(x: Value) -> None:
    require(x.rank == 4, f"its bottom must have 4 axes, not {show(x.shape)}")


def fixed_sizes(x: Value, *axes: int) -> list[int]:
    sizes = [size for axis in axes if (size := x.shape[axis]) is not None]
    if len(sizes) < len(axes):
        raise UnsupportedError(f"its bottom is {show(x.shape)}, but it needs fixed sizes: give them with --inputShape")
    return sizes
