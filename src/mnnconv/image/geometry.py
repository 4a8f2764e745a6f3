"""Where each output pixel lies in the source, as the kernel's fixed-point tables. The conventions are OpenCV's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mnnconv.errors import UsageError

FRACTION_BITS = 10  # as in the kernel
WARP_BITS = 5  # OpenCV's warps interpolate at 32nds of a pixel
MAX_POSITION = 1 << 19  # two such terms and their fractions fit in an int32


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Positions(NamedTuple):
    """The pixel at (row, column) comes from `columns[:, column] + rows[:, row]`, an (x, y) pair."""

    columns: np.ndarray
    rows: np.ndarray
    precision: int  # the fraction's bits that interpolation uses


def resized(box: Box, height: int, width: int, bilinear: bool) -> Positions:
    """Pixel centres line up in bilinear resizing, and corners in nearest."""

    def along(start: int, size: int, count: int) -> np.ndarray:
        cells, step = np.arange(count), 1 / (count / size)
        return start + np.clip((cells + 0.5) * step - 0.5 if bilinear else np.floor(cells * step), 0, size - 1)

    columns = [along(box.left, box.width, width), np.zeros(width)]
    rows = [np.zeros(height), along(box.top, box.height, height)]
    moved = (height, width) != (box.height, box.width)
    return Positions(_fixed(np.stack(columns)), _fixed(np.stack(rows)), FRACTION_BITS if bilinear and moved else 0)


def warped(box: Box, height: int, width: int, bilinear: bool, matrix: np.ndarray) -> Positions:
    """`matrix` [2, 3] takes a point (x, y, 1) of the box to the output."""
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:, :2]) < 2:
        raise UsageError("the warp matrix cannot be inverted")
    back = np.linalg.inv([*matrix, (0, 0, 1)])[:2]
    precision = WARP_BITS if bilinear else 0
    half_step = 1 << (FRACTION_BITS - precision - 1)
    columns = back[:, :1] * np.arange(width)
    rows = back[:, 1:2] * np.arange(height) + back[:, 2:] + [[box.left], [box.top]]
    return Positions(_fixed(columns), _fixed(rows) + half_step, precision)


def _fixed(positions: np.ndarray) -> np.ndarray:
    if np.abs(positions).max() >= MAX_POSITION:
        raise UsageError(f"the transform reaches further than {MAX_POSITION} pixels")
    return np.rint(positions * (1 << FRACTION_BITS)).astype(np.int32)
