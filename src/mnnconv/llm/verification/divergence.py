"""How far one model's predictions of the next token are from another's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_ROWS = 16
#: For weights of fewer than so many bits, the KL divergence beyond which a model is taken to be broken.
_LIMITS = ((7.5, 1.0), (15, 0.1), (math.inf, 0.01))
#: A trained model is at least this far from guessing uniformly.
_CONFIDENT = 2.0


@dataclass
class Divergence:
    """Sums over positions. The figures are in nats."""

    count: int = 0
    _kl: float = 0.0
    _agreeing: int = 0
    _loss: float = 0.0
    _float_loss: float = 0.0
    _from_uniform: float = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray, following: np.ndarray) -> None:
        """Logits [S,V] of the float model and of the other, and the S tokens that do follow."""
        for start in range(0, len(following), _ROWS):
            rows = slice(start, min(start + _ROWS, len(following)))
            with np.errstate(all="ignore"):
                log_p, log_q = _log_softmax(expected[rows]), _log_softmax(actual[rows])
                p, chosen = np.exp(log_p), (np.arange(len(log_p)), following[rows])
                self._kl += float(np.vdot(p, log_p - log_q))
            self._from_uniform += float(np.vdot(p, log_p + math.log(p.shape[1])))
            self._agreeing += int((log_p.argmax(1) == log_q.argmax(1)).sum())
            self._loss -= float(log_q[chosen].sum())
            self._float_loss -= float(log_p[chosen].sum())
        self.count += len(following)

    @property
    def kl(self) -> float:
        """Infinite if a logit was not a number."""
        return max(self._kl / self.count, 0) if math.isfinite(self._kl) else math.inf

    @property
    def top1(self) -> float:
        return self._agreeing / self.count

    @property
    def perplexity(self) -> float:
        return _exp(self._loss / self.count)

    @property
    def float_perplexity(self) -> float:
        return _exp(self._float_loss / self.count)

    def limit(self, bits: float) -> float:
        """It shrinks for a float model that is close to uniform, as any other such model is close to that one."""
        limit = next(limit for below, limit in _LIMITS if bits < below)
        return max(limit * min(self._from_uniform / self.count / _CONFIDENT, 1), 1e-9)


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
