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
        cells = np.arange(count)
        step = 1 / (count / size)  # rounded as OpenCV's is, which decides ties in nearest
        positions = (cells + 0.5) * step - 0.5 if bilinear else np.floor(cells * step)
        return start + np.clip(positions, 0, size - 1)

    columns = [along(box.left, box.width, width), np.zeros(width)]
    rows = [np.zeros(height), along(box.top, box.height, height)]
    is_scaled = (height, width) != (box.height, box.width)
    precision = FRACTION_BITS if bilinear and is_scaled else 0
    return Positions(_fixed_point(np.stack(columns)), _fixed_point(np.stack(rows)), precision)


def warped(box: Box, height: int, width: int, bilinear: bool, matrix: np.ndarray) -> Positions:
    """`matrix` [2, 3] takes a point (x, y, 1) of the box to the output."""
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:, :2]) < 2:
        raise UsageError("the warp matrix cannot be inverted")
    inverse = np.linalg.inv([*matrix, (0, 0, 1)])[:2]
    precision = WARP_BITS if bilinear else 0
    half_step = 1 << (FRACTION_BITS - precision - 1)
    columns = inverse[:, :1] * np.arange(width)
    rows = inverse[:, 1:2] * np.arange(height) + inverse[:, 2:] + [[box.left], [box.top]]
    return Positions(_fixed_point(columns), _fixed_point(rows) + half_step, precision)


def _fixed_point(positions: np.ndarray) -> np.ndarray:
    if np.abs(positions).max() >= MAX_POSITION:
        raise UsageError(f"the transform reaches further than {MAX_POSITION} pixels")
    return np.rint(positions * (1 << FRACTION_BITS)).astype(np.int32)
