"""Rounding weights to integers: to int8 with a scale for each output channel, or to any width in blocks."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, I8, ops
from mnnconv.ir.packed import PackedWeights
from mnnconv.schema.weights import Int8Weights

_BATCH = 48
# Blocks are rounded this many weights at a time, which keeps the temporary arrays in the cache.
_CHUNK = 1 << 16
_HQQ_STEPS, _HQQ_NORM, _HQQ_WEIGHT, _HQQ_GROWTH = 20, 0.7, 10.0, 1.01


def to_blocks(
    weights: np.ndarray, block: tuple[int, ...], bits: int, *, asymmetric: bool, hqq: bool = False
) -> PackedWeights:
    """Each block on an even grid that spans it. The blocks must be equal runs of consecutive weights."""
    rows = weights.reshape(-1, math.prod(block))
    integers, scale, offset = np.empty(rows.shape, I8), np.empty(len(rows), F32), np.zeros(len(rows), F32)
    step = max(_CHUNK // rows.shape[1], 1)
    for part in (slice(start, start + step) for start in range(0, len(rows), step)):
        if asymmetric:
            integers[part], scale[part], offset[part] = _asymmetric(rows[part], bits, hqq)
        else:
            integers[part], scale[part] = _symmetric(rows[part], bits)
    grid = ops.Dequantize.count_blocks(weights.shape, block)
    return PackedWeights(integers.reshape(weights.shape), scale.reshape(grid), offset.reshape(grid), block, bits)


def _symmetric(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The integers and the scales."""
    top = (1 << (bits - 1)) - 1
    scale = np.abs(rows).max(1) / np.float32(top)
    return np.rint(rows / np.where(scale > 0, scale, 1)[:, None]).clip(-top, top), scale


def _asymmetric(rows: np.ndarray, bits: int, hqq: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The integers, the scales and the offsets."""
    half, top = 1 << (bits - 1), (1 << bits) - 1
    low = rows.min(1)
    scale = (rows.max(1) - low) / np.float32(top)
    steps = (rows - low[:, None]) / np.where(scale > 0, scale, 1)[:, None]
    shift = _half_quadratic_shift(steps, top) if hqq else np.zeros((len(rows), 1), F32)
    return np.rint(steps + shift).clip(0, top) - half, scale, low + (half - shift[:, 0]) * scale


def _half_quadratic_shift(steps: np.ndarray, top: int) -> np.ndarray:
    """The shift of each row's grid that makes the sum of |error|^0.7 small: half-quadratic quantization (HQQ).

    It alternates between shrinking the errors towards zero, which leaves only the outliers, and the mean shift that
    explains the rest. Each row keeps the best shift that it has seen.
    """
    best = shift = np.zeros((len(steps), 1), steps.dtype)
    least, weight = np.full_like(best, np.inf), _HQQ_WEIGHT
    for _ in range(_HQQ_STEPS):
        error = steps + shift - np.clip(np.rint(steps + shift), 0, top)
        size = np.abs(error) + np.float32(1e-8)
        cost = size**_HQQ_NORM
        total = cost.mean(1, keepdims=True)
        best, least = np.where(total < least, shift, best), np.minimum(total, least)
        outliers = np.sign(error) * np.maximum(size - cost / size / weight, 0)
        shift, weight = shift - (error - outliers).mean(1, keepdims=True), weight * _HQQ_GROWTH
    return best


def scales(rows: np.ndarray, limit: int) -> np.ndarray:
    largest = np.abs(rows).max(1)
    return (np.where(largest > 1e-20, largest, largest.max() or 1) / limit).clip(1e-25).astype(F32)


def nearest(rows: np.ndarray, limit: int) -> Int8Weights:
    scale = scales(rows, limit)
    return Int8Weights(np.rint(rows / scale[:, None]).astype(I8), scale, np.zeros(len(rows), I8))


def round_in_turn(
    exact: np.ndarray, factor: np.ndarray, low: int, high: int, batch: int = _BATCH
) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers from `low` to `high` for `exact` [..., inputs, outputs], and their errors.

    With moments = L D L' and the `factor` L unit lower triangular, errors e cost the sum of
    D_j (e_j + sum_i>j L_ij e_i)^2. So the inputs are taken from the last to the first, each aiming to cancel the sum
    over those before it.
    """
    integers, errors = np.empty_like(exact), np.empty_like(exact)
    least, most = exact.dtype.type(low), exact.dtype.type(high)
    for end in range(exact.shape[-2], 0, -batch):
        start = max(end - batch, 0)
        aims = factor[..., end:, start:end].mT @ errors[..., end:, :]
        aims += exact[..., start:end, :]
        for j in range(end - 1, start - 1, -1):
            aim = aims[..., j - start, :]
            if j + 1 < end:
                aim += (factor[..., None, j + 1 : end, j] @ errors[..., j + 1 : end, :])[..., 0, :]
            rounded = np.rint(aim, out=aim).clip(least, most, out=integers[..., j, :])
            np.subtract(exact[..., j, :], rounded, out=errors[..., j, :])
    return integers, errors
