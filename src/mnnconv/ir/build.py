"""Short ways to write common pieces of graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mnnconv.ir import ops
from mnnconv.ir.tape import SymInt
from mnnconv.ir.types import F32, I32, normal_axis, require
from mnnconv.ir.value import Const, Operand, Value, as_value

_MAX_ELEMENTS = 4096


def vector(*parts: int | Value) -> Value:
    """An integer vector joined from ints, integer scalars and integer vectors."""
    if not any(isinstance(part, Value | SymInt) for part in parts):
        return Const([int(part) for part in parts])  # type: ignore[arg-type]
    values = [as_value(part) if isinstance(part, Value | SymInt) else Const(int(part)) for part in parts]
    return ops.Concat(0)(*(x.unsqueeze(0) if x.rank == 0 else x for x in values))


def volume(dims: Iterable[Any]) -> Any:
    """The product of sizes as `Value.dim` gives them."""
    return functools.reduce(operator.mul, dims, 1)


def concat(values: Sequence[Value], axis: int) -> Value:
    return ops.Concat(normal_axis(axis, values[0].rank))(*values)


def stack(values: Sequence[Value], axis: int) -> Value:
    return concat([x.unsqueeze(axis) for x in values], axis)


def split(x: Value, axis: int, sizes: Sequence[int | Value]) -> list[Value]:
    pieces: list[Value] = []
    start: int | Value = 0
    for size in sizes:
        end = start + size
        pieces.append(x.slice(axis, start, end))
        start = end
    return pieces


def elements(vector: Value) -> list[Any]:
    """The elements of a short vector: a number for each one that is known, else a scalar value."""
    short = isinstance(vector, Const) or (vector.type.size or 0) <= _MAX_ELEMENTS
    require(short, f"{vector.type} is too large for a shape or a list of indices")
    flat = vector if vector.rank == 1 else vector.reshape(-1)
    return [take(flat, i) if n is None else n for i, n in enumerate(vector.items)]


def take(x: Value, index: Operand, axis: int = 0) -> Value:
    """NumPy's `take`."""
    return ops.Gather(normal_axis(axis, x.rank))(x, index)


def full(dims: Sequence[int | Value], fill: float, dtype: DTypeLike = F32) -> Value:
    return ops.Broadcast()(np.array(fill, dtype), vector(*dims))


def arange(size: int | Value, dtype: DTypeLike = I32) -> Value:
    return ops.Range()(0, as_value(size).astype(I32), 1).astype(dtype)


def pad(x: Value, widths: Sequence[Sequence[int | Value]], mode: ops.PadMode = "constant", fill: Operand = 0) -> Value:
    """NumPy's `pad`: a (before, after) pair for each axis."""
    axes = tuple(axis for axis, pair in enumerate(widths) if any(isinstance(n, Value) or n for n in pair))
    if not axes:
        return x
    amounts = vector(*(n for axis in axes for n in widths[axis])).reshape(len(axes), 2)
    return ops.Pad(axes, mode)(x, amounts, as_value(fill).astype(x.dtype).reshape())


def reduce(kind: ops.ReduceKind, x: Value, axes: Iterable[int] | None = None, keepdims: bool = False) -> Value:
    """Over every axis if `axes` is None."""
    chosen = range(x.rank) if axes is None else {normal_axis(axis, x.rank) for axis in axes}
    return ops.Reduce(kind, tuple(sorted(chosen)), keepdims)(x)


def conjuncts(test: Value) -> list[Value]:
    """The terms of a nest of `and`s."""
    nest = [test]
    for term in nest:
        if term.op == ops.Binary("and"):
            nest += term.inputs
    return [term for term in nest if term.op != ops.Binary("and")]
