"""Non-maximum suppression with a result of fixed size, so that a detector's shapes do not depend on the image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir import build
from mnnconv.ir.op import Composite
from mnnconv.ir.ops.boxes import NonMaxSuppression
from mnnconv.ir.ops.indexing import Gather
from mnnconv.ir.types import I32
from mnnconv.ir.value import Const, Value


@dataclass(frozen=True)
class FixedSizeNMS(Composite):
    """(boxes [n,4], scores [n]): the positions that `NonMaxSuppression` keeps, then -1s, `count` in all."""

    count: int
    iou: float
    least: float

    def expand(self, boxes: Value, scores: Value) -> Value:
        rows = NonMaxSuppression()(boxes.unsqueeze(0), scores.unsqueeze(0, 1), self.count, self.iou, self.least)
        return self.filled(build.take(rows, 2, axis=1))

    def filled(self, positions: Value) -> Value:
        padded = build.concat([positions, Const(np.full(self.count, -1, I32))], 0)
        return Gather(0, negative=False)(padded, np.arange(self.count, dtype=I32))
