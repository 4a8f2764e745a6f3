"""The error of an output over one run or many: the relative L2 of its worst part.

One norm over a whole output hides its small parts. A detector's boxes are about 300 and its scores about 1e-4, so all
the scores can be lost at a relative L2 of 1e-6. Each part is therefore measured against its own norm.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mnnconv.metrics import slices
from mnnconv.metrics.moments import APPROXIMATION, Moments
from mnnconv.metrics.parts import Part, Partition, region

_SMALLEST_PEAK = 1e-4
# Each slice takes 56 bytes of sums.
_MOST_SLICES = 1 << 22
# Two float32 steps: a part whose error is below this share of the whole output has cancelled to rounding noise.
_RESOLUTION = 2.0**-22
_LARGEST_RESOLUTION = 1e-3
# A quantization scale is at most this share of the range of the values, or of 1. Wider gaps are just few values.
_COARSEST_SCALE = 1 / 32
# Two correct int8 engines may round an element to neighbouring steps.
_STEPS = 1.5
# Int8's loss is uneven: on one of UltraFace's four levels two correct engines differ by 0.2, and by 0.01 on the whole.
# So in a lossy output, a part whose scale is within this factor of the whole's counts by itself only if it is lost.
_LIKE_SCALE, _LOST = 10, 0.5


@dataclass(frozen=True)
class PartError:
    """`part` is empty for the whole output. `peak_error` is stock's measure: max|error| over max|expected|."""

    part: str
    rel_l2: float
    peak_error: float

    @staticmethod
    def of(part: str, moments: Moments) -> PartError:
        return PartError(part, moments.rel_l2, float(moments.max_error / max(moments.peak, _SMALLEST_PEAK)))


class ErrorMeter:
    """Adds up the runs of one output. `quantized` says that the expected values come from an int8 model too.

    Without `by_slices`, the only parts are those that the graph shows.
    """

    def __init__(self, quantized: bool = False, *, by_slices: bool = True) -> None:
        self._by_slices = by_slices
        self.whole = Moments()
        self._quantized = quantized
        self._parts: dict[Part, Moments] = {}
        self._names: dict[Part, str] = {}
        self._shape: tuple[int, ...] | None = None
        self._slices: dict[int, Moments] = {}  # for each axis whose size has been the same in all runs

    def add(self, actual: np.ndarray, expected: np.ndarray, partition: Partition | None = None) -> None:
        """Expected values that are not finite are left out. A result of another shape counts as all zeros."""
        if not expected.size:
            return
        expected, error = _absolute_error(actual, expected)
        run = Moments.of(expected, error)
        self.whole += run
        allowance = max(APPROXIMATION * min(run.peak, 1), self._step_allowance(expected))
        error *= error > allowance
        if self._by_slices:
            self._add_slices(expected, error)
        if partition and partition.fits(expected.shape):
            for part, mask in partition.masks():
                self._add_part(part, mask, expected, error)

    def worst(self) -> PartError:
        return max(self.errors(), key=lambda error: error.rel_l2)

    def errors(self) -> list[PartError]:
        """Of the whole output, and then of each part whose error is more than rounding."""
        return [PartError.of("", self.whole), *self._part_errors(), *self._slice_errors()]

    def _step_allowance(self, expected: np.ndarray) -> float:
        return _STEPS * _quantization_scale(expected) if self._quantized else 0.0

    def _add_slices(self, expected: np.ndarray, error: np.ndarray) -> None:
        if self._shape is None:
            self._shape = expected.shape
            self._slices = {axis: Moments() for axis, size in enumerate(expected.shape) if 1 < size <= _MOST_SLICES}
        self._slices = {
            axis: moments + Moments.of(expected, error, axis)
            for axis, moments in self._slices.items()
            if expected.ndim == len(self._shape) and expected.shape[axis] == self._shape[axis]
        }

    def _add_part(self, part: Part, mask: np.ndarray, expected: np.ndarray, error: np.ndarray) -> None:
        if part not in self._names:
            tensor = f"(from {part.tensor!r})" if part.tensor else ""
            position = region(mask) or f"input {'.'.join(map(str, part.path))} of its Concat"
            self._names[part] = f"{position} {tensor}".strip()
        selected = np.broadcast_to(mask, expected.shape)
        expected, error = expected[selected], error[selected]
        error[error <= self._step_allowance(expected)] = 0
        self._parts[part] = self._parts.get(part, Moments()) + Moments.of(expected, error)

    def _part_errors(self) -> Iterator[PartError]:
        largest = max(self._parts.values(), key=lambda moments: moments.peak, default=Moments())
        for part, moments in self._parts.items():
            if self._has_own_error(moments, largest):
                yield PartError.of(self._names[part], moments)

    def _has_own_error(self, part: Moments, largest: Moments) -> bool:
        if part.probabilities and part.dense:
            return True
        if part.count < slices.FEW_VALUES or not part.signal:
            return slices.stands_out(part, largest)
        is_lossy = self._quantized or largest.rel_l2 > slices.FLOAT_ACCURACY
        if is_lossy and part.rms * _LIKE_SCALE > self.whole.rms:
            return part.rel_l2 > _LOST
        return part.rms_error > min(_RESOLUTION * self.whole.rms, _LARGEST_RESOLUTION)

    def _slice_errors(self) -> Iterator[PartError]:
        for axis, moments in self._slices.items():
            for mask, band in slices.suspect_bands(moments):
                if band.noise:
                    yield PartError.of(region(mask.reshape([1] * axis + [-1])), band)


def _absolute_error(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The expected values, as floats, and the error of each. That of a NaN is infinite."""
    if actual.shape != expected.shape:
        actual = np.zeros_like(expected)
    actual, expected = np.atleast_1d(actual, expected)
    if expected.dtype not in (np.float32, np.float64):
        expected = expected.astype(float)
    finite = np.isfinite(expected)
    if not finite.all():
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    with np.errstate(over="ignore"):
        error = actual - expected
    np.abs(error, out=error)
    return expected, np.nan_to_num(error, nan=math.inf, posinf=math.inf) if np.isnan(error.max()) else error


def _quantization_scale(values: np.ndarray) -> float:
    """The spacing of the grid that the values lie on; 0 if they lie on none."""
    levels = np.unique(values).astype(float)
    if len(levels) < 2:
        return 0.0
    gaps = np.diff(levels)
    scale = float(gaps.min())
    on_grid = np.allclose(gaps / scale, np.rint(gaps / scale), rtol=1e-3, atol=0)
    return scale if on_grid and scale <= _COARSEST_SCALE * max(levels[-1] - levels[0], 1) else 0.0
