"""Weights to integers, with a scale for each output channel."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, I8
from mnnconv.schema.weights import Int8Weights

# Errors are traded within runs of this many inputs. Time and memory grow with its square.
_SPAN = 1152
_BATCH = 48
_DAMPING = 0.01
_SHRINKAGE = 0.25


def scales(rows: np.ndarray, limit: int) -> np.ndarray:
    largest = np.abs(rows).max(1)
    return (np.where(largest > 1e-20, largest, largest.max() or 1) / limit).clip(1e-25).astype(F32)


def nearest(rows: np.ndarray, limit: int) -> Int8Weights:
    scale = scales(rows, limit)
    return Int8Weights(np.rint(rows / scale[:, None]).astype(I8), scale, np.zeros(len(rows), I8))


def compensated(weights: np.ndarray, inputs: np.ndarray, limit: int, *, centred: bool = False) -> Int8Weights:
    """Round `weights` [groups, outputs, k] so that their products with `inputs` [groups, n, k] change little.

    Each column's rounding error is made up for by the columns not yet rounded, as far as their inputs are correlated
    with its own (GPTQ). If `centred`, the mean of the change does not count.
    """
    groups, outputs, count = weights.shape
    scale = scales(weights.reshape(-1, count), limit)
    steps = weights / scale.reshape(groups, outputs, 1)
    for span in np.array_split(np.arange(count), -(-count // _SPAN)):
        part = slice(span[0], span[-1] + 1)
        steps[..., part] = _round_in_turn(steps[..., part], _moments(inputs[..., part], centred), limit)
    return Int8Weights(steps.reshape(-1, count).astype(I8), scale, np.zeros(len(scale), I8))


def _moments(inputs: np.ndarray, centred: bool) -> np.ndarray:
    """Second moments, pulled towards independence; more so where there are few rows to tell correlations from."""
    _, rows, count = inputs.shape
    largest = np.maximum(inputs.max((1, 2), keepdims=True), -inputs.min((1, 2), keepdims=True))
    inputs = inputs / (largest + np.float32(1e-30))
    if centred:
        inputs -= inputs.mean(1, keepdims=True, dtype=float).astype(F32)
    moments = (inputs.mT @ inputs).astype(np.float64)
    diagonal = np.einsum("gii->gi", moments)
    diagonal += diagonal * (count / rows) * _SHRINKAGE + _DAMPING * diagonal.mean(1, keepdims=True) + 1e-12
    return moments


def _round_in_turn(steps: np.ndarray, moments: np.ndarray, limit: int) -> np.ndarray:
    """With moments = L D L' and L unit lower triangular, errors e cost the sum of D_j (e_j + sum_i>j L_ij e_i)^2.

    So the columns are rounded from the last to the first, each aiming to cancel the sum over those before it.
    """
    factor = np.linalg.cholesky(moments)
    factor = (factor / np.einsum("gii->gi", factor)[:, None, :]).astype(F32)
    exact = np.ascontiguousarray(steps.mT)
    integers, errors = np.empty_like(exact), np.empty_like(exact)
    for end in range(exact.shape[1], 0, -_BATCH):
        start = max(end - _BATCH, 0)
        aims = exact[:, start:end] + factor[:, end:, start:end].mT @ errors[:, end:]
        for j in range(end - 1, start - 1, -1):
            aim = aims[:, j - start] + (factor[:, None, j + 1 : end, j] @ errors[:, j + 1 : end])[:, 0]
            integers[:, j] = np.rint(aim).clip(-limit, limit)
            errors[:, j] = exact[:, j] - integers[:, j]
    return integers.mT
