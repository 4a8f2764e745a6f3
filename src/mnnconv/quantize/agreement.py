"""Top-1 agreement: whether two models pick the same class, and a forecast of that on data not seen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, Graph, Value, ops
from mnnconv.quantize.heads import is_embedding
from mnnconv.schema.int8.movement import REARRANGING

#: A forecast takes this many rows of margins, and as many of changes in them.
ROWS = 1000
_RIVALS = 4  # how many runners-up can take the lead
_STANDARD_ERRORS = 1.645  # for a one-sided confidence of 95%


@dataclass(frozen=True)
class Scores:
    """An output that ranks classes along `axis`. Probabilities are compared as logarithms."""

    axis: int
    probabilities: bool

    @staticmethod
    def of(y: Value) -> Scores | None:
        if y.dtype != F32 or not y.rank or is_embedding(y):
            return None
        inner = y
        while isinstance(inner.op, REARRANGING):
            inner = inner.inputs[0]
        if isinstance(y.op, ops.Softmax):
            axis = y.op.axis
        else:
            axis = 1 if y.rank > 3 and not isinstance(y.op, ops.Transpose) else y.rank - 1
        return Scores(axis, isinstance(inner.op, ops.Softmax)) if y.shape[axis] != 1 else None

    def rows(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])

    def margins(self, exact: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """By how much `exact`'s winner leads each of its runners-up in `rows`."""
        ranked = np.take_along_axis(rows, np.argsort(-exact, 1, kind="stable")[:, : _RIVALS + 1], 1)
        ranked = np.log(np.maximum(ranked, 1e-30)) if self.probabilities else ranked
        return ranked[:, :1] - ranked[:, 1:]


def class_scores(graph: Graph) -> dict[str, Scores | None]:
    """Beside probabilities, other outputs are boxes and the like, whose largest element means nothing."""
    scores = {name: Scores.of(y) for name, y in graph.outputs.items()}
    classifies = any(found and found.probabilities for found in scores.values())
    return {name: found if found and found.probabilities == classifies else None for name, found in scores.items()}


def subsample(rows: np.ndarray, count: int) -> np.ndarray:
    return rows if len(rows) <= count else rows[np.random.default_rng(0).integers(len(rows), size=count)]


def forecast(margins: Sequence[np.ndarray], changes: Sequence[np.ndarray]) -> float | None:
    """A lower confidence bound on the agreement. A margin is the winning score less a runner-up's.

    A few dozen held-back samples cannot tell 90% from 97%, but they show how far quantization changes a margin. The
    float model's margins are known for all samples. Every change is added to every margin, and the share of sums that
    turn negative estimates how often the winner changes.
    """
    if len({rows.shape[1] for rows in (*margins, *changes)}) > 1:
        return None
    leads, moves = subsample(np.concatenate(margins), ROWS), subsample(np.concatenate(changes), ROWS)
    reversed_share = float((leads[:, None] + moves[None] < 0).any(2).mean())
    return max(1 - reversed_share - _STANDARD_ERRORS * math.sqrt(reversed_share / len(leads)), 0)
