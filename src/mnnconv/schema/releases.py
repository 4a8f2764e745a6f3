"""Releases of MNN, and those from which it has a feature that a file may use.

Stock never checks a file's version: an older release crashes on what it lacks, or ignores it. The releases here are
the first tags whose source has the feature or the fix.
"""

from __future__ import annotations

from typing import NamedTuple


class Release(NamedTuple):
    major: int
    minor: int = 0
    patch: int = 0

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


#: The oldest release that files are written for and tested in.
OLDEST = Release(3, 0, 0)

SILU = Release(3, 0, 1)
#: The low-memory mode rounds each token with a scale of its own. In 3.0.0 they share one; 3.1 is untried.
SCALE_FOR_EACH_TOKEN = Release(3, 2, 0)
#: A GRU without `linear_before_reset` finds its recurrent bias.
GRU_BIAS = Release(3, 2, 2)
#: Reverse forgets the copies that it planned for earlier shapes.
RESIZED_REVERSE = Release(3, 2, 3)
#: Int8 convolutions take weights with a zero point.
WEIGHT_ZERO_POINTS = Release(3, 2, 4)
#: Packed weights can have float16 scales.
FLOAT16_SCALES = Release(3, 6, 0)
#: A sum or a product over one empty axis sets all its results, not only the first.
EMPTY_REDUCTIONS = Release(3, 4, 0)
#: Int8 convolutions need no `symmetricQuan`.
OPTIONAL_SYMMETRIC_QUAN = Release(3, 2, 4)
