"""Inputs whose shapes change from run to run, as those of text, speech and photos do."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping

from mnnconv.ir import Dims

#: A shape in which a size may be a range.
DimRanges = tuple[int | range | None, ...]

MAX_SHAPES = 100_000


def has_ranges(shapes: Mapping[str, DimRanges]) -> bool:
    return any(isinstance(size, range) for shape in shapes.values() for size in shape)


def shape_stream(shapes: Mapping[str, DimRanges], seed: int = 0) -> Iterator[dict[str, Dims]]:
    """Shapes from the ranges without end, in a random order. None is repeated until all have been given.

    The ranges of one input vary independently. Across inputs, the first ranges move in step if they have as many
    sizes, and so do the second ones and the rest. So a mask follows its tokens.
    """
    variables: dict[tuple[str, int], tuple[int, int]] = {}  # for an input and an axis: (which range, its length)
    for name, shape in shapes.items():
        ranges = [(axis, size) for axis, size in enumerate(shape) if isinstance(size, range)]
        variables |= {(name, axis): (ordinal, len(size)) for ordinal, (axis, size) in enumerate(ranges)}
    distinct = list(dict.fromkeys(variables.values()))
    for number in _shuffled(math.prod(length for _, length in distinct), seed):
        picks = {}
        for ordinal, length in distinct:
            number, picks[ordinal, length] = divmod(number, length)
        yield {
            name: tuple(
                size[picks[variables[name, axis]]] if isinstance(size, range) else size
                for axis, size in enumerate(shape)
            )
            for name, shape in shapes.items()
        }


def _shuffled(count: int, seed: int) -> Iterator[int]:
    """The numbers below `count`, or MAX_SHAPES of them, in one random order over and over."""
    rng = random.Random(seed)
    if count <= MAX_SHAPES:
        order = rng.sample(range(count), count)
    else:
        order = list(dict.fromkeys(rng.randrange(count) for _ in range(MAX_SHAPES)))
    while True:
        yield from order
