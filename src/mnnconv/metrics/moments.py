"""Sums over some elements of an output, from which their scale and their error follow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

#: Frameworks compute a sigmoid or a softmax to about this, absolutely.
APPROXIMATION = 5e-7


@dataclass(frozen=True)
class Moments:
    """Each field is a number, or a vector with a number for each slice along an axis."""

    count: Any = 0
    nonzero: Any = 0  # how many expected values are not zero
    low: Any = math.inf  # the range of the expected values
    high: Any = -math.inf
    signal: Any = 0.0  # the sum of their squares
    noise: Any = 0.0  # the sum of the squared errors
    max_error: Any = 0.0

    @staticmethod
    def of(expected: np.ndarray, error: np.ndarray, axis: int | None = None) -> Moments:
        """`error` is absolute, and neither array is empty. With `axis`, the moments of each slice along it."""
        every = list(range(expected.ndim))
        kept = [] if axis is None else [axis]
        summed = tuple(other for other in every if other != axis)
        low = expected.min(summed)
        return Moments(
            count=np.full(low.shape, expected.size // low.size),
            nonzero=np.count_nonzero(expected, summed),
            low=low.astype(float),
            high=expected.max(summed).astype(float),
            signal=np.einsum(expected, every, expected, every, kept, dtype=float),
            noise=np.einsum(error, every, error, every, kept, dtype=float),
            max_error=error.max(summed).astype(float),
        )

    def __add__(self, other: Moments) -> Moments:
        if not np.any(self.count):
            return other
        return Moments(
            count=self.count + other.count,
            nonzero=self.nonzero + other.nonzero,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            signal=self.signal + other.signal,
            noise=self.noise + other.noise,
            max_error=np.maximum(self.max_error, other.max_error),
        )

    def pooled(self, slices: np.ndarray) -> Moments:
        """Of the slices that a mask selects, taken together."""
        slices = np.flatnonzero(slices)
        return Moments(
            count=self.count[slices].sum(),
            nonzero=self.nonzero[slices].sum(),
            low=self.low[slices].min(),
            high=self.high[slices].max(),
            signal=self.signal[slices].sum(),
            noise=self.noise[slices].sum(),
            max_error=self.max_error[slices].max(),
        )

    @property
    def peak(self) -> Any:
        """The largest magnitude that is expected."""
        return np.maximum(np.maximum(self.high, -self.low), 0)

    @property
    def rms(self) -> float:
        return math.sqrt(self.signal / max(self.count, 1))

    @property
    def rms_error(self) -> float:
        return math.sqrt(self.noise / max(self.count, 1))

    @property
    def rel_l2(self) -> float:
        """Against all zeros no error is relative to anything, so the root mean square stands in."""
        return math.sqrt(self.noise / self.signal) if self.signal else self.rms_error

    @property
    def dense(self) -> bool:
        """Unlike a dead channel, or one that a ReLU seldom lets through."""
        return bool(self.nonzero > 0.75 * self.count)

    @property
    def probabilities(self) -> bool:
        return bool(self.low >= -APPROXIMATION and self.high <= 1 + APPROXIMATION)
