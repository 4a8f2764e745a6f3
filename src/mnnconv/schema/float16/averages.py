"""Large average pools. Stock sums a window in float16, which is 2 to 6% off at 56x56, so they are done in stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from mnnconv.ir import Value, ops

#: The most cells that one stage sums, where there is a choice.
MAX_CELLS = 64

_NO_PADS = ((0, 0), (0, 0))


def fits_one_pool(x: Value) -> bool:
    """Whether the mean of an image is accurate as a global pool. Reduction, which is slower, sums in float32."""
    height, width = x.shape[2:]
    return height is not None and width is not None and height * width <= MAX_CELLS


def _tiling(window: Sequence[int]) -> ops.Pool:
    """The mean of each of the tiles that cover an image without overlap."""
    return ops.Pool(kind="average", window=tuple(window), strides=tuple(window), dilations=(1, 1), pads=_NO_PADS)


def _largest_tile(sizes: Sequence[int]) -> tuple[int, ...] | None:
    """The largest window of 2 to `MAX_CELLS` cells that divides `sizes`."""
    divisors = ([n for n in range(1, MAX_CELLS + 1) if size % n == 0] for size in sizes)
    tiles = [tile for tile in itertools.product(*divisors) if 1 < math.prod(tile) <= MAX_CELLS]
    return max(tiles, key=math.prod, default=None)


def _planar_average(y: Value) -> ops.Pool | None:
    op = y.op
    return op if isinstance(op, ops.Pool) and op.kind == "average" and op.dilations == (1, 1) else None


def _is_unpadded(op: ops.Pool) -> bool:
    return op.pads == _NO_PADS and not op.ceil


def _tile_of(y: Value) -> tuple[int, ...] | None:
    op = _planar_average(y)
    return op.window if op and op.window == op.strides and _is_unpadded(op) else None


def _is_image_mean(y: Value) -> bool:
    return isinstance(y.op, ops.Reduce) and y.op.kind == "mean" and y.op.axes == (2, 3) and y.inputs[0].rank == 4


def staged_mean(y: Value) -> Value | None:
    if not _is_image_mean(y) or fits_one_pool(x := y.inputs[0]):
        return None
    tile = _largest_tile([size or 1 for size in x.shape[2:]])
    return y.op(_tiling(tile)(x)) if tile and y.op else None


def plain_mean(y: Value) -> Value | None:
    if not _is_image_mean(y) or not y.op:
        return None
    x = y.inputs[0]
    while (tile := _tile_of(x)) and all(n == 1 or (size and size % n == 0) for size, n in _along(x.inputs[0], tile)):
        x = x.inputs[0]
    return None if x is y.inputs[0] else y.op(x)


def _along(x: Value, tile: Sequence[int]) -> list[tuple[int | None, int]]:
    return list(zip(x.shape[2:], tile, strict=True))


def _one_axis(op: ops.Pool, axis: int) -> ops.Pool:
    """`op` along one axis, leaving the other as it is."""
    window, strides, pads = [1, 1], [1, 1], list(_NO_PADS)
    window[axis], strides[axis] = op.window[axis], op.strides[axis]
    if isinstance(op.pads, str):
        return replace(op, window=tuple(window), strides=tuple(strides))
    pads[axis] = op.pads[axis]
    return replace(op, window=tuple(window), strides=tuple(strides), pads=tuple(pads))


def staged_pool(y: Value) -> Value | None:
    """Tiles first, if the windows are made of whole tiles; otherwise one axis at a time."""
    if (op := _planar_average(y)) is None or math.prod(op.window) <= MAX_CELLS:
        return None
    (x,) = y.inputs
    is_tiled = _is_unpadded(op) and not op.allow_oversize
    tile = _largest_tile(list(map(math.gcd, op.window, op.strides))) if is_tiled else None
    if tile:
        window = tuple(size // n for size, n in zip(op.window, tile, strict=True))
        strides = tuple(stride // n for stride, n in zip(op.strides, tile, strict=True))
        return replace(op, window=window, strides=strides)(_tiling(tile)(x))
    return _one_axis(op, 1)(_one_axis(op, 0)(x)) if min(op.window) > 1 else None


def plain_pool(y: Value) -> Value | None:
    if (second := _planar_average(y)) is None or (first := _planar_average(y.inputs[0])) is None:
        return None
    (x,) = y.inputs[0].inputs
    window = tuple(a * b for a, b in zip(first.window, second.window, strict=True))
    strides = tuple(a * b for a, b in zip(first.strides, second.strides, strict=True))
    if math.prod(window) <= MAX_CELLS:
        return None
    whole = replace(second, window=window, strides=strides)
    if _tile_of(y.inputs[0]) and _is_unpadded(second):
        return whole(x)
    if not isinstance(first.pads, str) and not isinstance(second.pads, str):
        whole = replace(whole, pads=(first.pads[0], second.pads[1]))
    return whole(x) if (_one_axis(whole, 0), _one_axis(whole, 1)) == (first, second) else None
