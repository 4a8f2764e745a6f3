"""Ops that read an image between its cells."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mnnconv.ir import symbolic
from mnnconv.ir.op import Op
from mnnconv.ir.ops.elementwise import Binary, Unary
from mnnconv.ir.types import F32, I32, Dim, Type, agree, require
from mnnconv.ir.value import Value

Coordinates = Literal["half_pixel", "pytorch_half_pixel", "tf_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["floor", "ceil", "half_down", "half_up"]

# As in onnxruntime, a position this close to a half counts as a tie: float32 may miss one, as in 4 / (8 / 7).
_TIE = 1e-6
# A scale such as 2 or 0.75 gives a size by integer arithmetic, as long as float32 holds the product exactly.
_MAX_NUMERATOR, _EXACT_FLOATS = 64, 1 << 24


def nearest_cells(at: Value, rounding: Rounding) -> Value:
    """Float positions, rounded to whole ones."""
    if rounding == "ceil":
        return Unary("ceil")(at)
    below = Unary("floor")(at)
    if rounding == "floor":
        return below
    up = Binary("ge")(at - below, 0.5 - _TIE) if rounding == "half_up" else Binary("gt")(at - below, 0.5 + _TIE)
    return below + up.astype(F32)


def _scaled(size: int, scale: float) -> int:
    require(0 < scale < math.inf, "cannot resize by {}", scale)
    return int(F32.type(size) * F32.type(scale))


def _inside(cells: np.ndarray, size: int) -> np.ndarray:
    """Kernels read these unchecked. In float32 the last cell of a long axis could round to one beyond it."""
    return np.clip(np.nan_to_num(cells).astype(np.float64), 0, size - 1).astype(I32)


@dataclass(frozen=True)
class Resize(Op):
    """(x, target) over the axes after N and C. An integer target holds their sizes, a float one their scales.

    The modes are ONNX's. Cells beyond the border repeat it. `rounding` applies to "nearest" only.
    """

    mode: Literal["nearest", "linear", "cubic"]
    coordinates: Coordinates
    rounding: Rounding = "floor"
    cubic_a: float = -0.75

    def infer(self, x: Value, target: Value) -> Type:
        require(x.dtype == F32 and x.rank > 2, "resizing needs a float image")
        require(0 not in x.shape[2:], "an empty image has nothing to resize")
        require(target.shape == (x.rank - 2,), "resizing needs a size or a scale for each spatial axis")
        wanted = target.late_items
        known = [t for t in wanted if t is not None and not isinstance(t, symbolic.Deferred)]
        require(all(0 < t < math.inf for t in known), "cannot resize to {}", list(wanted))
        return Type(F32, (*x.shape[:2], *map(self.output_size, x.shape[2:], wanted)))

    @staticmethod
    def output_size(size: Dim, target: float | symbolic.Deferred | None) -> Dim:
        if not isinstance(target, float | symbolic.Deferred):
            return target
        if size is None:
            return None
        if isinstance(target, float) and symbolic.is_symbolic(size):
            numerator, denominator = target.as_integer_ratio()
            if numerator <= _MAX_NUMERATOR and size * numerator < _EXACT_FLOATS:
                return size * numerator // denominator
        return symbolic.apply(_scaled, size, target)

    def positions(self, size: int, target: float) -> np.ndarray:
        """Where each output cell lies in the input, in float32 as the source frameworks compute it."""
        count = self.output_size(size, target) or 0
        scale = F32.type(target) if isinstance(target, float) else F32.type(count) / F32.type(size)
        cells = np.arange(count, dtype=F32)
        match self.coordinates:
            case "asymmetric":
                return cells / scale
            case "align_corners":
                return cells * (size - 1) / max(count - 1, 1)
            case "tf_half_pixel":
                return (cells + 0.5) / scale
            case "pytorch_half_pixel" if count == 1:
                return cells
        return (cells + 0.5) / scale - 0.5

    def taps(self, size: int, target: float) -> tuple[np.ndarray, np.ndarray]:
        """Along one axis, int32 cells and float32 weights, both [outputs, 1, 2 or 4]: what each output sums."""
        at = self.positions(size, target)[:, None]
        if self.mode == "nearest":
            below = np.floor(at)
            fraction = at - below
            ups = {"ceil": fraction > 0, "half_up": fraction >= 0.5 - _TIE, "half_down": fraction > 0.5 + _TIE}
            cells = below if self.rounding == "floor" else below + ups[self.rounding]
            weights = np.ones_like(at)
        else:
            cells = np.floor(at) + np.array([0, 1] if self.mode == "linear" else [-1, 0, 1, 2], F32)
            d, a = np.abs(at - cells), self.cubic_a
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
            weights = 1 - d if self.mode == "linear" else np.where(d <= 1, near, far)
        return _inside(cells, size), weights.astype(F32)

    def eval(self, x: np.ndarray, target: np.ndarray) -> np.ndarray:
        for axis, wanted in enumerate(target.tolist(), 2):
            cells, weights = self.taps(x.shape[axis], wanted)
            x = (x.take(cells, axis) * weights.reshape(*cells.shape, *[1] * (x.ndim - axis - 1))).sum(axis + 1)
        return x


@dataclass(frozen=True)
class GridSample(Op):
    """(x [N,C,H,W], grid [N,h,w,2]). The grid holds (x, y) from -1 to 1."""

    mode: Literal["nearest", "linear"] = "linear"
    padding: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, x: Value, grid: Value) -> Type:
        require(x.dtype == grid.dtype == F32 and x.rank == grid.rank == 4, "grid sampling needs 4-D floats")
        require(0 not in x.shape[2:], "an empty image has nothing to sample")
        agree("the grid's last size and 2", grid.shape[3], 2)
        return Type(F32, (agree("the batch sizes", x.shape[0], grid.shape[0]), x.shape[1], *grid.shape[1:3]))

    def eval(self, x: np.ndarray, grid: np.ndarray) -> np.ndarray:
        batch = np.arange(len(x))[:, None, None]
        y = np.zeros((*grid.shape[:3], x.shape[1]), F32)
        rows, columns = self._taps(grid[..., 1], x.shape[2]), self._taps(grid[..., 0], x.shape[3])
        for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
            y += x[batch, :, row, column] * (row_weight * column_weight)[..., None]
        return y.transpose(0, 3, 1, 2)

    def _taps(self, grid: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
        low, span = (0.0, size - 1) if self.align_corners else (-0.5, size)
        at = (grid + 1) / 2 * span + low
        if self.padding == "reflection" and span:
            at = span - np.abs((at - low) % (2 * span) - span) + low
        if self.padding != "zeros":
            at = np.clip(at, 0, size - 1)
        first = np.rint(at) if self.mode == "nearest" else np.floor(at)
        taps = (
            [(first, np.ones_like(at))]
            if self.mode == "nearest"
            else [(first, first + 1 - at), (first + 1, at - first)]
        )
        return [(_inside(cell, size), np.where((cell >= 0) & (cell < size), weight, 0)) for cell, weight in taps]
