"""How far an inner tensor is from the one expected."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mnnconv.metrics.meter import ErrorMeter
from mnnconv.metrics.parts import Partition


@dataclass(frozen=True, order=True)
class Distance:
    """`rel_l2` is that of the worst `part`. Both figures are infinite if the shapes differ, or only ours is NaN."""

    rel_l2: float = math.inf
    max_error: float = math.inf
    part: str = ""

    @staticmethod
    def between(ours: np.ndarray | None, theirs: np.ndarray | None, partition: Partition | None = None) -> Distance:
        """An inner tensor may hold NaNs that are masked later, and either kind of largest number in a mask."""
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return Distance()
        if np.array_equal(ours, theirs):
            return Distance(0.0, 0.0)
        if not (np.isfinite(theirs).all() and np.isfinite(ours).all()):
            ours, theirs = np.nan_to_num(ours, nan=np.nan), np.nan_to_num(theirs, nan=np.nan)
        meter = ErrorMeter()
        meter.add(ours, theirs, partition)
        worst = meter.worst()
        return (
            Distance(worst.rel_l2, float(meter.whole.max_error), worst.part) if worst.rel_l2 < math.inf else Distance()
        )

    @property
    def figure(self) -> float | None:
        """The relative L2 as a report has it."""
        return self.rel_l2 if math.isfinite(self.rel_l2) else None
