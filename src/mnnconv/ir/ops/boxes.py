"""Selecting among overlapping boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.types import F32, I32, Type, agree, require
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """(boxes [B,n,4], scores [B,C,n], limit per class, IoU threshold, score threshold), the last three scalars.

    Gives int32 rows of (batch, class, box), best first within a class. Boxes are two opposite corners. A box needs
    a score above its threshold, and is dropped when it overlaps a kept one by more than the IoU threshold.
    """

    def infer(self, boxes: Value, scores: Value, *scalars: Value) -> Type:
        require(boxes.dtype == scores.dtype == F32 and boxes.rank == scores.rank == 3, "bad boxes or scores")
        require(len(scalars) == 3 and all(x.rank == 0 for x in scalars), "the limit and thresholds must be scalars")
        agree("the batch sizes of boxes and scores", boxes.shape[0], scores.shape[0])
        agree("the coordinates of a box and 4", boxes.shape[2], 4)
        agree("the counts of boxes and scores", boxes.shape[1], scores.shape[2])
        return Type(I32, (None, 3))

    def eval(
        self, boxes: np.ndarray, scores: np.ndarray, limit: np.ndarray, iou: np.ndarray, least: np.ndarray
    ) -> np.ndarray:
        rows = [
            (batch, label, box)
            for batch, label in np.ndindex(scores.shape[:2])
            for box in suppress(boxes[batch], scores[batch, label], int(limit), float(iou), float(least))
        ]
        return np.array(rows, I32).reshape(-1, 3)


def suppress(boxes: np.ndarray, scores: np.ndarray, limit: int, iou: float, least: float) -> list[int]:
    """Greedy suppression within one class: the positions of the kept boxes."""
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    left = np.argsort(-scores, kind="stable")
    left = left[scores[left] > least]
    kept: list[int] = []
    while left.size and len(kept) < limit:
        best, left = left[0], left[1:]
        kept.append(int(best))
        shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(1)
        left = left[~(shared / (areas[best] + areas[left] - shared) > iou)]
    return kept
