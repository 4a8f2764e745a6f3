"""Ops that stop a run where it could not give the source's answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.types import BOOL, Perm, Type, require
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class Assert(Op):
    """(x, bool scalar): `x` if the condition holds. Otherwise the run fails with `message`, in stock MNN too.

    One that always fails stays in the graph, as a branch may hold it. Outside a branch it cannot be written.
    """

    message: str

    folds = False

    def infer(self, x: Value, condition: Value) -> Type:
        require(condition.type == Type(BOOL, ()), "a condition must be a bool scalar")
        return x.type

    def eval(self, x: np.ndarray, condition: np.ndarray) -> np.ndarray:
        require(condition, self.message)
        return x

    def shortcut(self, x: Value, condition: Value) -> Value | None:
        return x if condition.items == (True,) else None

    def known(self, inputs: Sequence[Value], result: Type) -> np.ma.MaskedArray | None:
        return inputs[0].partial

    def permuted(self, perm: Perm) -> Self:
        return self
