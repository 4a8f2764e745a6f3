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
    """Sums over the rows seen so far."""

    def __init__(self, inputs: int) -> None:
        self._products, self._sums, self._rows = np.zeros((inputs, inputs), F32), np.zeros(inputs), 0

    def add(self, rows: np.ndarray) -> None:
        self._products += rows.T @ rows
        self._sums += rows.sum(0)
        self._rows += len(rows)

    def estimate(self) -> np.ndarray:
        """The moments to expect of other data, as a new array."""
        variance = np.maximum(self._products.diagonal() / self._rows - (self._sums / self._rows) ** 2, 0)
        trust = self._rows / (self._rows + _SHRINKAGE * len(variance))
        moments = self._products * F32.type(trust / self._rows)
        diagonal = np.einsum("ii->i", moments)
        diagonal += (1 - trust) * variance + trust * _DAMPING * np.median(variance)
        return moments


def balancing_scales(activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Factors for the columns of weights whose inputs are divided alike, so that strong inputs get finer steps.

    Both are mean squares, [matrices, inputs], of matrices that read the same inputs. With factors s, a matrix's error
    is about sum(weights * s^2) * sum(activations / s^2). The median factor is 1.
    """
    activations, weights = activations.astype(float), weights.astype(float)
    upward, downward = weights.sum(1) @ activations, activations.sum(1) @ weights
    scales = (_positive(upward) / _positive(downward)) ** _BALANCE
    return (scales / np.median(scales)).astype(F32)


def _positive(squares: np.ndarray) -> np.ndarray:
    return squares + 1e-9 * squares.max() if squares.any() else np.ones_like(squares)


@dataclass(frozen=True)
class Factors:
    """moments[order][:, order] = lower @ diag(pivots) @ lower.T, and `lower` has ones on its diagonal.

    The order keeps each block of inputs together. Strong blocks, and the strong inputs of each, come last: they are
    rounded first, while most inputs are left to make up for their errors.
    """

    block: int
    order: np.ndarray
    lower: np.ndarray
    pivots: np.ndarray

    @staticmethod
    def of(moments: np.ndarray, block: int) -> Factors:
        diagonal = _positive(moments.diagonal().astype(float))
        blocks, starts = diagonal.reshape(-1, block), np.arange(0, len(diagonal), block)
        order = (blocks.argsort(1) + starts[:, None])[np.log(blocks).mean(1).argsort()].ravel()
        roots = np.sqrt(diagonal[order]).astype(F32)
        lower = np.empty_like(moments)
        for row, source in enumerate(order):
            lower[row] = moments[source, order] / (roots * roots[row])
        np.fill_diagonal(lower, 1 + _STABILITY)
        _cholesky(lower)
        lower *= roots[:, None]
        pivots = lower.diagonal().copy()
        lower /= pivots
        return Factors(block, order, lower, pivots**2)


def _cholesky(matrix: np.ndarray) -> None:
    """In place. NumPy's own works on float64 copies, which for a wide layer are gigabytes."""
    for start in range(0, len(matrix), _PANEL):
        end = start + _PANEL
        panel = matrix[start:, start:end] - matrix[start:, :start] @ matrix[start:end, :start].T
        corner = np.linalg.cholesky(panel[:_PANEL])
        matrix[start:end, start:end], matrix[start:end, end:] = corner, 0
        matrix[end:, start:end] = panel[_PANEL:] @ np.linalg.inv(corner).T
