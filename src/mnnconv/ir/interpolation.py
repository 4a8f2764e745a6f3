"""Reading an image between its cells, spelled out as gathers and weighted sums."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from mnnconv.ir import F32, I32, Const, Value, as_value, build, channels_first, channels_last, ops
from mnnconv.ir.ops import Binary, Select, Unary

#: Along one axis: cells, as floats, each with its weight.
Taps = list[tuple[Value, Value]]
Padding = Literal["zeros", "border", "reflection"]
#: The taps for positions along an axis, given the function that applies the padding to a position.
TapRule = Callable[[Value, Callable[[Value], Value]], Taps]


def axis_size(x: Value, axis: int) -> Value:
    return as_value(x.dim(axis)).astype(F32)


def clamp(at: Value, size: Value) -> Value:
    return Binary("min")(Binary("max")(at, 0), size - 1)


def linear_taps(at: Value) -> Taps:
    first = Unary("floor")(at)
    return [(first, first + 1 - at), (first + 1, at - first)]


def weighted_pixels(x: Value, image: Value, taps: Sequence[Taps]) -> Iterator[Value]:
    """The weighted pixels [..., C] that each choice of one tap for each axis meets. Outside the image they are zero."""
    table = x.transpose(channels_last(x.rank)).reshape(-1, x.dim(1))
    axes = []
    for axis, choices in enumerate(taps, 2):
        inside = [clamp(cell, axis_size(x, axis)) for cell, _ in choices]
        pairs = zip(inside, choices, strict=True)
        axes.append([(at.astype(I32), Select()(Binary("eq")(at, cell), weight, 0)) for at, (cell, weight) in pairs])
    for choice in itertools.product(*axes):
        row = image
        for axis, (cell, _) in enumerate(choice, 2):
            row = row * x.dim(axis) + cell
        weight = functools.reduce(operator.mul, (weight for _, weight in choice))
        yield ops.Gather(0, negative=False)(table, row) * weight.unsqueeze(-1)


def interpolate(x: Value, image: Value, taps: Sequence[Taps]) -> Value:
    return functools.reduce(operator.add, weighted_pixels(x, image, taps))


GRID_TAPS: dict[str, TapRule] = {
    "nearest": lambda at, padded: [(Unary("round")(padded(at)), Const(1.0))],
    "linear": lambda at, padded: linear_taps(padded(at)),
}


def sample_grid(x: Value, grid: Value, rule: TapRule, padding: Padding, align_corners: bool) -> Value:
    """`x` [N,C,...] at the positions in `grid` [N,...,axes], which run from -1 to 1 and list the last axis first."""
    taps = [
        _grid_taps(build.take(grid, x.rank - 1 - axis, -1), axis_size(x, axis), rule, padding, align_corners)
        for axis in range(2, x.rank)
    ]
    image = build.arange(x.dim(0)).unsqueeze(*range(1, x.rank - 1))
    return interpolate(x, image, taps).transpose(channels_first(x.rank))


def _grid_taps(grid: Value, size: Value, rule: TapRule, padding: Padding, align_corners: bool) -> Taps:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)

    def padded(at: Value) -> Value:
        if padding == "reflection":
            at = span - Unary("abs")((at - low) % Binary("max")(2 * span, 1) - span) + low
        return at if padding == "zeros" else clamp(at, size)

    return rule((grid + 1) / 2 * span + low, padded)
