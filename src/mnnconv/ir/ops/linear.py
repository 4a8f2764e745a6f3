"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.ops.elementwise import Clip
from mnnconv.ir.types import F32, Type, agree, broadcast, require
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class Dense(Op):
    """(x [...,K], weights [M,K], bias [M]), then `act`: a product with constant weights."""

    act: Clip | None = None

    def infer(self, x: Value, w: Value, bias: Value) -> Type:
        require(x.dtype == w.dtype == bias.dtype == F32, "a dense layer needs floats")
        require(x.rank >= 1 and w.rank == 2 and bias.rank == 1, "a dense layer needs a matrix and a bias vector")
        agree("the feature counts of the input and the weights", x.shape[-1], w.shape[1])
        return Type(F32, (*x.shape[:-1], agree("the sizes of the weights and the bias", w.shape[0], bias.shape[0])))

    def eval(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
        y = x @ w.T + bias
        return self.act.eval(y) if self.act else y


@dataclass(frozen=True)
class MatMul(Op):
    """Float matrices in the last two axes; the axes before them broadcast."""

    transpose_a: bool = False
    transpose_b: bool = False

    data = slice(0, 2)

    def infer(self, a: Value, b: Value) -> Type:
        require(a.dtype == F32 and min(a.rank, b.rank) >= 2, "a matrix product needs floats of rank 2 or more")
        rows, inner_a = reversed(a.shape[-2:]) if self.transpose_a else a.shape[-2:]
        inner_b, columns = reversed(b.shape[-2:]) if self.transpose_b else b.shape[-2:]
        agree("the inner sizes of a matrix product", inner_a, inner_b)
        return Type(F32, (*broadcast(a.shape[:-2], b.shape[:-2]), rows, columns))

    def eval(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)
