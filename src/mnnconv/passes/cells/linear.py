"""The input of a gate as a linear function of whatever feeds the cell."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, Const, Value, ops
from mnnconv.passes.operands import is_zero

MAX_DEPTH = 6


@dataclass(frozen=True)
class Linear:
    """The sum of `source @ matrix.T` over `terms`, plus `bias`. Matrices are views of the layers' weights."""

    terms: dict[Value, np.ndarray]
    bias: np.ndarray

    def __add__(self, other: Linear) -> Linear:
        added = {x: self.terms[x] + w if x in self.terms else w for x, w in other.terms.items()}
        return Linear(self.terms | added, self.bias + other.bias)

    def without(self, source: Value) -> Linear:
        return Linear({x: w for x, w in self.terms.items() if x is not source}, self.bias)


def linear(y: Value, width: int, depth: int = MAX_DEPTH) -> Linear | None:
    """`y` [batch, width], followed back through sums and slices as far as the inputs of dense layers."""
    if isinstance(y, Const):
        row = _common_row(y.array, width)
        return None if row is None else Linear({}, row)
    if y.rank != 2 or y.shape[1] != width or not depth:
        return None
    match y.op, y.inputs:
        case ops.Binary("add"), [a, b]:
            first, second = linear(a, width, depth - 1), linear(b, width, depth - 1)
            return first and second and first + second
        case ops.Slice(axes) as cut, [x, Const(starts), Const(ends)] if x.shape[1] and 1 in axes:
            rows, columns = cut.index(2, starts, ends)
            whole = linear(x, x.shape[1], depth - 1) if _takes_all(rows, x.shape[0]) else None
            return whole and Linear({source: w[columns] for source, w in whole.terms.items()}, whole.bias[columns])
        case ops.Dense(None), [x, Const(w), Const(bias)]:
            return _dense(x, w, bias)
    return Linear({y: identity(width)}, np.zeros(width))


@functools.lru_cache(maxsize=8)
def identity(width: int) -> np.ndarray:
    """The identity matrix, as a view of one vector."""
    line = np.zeros(2 * width - 1, F32)
    line[width - 1] = 1
    return np.lib.stride_tricks.sliding_window_view(line, width)[::-1]


def _takes_all(cut: slice, size: int | None) -> bool:
    every = range(size or np.iinfo(np.int32).max)
    return every[cut] == every


def _common_row(array: np.ndarray, width: int) -> np.ndarray | None:
    rows = np.atleast_2d(array)
    fits = rows.ndim == 2 and rows.size and rows.shape[1] in (1, width) and (rows == rows[0]).all()
    return np.broadcast_to(rows[0], width).astype(float) if fits else None


def _dense(x: Value, w: np.ndarray, bias: np.ndarray) -> Linear | None:
    total, start = Linear({}, bias.astype(float)), 0
    for part in x.inputs if x.op == ops.Concat(1) else [x]:
        if (width := part.shape[1]) is None:
            return None
        block, start = w[:, start : start + width], start + width
        if is_zero(part):
            continue
        if not isinstance(part, Const):
            total += Linear({part: block}, np.zeros(()))
        elif (row := _common_row(part.array, width)) is not None:
            total += Linear({}, block @ row)
        else:
            return None
    return total
