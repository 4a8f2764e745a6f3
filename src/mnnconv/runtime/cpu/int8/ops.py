"""Ops on bytes, which exist only between `in_bytes` and the plan."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, U8, Op, Type, Value, ops


@dataclass(frozen=True)
class Lookup(Op):
    """(bytes, table [256]). A byte is an index without its sign."""

    def infer(self, q: Value, table: Value) -> Type:
        return Type(table.dtype, q.shape)

    def eval(self, q: np.ndarray, table: np.ndarray) -> np.ndarray:
        return table[q.view(U8)]


@dataclass(frozen=True)
class MaxPool(Op):
    """Every window of `pool` has a cell in the image."""

    pool: ops.Pool

    def infer(self, q: Value) -> Type:
        return Type(q.dtype, self.pool.infer(Value(Type(F32, q.shape))).shape)

    def eval(self, q: np.ndarray) -> np.ndarray:
        return self.pool.eval(q.astype(F32)).astype(q.dtype)
