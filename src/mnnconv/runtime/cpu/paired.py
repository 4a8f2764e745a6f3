"""Whether a layer is multiplied by Winograd's fast inner product, which `float/paired.h` explains.

Its rounding error follows the size of all of a row's inputs, and not only of those that an output's weights select. So
it is for dense weights. Filter banks, selections and the like are not, and whole numbers have to stay exact.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from mnnconv.ir import F32
from mnnconv.ir.symbolic import is_symbolic
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.planning.view import View

#: The steps of depth that hold one pair.
GROUP = 3
# A third of the multiplications is saved. With less depth, scaling the results costs that; with fewer columns,
# scaling the inputs.
MIN_DEPTH, MIN_COLUMNS = 64, 64
#: Sums are scaled after each block of depth, so blocks should be long. With fewer rows than this, fetching the weights
#: is the limit, and a block that stays in the first-level cache gains more.
LONG_BLOCK_ROWS = 40
# With fewer rows still, the direct method is faster.
MIN_ROWS = 18

# Weights are dense if, without the eighth of them at each end, they are within this factor of each other in size.
MAX_SPREAD = 256
SAMPLES = 256


def suits(b: Builder, rows: int, w: View) -> bool:
    """For weights [depth, columns]. They must be the whole of a constant.

    The rows have no say if the model's shapes change, or it would keep its weights in two forms.
    """
    machine = b.machine
    if not machine.spare_adders or machine.half or not w.buffer.origin or is_symbolic(w.offset, *w.shape, *w.strides):
        return False
    if b.fixed_shapes and not is_symbolic(rows) and rows < MIN_ROWS:
        return False
    depth, columns = w.shape
    constant = w.buffer.origin.constant
    if depth < MIN_DEPTH or columns < MIN_COLUMNS or constant.dtype != F32:
        return False
    return constant.array.size == w.size and _is_dense(constant.array)


def _is_dense(weights: np.ndarray) -> bool:
    """Judged on a sample, whose step shares no factor with the length of a row or of a column."""
    step = next(n for n in itertools.count(weights.size // SAMPLES) if math.gcd(n, weights.size) == 1)
    sizes = np.abs(weights.flat[::step])
    sizes.sort()
    eighths = sizes[len(sizes) // 8 :: len(sizes) // 8].tolist()[:7]
    return eighths[-1] < MAX_SPREAD * eighths[0] and not all(size.is_integer() for size in eighths)
