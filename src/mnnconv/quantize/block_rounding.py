"""Compensated rounding (GPTQ) to blocks of integers, each with a searched scale and offset.

The blocks of a row are rounded in turn. Each aims at the weights that best make up for the errors so far, is rounded
on several grids, and keeps the one that changes the layer's output least. So a grid is judged by the error that is
left after compensation, and after its scale and offset are fitted to the integers by least squares.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mnnconv.ir import F32, I8
from mnnconv.ir.packed import PackedWeights
from mnnconv.quantize.moments import Factors
from mnnconv.quantize.rounding import round_in_turn

# How far the two ends of a grid are moved into the block's range, as shares of the most that is tried. The points
# are a low-discrepancy sequence, so the first few also cover the square.
_INSETS = ((0.4 + np.arange(12)[:, None] * np.array([0.7548777, 0.5698403])) % 1).astype(F32)
# Each grid costs time in proportion to the block's size. At 8 bits a better grid gains nothing that shows.
_MAX_SEARCHED_BLOCK, _MAX_SEARCHED_BITS = 256, 6
# Rows times grids that are rounded together, which keeps a block's arrays in the cache.
_LANES = 4096
_BATCH = 8
# The error on the best grid, over that on the grid which spans the block.
_SEARCH_GAIN = 0.83
_LEAST_SCALE = np.finfo(np.float16).smallest_subnormal.astype(F32)


class _Block(NamedTuple):
    inputs: slice
    #: Times the errors of the inputs after this block: the change of its weights that best makes up for them.
    response: np.ndarray
    lower: np.ndarray
    #: Errors e of this block cost |metric @ e|^2.
    metric: np.ndarray


def compensated_blocks(weights: np.ndarray, factors: Factors, bits: int, scales: np.ndarray) -> PackedWeights:
    """Round `weights * scales`, which is [outputs, inputs], to blocks whose scales and offsets are exact in float16.

    `factors` are those of the inputs that the scaled weights meet.
    """
    (outputs, inputs), size, order = weights.shape, factors.block, factors.order
    blocks = [_block(factors, slice(start, start + size)) for start in range(0, inputs, size)]
    insets = _insets(size, bits)
    integers = np.empty(weights.shape, I8)
    scale, offset = np.empty((2, outputs, len(blocks)), F32)
    step = math.ceil(outputs / math.ceil(outputs * max(len(insets), 4) / _LANES))
    for rows in (slice(start, start + step) for start in range(0, outputs, step)):
        exact = (weights[rows] * scales).T[order]
        errors = np.empty_like(exact)
        for block in reversed(blocks):
            own, place = block.inputs, order[block.inputs.start] // size
            aims = exact[own] + block.response @ errors[own.stop :]
            whole, scale[rows, place], offset[rows, place] = _best_grid(aims, block, bits, insets)
            errors[own] = exact[own] - (whole * scale[rows, place] + offset[rows, place])
            integers[rows, order[own]] = whole.T
    return PackedWeights(integers, scale, offset, (1, size), bits, half_scales=True)


def expected_error(weights: np.ndarray, factors: Factors, bits: int, block: int) -> float:
    """The mean square by which `compensated_blocks` would change an output, for blocks of any size.

    A fitted grid all but meets the weight of the strongest input, so that one does not count.
    """
    pivots = np.sort(factors.pivots[np.argsort(factors.order)].reshape(-1, block))[:, :-1].sum(1, dtype=float)
    steps = np.ptp(weights.reshape(len(weights), -1, block), axis=2).astype(float) / ((1 << bits) - 1)
    return _SEARCH_GAIN * float((steps**2 @ pivots).mean() / 12)


def _block(factors: Factors, inputs: slice) -> _Block:
    lower, coupling = factors.lower[inputs, inputs], factors.lower[inputs.stop :, inputs].T
    response = np.linalg.inv(lower.T) @ coupling if coupling.size else coupling
    pivots = factors.pivots[inputs]
    return _Block(inputs, response, lower, (lower * np.sqrt(pivots / pivots.max())).T)


def _insets(block: int, bits: int) -> np.ndarray:
    """[grids, 2], in steps."""
    if bits > _MAX_SEARCHED_BITS:
        return np.zeros((1, 2), F32)
    insets = _INSETS if block <= _MAX_SEARCHED_BLOCK else _INSETS[:3]
    return insets * F32.type(most_inset(block, 1 << bits))


def most_inset(block: int, levels: int) -> float:
    """The steps that a grid's end may move in. The larger a block, the more it pays to clip the largest."""
    return min(0.25 * math.log2(max(block, 16) / 6), levels / 8)


def _best_grid(aims: np.ndarray, block: _Block, bits: int, insets: np.ndarray) -> tuple[np.ndarray, ...]:
    """The integers [inputs, rows] for `aims`, with a scale and an offset for each row."""
    (inputs, rows), half, top = aims.shape, 1 << (bits - 1), (1 << bits) - 1
    low, high = aims.min(0), aims.max(0)
    step = (high - low) / top
    low, high = low + insets[:, :1] * step, high - insets[:, 1:] * step
    scale = np.maximum(_half((high - low) / top), _LEAST_SCALE)
    offset = (low + high + scale) / 2
    steps = aims[:, None] - offset
    steps /= scale
    whole, errors = round_in_turn(steps.reshape(inputs, -1), block.lower, -half, half - 1, _BATCH)
    scale, offset, cost = _refitted(whole, errors, block.metric, scale.ravel(), offset.ravel())
    best = cost.reshape(-1, rows).argmin(0) * rows + np.arange(rows)
    return whole[:, best], scale[best], _half(offset[best])


def _refitted(
    whole: np.ndarray, errors: np.ndarray, metric: np.ndarray, scale: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The scales and offsets that suit these integers best, and the cost that is left.

    In steps, this fits errors = stretch * whole + shift. Taking the means out first leaves one unknown.
    """
    ones = metric.sum(1)
    mean = ones @ metric / (ones @ ones)
    centred = metric - np.outer(ones, mean)
    x, y = centred @ whole, centred @ errors
    xx, xy, yy = (np.einsum("ij,ij->j", a, b) for a, b in ((x, x), (x, y), (y, y)))
    # The small term leaves the scale alone where the integers are all equal.
    fitted = np.maximum(_half(scale * (1 + xy / (xx + 1e-6 * (ones @ ones)))), _LEAST_SCALE)
    stretch = fitted / scale - 1
    shift = mean @ errors - stretch * (mean @ whole)
    return fitted, offset + shift * scale, (yy - 2 * stretch * xy + stretch**2 * xx) * scale**2


def _half(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.float16).astype(F32)
