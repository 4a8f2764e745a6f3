"""Ridge regression, with a strength that is chosen on other samples: a layer may have more inputs than rows."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, ops

# What is added to each input's sum of squares, in rows for each input. The strongest is tried first.
_STRENGTHS = (30.0, 3.0, 0.3, 0.03)
# Errors that the clip hides count as zeros, which makes the fit too timid. So multiples of it are tried too.
_STEPS = (1.0, 1.5, 2.5)
_FOLDS = 5
# Each variance grows by this share of their mean, for inputs that the rows hardly used.
_DAMPING = 0.1
# The equations take memory by the square of their number, which is that of the inputs or of the rows.
_MAX_EQUATIONS = 6144


def correction(
    x: np.ndarray, given: np.ndarray, wanted: np.ndarray, clip: ops.Clip, samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(w, b) that bring clip(given + x @ w + b) near to clip(wanted); zeros if no fit helps on other samples.

    `samples` numbers the sample of each row.
    """
    wanted = clip.eval(wanted)
    hidden = clip.eval(given) == wanted
    errors = np.where(hidden, F32.type(0), wanted - given)
    held = samples % _FOLDS == 0 if samples.any() else np.arange(len(x)) % _FOLDS == 0
    x_held, given, wanted = x[held], given[held], wanted[held]

    def loss(change: np.ndarray | float) -> float:
        return float(np.square(clip.eval(given + change) - wanted).sum(dtype=float))

    best, least = None, loss(0)
    if not held.all():
        trial = _Ridge(x[~held], errors[~held])
        for strength in _STRENGTHS:
            w, b = trial.solve(strength)
            change = x_held @ w + b
            error, step = min((loss(step * change), step) for step in _STEPS)
            if not error < least:
                break
            best, least = (strength, step), error
    if best is None:
        return np.zeros((x.shape[1], errors.shape[1]), F32), np.zeros(errors.shape[1], F32)
    w, b = _Ridge(x, errors).solve(best[0])
    return w * best[1], b * best[1]


class _Ridge:
    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        if min(x.shape) > _MAX_EQUATIONS:
            x, y = x[:_MAX_EQUATIONS], y[:_MAX_EQUATIONS]
        self._x_mean, self._y_mean = x.mean(0), y.mean(0)
        x, y = x - self._x_mean, y - self._y_mean
        variances = np.einsum("ij,ij->j", x, x) / len(x)
        self._scales = np.sqrt(variances + (_DAMPING * variances.mean() or F32.type(1)))
        x /= self._scales
        # With fewer rows than inputs, the same solution comes from an equation for each row.
        self._rows = x if len(x) < x.shape[1] else None
        self._gram, self._right = (x.T @ x, x.T @ y) if self._rows is None else (x @ x.T, y)

    def solve(self, strength: float) -> tuple[np.ndarray, np.ndarray]:
        matrix = self._gram.copy()
        np.einsum("ii->i", matrix)[:] += strength * len(self._scales)
        solution = np.linalg.solve(matrix, self._right)
        w = (solution if self._rows is None else self._rows.T @ solution) / self._scales[:, None]
        return w, self._y_mean - self._x_mean @ w
