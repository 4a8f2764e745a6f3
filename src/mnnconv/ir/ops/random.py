"""Random numbers. Every other distribution is computed from these two."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.ops.shape import Broadcast
from mnnconv.ir.types import F32, Type
from mnnconv.ir.value import Const, Value

Distribution = Literal["uniform", "normal"]


@dataclass(frozen=True)
class Random(Op):
    """(shape): independent numbers, uniform on [0, 1) or standard normal. Each node draws anew whenever it runs."""

    kind: Distribution

    data = slice(0, 0)
    folds = False

    @property
    def draws(self) -> bool:
        return True

    def infer(self, shape: Value) -> Type:
        return Broadcast().infer(Const(0.0), shape)

    def eval(self, shape: np.ndarray) -> np.ndarray:
        generator, sizes = np.random.default_rng(), self.infer(Const(shape)).sizes
        return generator.random(sizes, F32) if self.kind == "uniform" else generator.standard_normal(sizes, F32)
