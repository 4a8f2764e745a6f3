"""The optimal brain surgeon: what a layer loses with some inputs, once the others stand in for them.

Let P be the inverse of the inputs' covariance, and W the weights, with a row for each output and tap. The inputs S are
best predicted from the others by -inv(P[S,S]) P[S,:], and the mean squared error that remains in the layer's result is
trace(inv(P[S,S]) G[S,S]), where G = W'W. Without S, the others have the Schur complement of P.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, Node, ops
from mnnconv.passes.channels.removal import Parameters, parameters_of
from mnnconv.passes.channels.tracing import weight_axes
from mnnconv.quantize.pruning.covariance import Covariance

# The whole matrices are brought up to date this many times. In between, only the likeliest units' entries are.
_ROUNDS = 16


class Reader:
    """A layer, with the unit of each of its inputs."""

    def __init__(self, layer: Node, units: np.ndarray, covariance: Covariance) -> None:
        self.layer, self.units, self._mean = layer, units, covariance.mean
        self._is_diagonal, estimate = covariance.is_diagonal, covariance.estimate()
        self._precision = 1 / estimate if self._is_diagonal else np.linalg.inv(estimate).astype(F32)
        variances = estimate if self._is_diagonal else estimate.diagonal()
        #: About the variance of the result, of which errors are shares.
        self._power = float(np.square(self._matrix()).sum(0) @ variances) or 1.0

    def _matrix(self) -> np.ndarray:
        w = np.moveaxis(parameters_of(self.layer)[0], weight_axes(self.layer), (0, -1))
        return w.reshape(-1, w.shape[-1])

    def errors(self, units: np.ndarray) -> _Errors:
        """For the ascending `units` of a group."""
        columns = np.flatnonzero(np.isin(self.units, units))
        columns = columns[np.argsort(self.units[columns], kind="stable")]
        w, width = self._matrix()[:, columns], len(columns) // len(units)
        if self._is_diagonal:
            errors = np.square(w).sum(0) / self._precision[columns] / self._power
            return _Independent(errors.reshape(-1, width).sum(1))
        return _Correlated(
            self._precision[np.ix_(columns, columns)].astype(float), (w.T @ w) / np.float64(self._power), width
        )

    def without(self, removed: np.ndarray) -> Parameters:
        """The layer's parameters with zeros for the units that the mask marks, and the rest making up for them."""
        (w, bias), lost = parameters_of(self.layer), np.flatnonzero(removed[self.units])
        matrix = self._matrix()
        change = np.zeros_like(matrix)
        if not self._is_diagonal:
            rows = self._precision[lost]
            change = matrix[:, lost] @ np.linalg.solve(rows[:, lost], rows)
        change[:, lost] = matrix[:, lost]
        shift = (change @ self._mean).reshape(len(bias), -1).sum(1)
        if isinstance(self.layer.op, ops.ConvTranspose):  # only some of the taps reach each place
            shift /= math.prod(self.layer.op.strides)
        moved = np.moveaxis(w, weight_axes(self.layer), (0, -1))
        fitted = np.moveaxis(moved - change.reshape(moved.shape), (0, -1), weight_axes(self.layer))
        return np.ascontiguousarray(fitted), (bias + shift).astype(F32)


@dataclass(frozen=True)
class _Independent:
    each: np.ndarray

    def only(self, units: np.ndarray) -> _Independent:
        return _Independent(self.each[units])

    def after(self, units: np.ndarray) -> _Independent:
        return _Independent(np.delete(self.each, units))


@dataclass(frozen=True)
class _Correlated:
    """P and G, with `width` neighbouring rows and columns for each unit."""

    precision: np.ndarray
    gram: np.ndarray
    width: int

    @property
    def _columns(self) -> np.ndarray:
        return np.arange(len(self.gram)).reshape(-1, self.width)

    @property
    def each(self) -> np.ndarray:
        """The error of removing each unit alone."""
        blocks = self._columns[:, :, None], self._columns[:, None, :]
        return np.einsum("uii->u", np.linalg.solve(self.precision[blocks], self.gram[blocks]))

    def only(self, units: np.ndarray) -> _Correlated:
        """The same errors for these units, while all others stay."""
        block = np.ix_(*[self._columns[units].ravel()] * 2)
        return _Correlated(self.precision[block], self.gram[block], self.width)

    def after(self, units: np.ndarray) -> _Correlated:
        """The errors of the other units, once these are gone."""
        lost, kept = self._columns[units].ravel(), np.delete(self._columns, units, 0).ravel()
        corner, side, rest = np.ix_(lost, lost), np.ix_(lost, kept), np.ix_(kept, kept)
        transfer = np.linalg.solve(self.precision[corner], self.precision[side])
        cross = self.gram[side] - self.gram[corner] @ transfer / 2
        gram = self.gram[rest] - np.vstack([transfer, cross]).T @ np.vstack([cross, transfer])
        return _Correlated(self.precision[rest] - self.precision[side].T @ transfer, gram, self.width)


_Errors = _Independent | _Correlated


def rank(units: np.ndarray, readers: Sequence[Reader]) -> tuple[np.ndarray, np.ndarray]:
    """The units of a group in the order in which to remove them, and the readers' error after each removal."""
    states = [reader.errors(units) for reader in readers] or [_Independent(np.zeros(len(units)))]
    batch = math.ceil(len(units) / _ROUNDS)
    order, errors = [], []
    while len(units):
        likeliest = np.argsort(_summed(states), kind="stable")[: 2 * batch]
        few, chosen = [state.only(likeliest) for state in states], []
        for _ in range(min(batch, len(units))):
            each = _summed(few)
            best = each.argmin(0, keepdims=True)
            chosen.append(likeliest[best[0]])
            errors.append(max(each.min(), 0))
            few, likeliest = [state.after(best) for state in few], np.delete(likeliest, best)
        order += units[chosen].tolist()
        states, units = [state.after(np.array(chosen)) for state in states], np.delete(units, chosen)
    return np.array(order), np.cumsum(errors)


def _summed(states: Sequence[_Errors]) -> np.ndarray:
    return np.sum([state.each for state in states], 0)
