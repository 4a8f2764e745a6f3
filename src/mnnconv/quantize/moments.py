"""The second moments of a layer's inputs, which say what an error in its weights costs.

With the moments H, a row of weights that is off by e changes its output by e H e' in the mean square.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32

# Correlations in few rows are partly chance. They are trusted by half when there are this many rows for each input.
_SHRINKAGE = 3.0
# Each variance grows by this share of the median, for inputs that the rows hardly used.
_DAMPING = 0.1
# This share of the diagonal keeps the factorization stable in float32.
_STABILITY = 1e-3
_PANEL = 64
# For plain rounding, 0.25 would be best. Compensation and the fitted grids already spare the strongest inputs, so less
# is better: on SmolLM2, 0.1 leaves a tenth less error than 0.2.
_BALANCE = 0.1


class Moments:
    """Sums over the rows seen so far. `shape` is that of a row: the inputs, after any axes of separate groups."""

    def __init__(self, *shape: int) -> None:
        self._products, self._sums, self._rows = np.zeros((*shape, shape[-1]), F32), np.zeros(shape), 0

    def add(self, rows: np.ndarray) -> None:
        """[..., rows, inputs]"""
        self._products += rows.mT @ rows
        self._sums += np.ones(rows.shape[-2], F32) @ rows
        self._rows += rows.shape[-2]

    def mean(self) -> np.ndarray:
        return self._sums / self._rows

    def variance(self) -> np.ndarray:
        return np.maximum(_diagonal(self._products) / self._rows - self.mean() ** 2, 0)

    def estimate(self, *, centred: bool = False) -> np.ndarray:
        """The moments to expect of other data, as a new array. If `centred`, they are those about the mean."""
        mean, variance = self.mean(), self.variance()
        trust = self._rows / (self._rows + _SHRINKAGE * mean.shape[-1])
        moments = self._products * F32.type(trust / self._rows)
        if centred:
            scaled = (mean * trust**0.5).astype(F32)
            moments -= scaled[..., None] * scaled[..., None, :]
        _diagonal(moments)[...] += (1 - trust) * variance + trust * _DAMPING * np.median(variance, -1, keepdims=True)
        return moments


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    """A view that can be written."""
    return np.einsum("...ii->...i", matrices)


def balancing_scales(activations: np.ndarray, weights: np.ndarray, balance: float = _BALANCE) -> np.ndarray:
    """Factors for the columns of weights whose inputs are divided alike, so that strong inputs get finer steps.

    Both are mean squares, [matrices, inputs], of matrices that read the same inputs. With factors s, a matrix's error
    is about sum(weights * s^2) * sum(activations / s^2). The median factor is 1.
    """
    activations, weights = activations.astype(float), weights.astype(float)
    upward, downward = weights.sum(1) @ activations, activations.sum(1) @ weights
    scales = (_positive(upward) / _positive(downward)) ** balance
    return (scales / np.median(scales)).astype(F32)


def _positive(squares: np.ndarray) -> np.ndarray:
    largest = squares.max(-1, keepdims=True)
    return np.where(largest > 0, np.maximum(squares, 0) + 1e-9 * largest, 1)


@dataclass(frozen=True)
class Factors:
    """moments[order][:, order] = lower @ diag(pivots) @ lower.T, and `lower` has ones on its diagonal.

    The order keeps each block of inputs together. Strong blocks, and the strong inputs of each, come last: they are
    rounded first, while most inputs are left to make up for their errors. Leading axes are separate groups.
    """

    block: int
    order: np.ndarray
    lower: np.ndarray
    pivots: np.ndarray

    @staticmethod
    def of(moments: np.ndarray, block: int) -> Factors:
        diagonal = _positive(_diagonal(moments).astype(float))
        inputs = diagonal.shape[-1]
        blocks = diagonal.reshape(*diagonal.shape[:-1], -1, block)
        within, ranks = blocks.argsort(-1) + np.arange(0, inputs, block)[:, None], np.log(blocks).mean(-1).argsort(-1)
        order = np.take_along_axis(within, ranks[..., None], -2).reshape(diagonal.shape)
        roots = np.sqrt(np.take_along_axis(diagonal, order, -1)).astype(F32)
        lower = np.empty_like(moments)
        groups = np.indices((*order.shape[:-1], 1, 1), sparse=True)[:-2]
        for rows in (slice(start, start + _PANEL) for start in range(0, inputs, _PANEL)):
            ordered = moments[*groups, order[..., rows, None], order[..., None, :]]
            lower[..., rows, :] = ordered / (roots[..., rows, None] * roots[..., None, :])
        _diagonal(lower)[...] = 1 + _STABILITY
        _cholesky(lower)
        lower *= roots[..., None]
        pivots = _diagonal(lower).copy()
        lower /= pivots[..., None, :]
        return Factors(block, order, lower, pivots**2)

    def of_group(self, index: int) -> Factors:
        return Factors(self.block, self.order[index], self.lower[index], self.pivots[index])


def _cholesky(matrix: np.ndarray) -> None:
    """In place. NumPy's own works on float64 copies, which for a wide layer are gigabytes."""
    for start in range(0, matrix.shape[-1], _PANEL):
        end = start + _PANEL
        panel = matrix[..., start:, start:end] - matrix[..., start:, :start] @ matrix[..., start:end, :start].mT
        corner = np.linalg.cholesky(panel[..., :_PANEL, :])
        matrix[..., start:end, start:end], matrix[..., start:end, end:] = corner, 0
        if end < matrix.shape[-1]:
            matrix[..., end:, start:end] = panel[..., _PANEL:, :] @ np.linalg.inv(corner).mT
