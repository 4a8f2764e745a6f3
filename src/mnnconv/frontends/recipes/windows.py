"""Ops on sliding windows that the IR lacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import I32, Value, build, ops
from mnnconv.ir.ops import Binary, Select


def positions_of_maxima(pool: ops.Pool, x: Value, y: Value, column_major: bool) -> Value:
    """For each window, the flat position in `x` of the first cell that equals its maximum."""
    n, c, *sizes = x.dims()
    flat = build.arange(build.volume(x.dims()))
    if column_major:
        flat = flat.reshape(n, c, *sizes[::-1]).transpose((0, 1, *range(x.rank - 1, 1, -1)))
    else:
        flat = flat.reshape(n, c, *sizes)
    found = build.full((), -1, I32)
    for cells, positions in zip(_taps(pool, x, y, -math.inf), _taps(pool, flat, y, -1), strict=True):
        found = Select()(Binary("and")(Binary("lt")(found, 0), Binary("eq")(cells, y)), positions, found)
    return found


def _taps(pool: ops.Pool, x: Value, y: Value, fill: float) -> Iterator[Value]:
    """What each cell of the window meets in `x`, at the positions of the result `y`."""
    pads = pool.pads
    if isinstance(pads, str):
        sizes = [known_size(x, axis, "with auto_pad and indices, the size") for axis in range(2, x.rank)]
        pads = pool.explicit_pads(sizes, pool.window)
    widths = [(before, after + stride) for (before, after), stride in zip(pads, pool.strides, strict=True)]
    padded = build.pad(x, [(0, 0), (0, 0), *widths], fill=fill)
    for cell in itertools.product(*map(range, pool.window)):
        seen = padded
        for axis, (k, dilation, stride) in enumerate(zip(cell, pool.dilations, pool.strides, strict=True), 2):
            seen = seen.slice(axis, k * dilation, (y.dim(axis) - 1) * stride + (k * dilation + 1), stride)
        yield seen
