"""The parts of an output, as its numbers show them: bands of slices along an axis that are of like scale.

A band that a wide gap separates from the larger ones is a quantity of its own, as scores are beside boxes. Any other
band may be small by chance: the tail of a softmax, a dead channel, a logit near zero. Such a band shares the errors of
the larger values, and those are no fault of its own.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mnnconv.metrics.moments import Moments

# A band ends where the next slice's peak is `_GAP` times smaller, or `_SPAN` times smaller than the band's first.
_GAP, _SPAN = 16, 100
_MAX_BANDS = 6
#: Fewer values than this can all be small by chance.
FEW_VALUES = 8

# What float32 kernels leave in a value that should cancel to zero, over the largest value.
_CANCELLATION = 2e-6
# A larger error is not rounding, however large the other values are: they may be a mask of -1e9.
_LARGEST_ROUNDING = 1e-2
#: Float32 keeps a whole model within this relative L2; int8 and float16 do not.
FLOAT_ACCURACY = 1e-4
# Errors that have one cause differ between slices by up to this factor.
_SCATTER = 4


def suspect_bands(slices: Moments) -> Iterator[tuple[np.ndarray, Moments]]:
    """The mask and the moments of each small band whose error the larger values do not explain."""
    larger = None  # the last band that was a quantity of its own
    for mask, after_gap in _bands(slices.peak):
        band = slices.pooled(mask)
        if larger is None:
            larger = band
            continue
        is_tail = larger.probabilities and band.probabilities
        if after_gap and band.dense and slices.count[0] >= FEW_VALUES and not is_tail:
            if band.probabilities or band.rms_error > _shared_rounding(larger):
                yield mask, band
            larger = band
        elif stands_out(band, larger):
            yield mask, band


def stands_out(small: Moments, larger: Moments) -> bool:
    """Whether values that may be small by chance have an error of their own. Beside lossy ones, that cannot be told."""
    return larger.rel_l2 <= FLOAT_ACCURACY and small.rms_error > max(
        _SCATTER * larger.rms_error, _shared_rounding(larger)
    )


def _shared_rounding(larger: Moments) -> float:
    """The error that float32 rounding of the larger values may leave in the smaller ones."""
    measured = min(_SCATTER * larger.rms_error, FLOAT_ACCURACY * larger.rms)
    return max(measured, min(_CANCELLATION * larger.peak, _LARGEST_ROUNDING))


def _bands(peaks: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """From the largest down: the mask of each band's slices, and whether a gap comes before it."""
    remaining = np.sort(peaks)[::-1]
    after_gap = False
    for number in range(1, _MAX_BANDS + 1):
        gaps = remaining[1:] * _GAP < remaining[:-1]
        ends = np.flatnonzero(gaps | (remaining[1:] * _SPAN < remaining[0]))
        if not ends.size or number == _MAX_BANDS:
            yield peaks <= remaining[0], after_gap
            return
        last = ends[0]
        yield (peaks <= remaining[0]) & (peaks >= remaining[last]), after_gap
        remaining, after_gap = remaining[last + 1 :], bool(gaps[last])
