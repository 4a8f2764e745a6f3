"""Ops that stop a run where it could not give the source's answer.

A file holds int64 as int32. The checked ops are that arithmetic as it is read back: int32 in and out, with an error
where the source's result would not fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.ops.elementwise import Binary, Cast
from mnnconv.ir.ops.reduction import Reduce
from mnnconv.ir.types import BOOL, I32, I64, INT_MAX, Perm, ShapeError, Type, require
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


def _narrowed(exact: np.ndarray) -> np.ndarray:
    exact = np.asarray(exact)
    if exact.size and not -INT_MAX - 1 <= exact.min().item() <= exact.max().item() <= INT_MAX:
        largest = exact.flat[np.argmax(np.abs(exact))].item()
        raise ShapeError(f"its int64 result {largest:.12g} does not fit in the 32 bits that MNN computes in")
    return exact.astype(I32)


@dataclass(frozen=True)
class CheckedBinary(Binary):
    def eval(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        wide = np.float64 if self.kind == "pow" else I64  # a power could wrap in int64 too
        return _narrowed(super().eval(a.astype(wide), b.astype(wide)))

    def known(self, inputs: Sequence[Value], result: Type) -> np.ma.MaskedArray | None:
        """The stand-ins for unknown elements must not overflow."""
        return Binary(self.kind).known(inputs, result)


@dataclass(frozen=True)
class CheckedReduce(Reduce):
    def eval(self, x: np.ndarray) -> np.ndarray:
        return _narrowed(super().eval(x.astype(np.float64 if self.kind == "prod" else I64)))


@dataclass(frozen=True)
class CheckedCast(Cast):
    """From float to int32."""

    def eval(self, x: np.ndarray) -> np.ndarray:
        return _narrowed(np.trunc(x))
