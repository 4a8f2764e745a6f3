"""What an error in a matrix costs, as KL divergence of the predictions.

Let g be the gradient, at a matrix's output, of the log-likelihood of tokens sampled from the model. An error E then
costs half the mean of (g E x)^2 over its inputs x. That is taken as half the sum over rows of share * e H e', where H
is the mean of |g|^2 x x'.

Gradients are known for only a few tokens, so H weighs every token's direction alike, except that a text's first token
has a weight of its own. Attention rests on that one, and for the values it often matters more than all others together.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32
from mnnconv.quantize.moments import Moments

_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Sensitivity:
    #: The parts of the mean of |g|^2 |x|^2 that come from first tokens, and from the others.
    first: float
    later: float
    #: Rows of the matrix, each as often as its share says.
    rows: np.ndarray

    @staticmethod
    def of(inputs: np.ndarray, gradients: np.ndarray) -> Sensitivity:
        """Both are [sequences, tokens, channels]."""
        energy = squared_norms(inputs)
        shares = np.einsum("bs,bsi,bsi->i", energy / (energy.max() or 1), gradients, gradients)
        return Sensitivity.from_parts(energy * squared_norms(gradients).astype(float), shares)

    @staticmethod
    def from_parts(costs: np.ndarray, shares: np.ndarray) -> Sensitivity:
        """`costs` [sequences, tokens] are |g|^2 |x|^2, and `shares` are in proportion to those of the rows."""
        sums = shares.cumsum(dtype=float)
        rows = sums.searchsorted((np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * sums[-1])
        return Sensitivity(float(costs[:, 0].sum()) / costs.size, float(costs[:, 1:].sum()) / costs.size, rows)


class Directions:
    """The moments of inputs that are scaled to length 1."""

    def __init__(self, channels: int) -> None:
        self._later = Moments(channels)
        self._first: list[np.ndarray] = []

    @staticmethod
    def of(inputs: np.ndarray) -> Directions:
        directions = Directions(inputs.shape[2])
        directions.add(inputs)
        return directions

    def add(self, inputs: np.ndarray) -> None:
        """[sequences, tokens, channels]."""
        norms = np.sqrt(squared_norms(inputs))[..., None] + F32.type(1e-20)
        self._first.append(inputs[:, 0] / norms[:, 0])
        self._later.add((inputs[:, 1:] / norms[:, 1:]).reshape(-1, inputs.shape[2]))

    def hessian(self, sensitivity: Sensitivity) -> np.ndarray:
        """H, as a new array."""
        first = np.concatenate(self._first)
        first *= (sensitivity.first / len(first)) ** 0.5
        hessian = self._later.estimate()
        hessian *= sensitivity.later
        hessian += first.T @ first
        return hessian


def squared_norms(x: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", x, x)
