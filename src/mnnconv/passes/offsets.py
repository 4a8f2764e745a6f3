"""Proves that two small integer tensors differ by a constant, though neither is known before a run."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import I32, I64, Const, Value, ancestors, ops
from mnnconv.ir.op import MAX_PARTIAL

#: Each element as a constant plus multiples of unknown elements: the constants under None, then the multiples.
Sum = dict[tuple[Value, int] | None, np.ndarray]


def constant_difference(a: Value, b: Value) -> np.ndarray | None:
    """a - b, if the unknown parts cancel."""
    sums: dict[Value, Sum] = {}

    def sum_of(x: Value) -> Sum:
        if x not in sums:
            sums[x] = {None: x.array.astype(I64)} if isinstance(x, Const) else _unknown(x)
        return sums[x]

    if not _small(a) or not _small(b):
        return None
    for node in ancestors([a, b], stop=lambda x: not _linear(x)):
        data = node.inputs[node.op.data]
        parameters = [x.array for x in node.inputs[len(data) :] if isinstance(x, Const)]
        terms = {key: None for x in data for key in sum_of(x)}
        sums[node.output] = {
            key: node.op.eval(*(sum_of(x).get(key, np.zeros(x.type.sizes, I32)) for x in data), *parameters)
            for key in terms
        }
    first, second = sum_of(a), sum_of(b)
    if any(np.any(first.get(key, 0) - second.get(key, 0)) for key in (*first, *second) if key):
        return None
    return first[None] - second[None]


def _small(x: Value) -> bool:
    return x.dtype in (I32, I64) and 0 < (x.type.size or 0) <= MAX_PARTIAL


def _linear(y: Value) -> bool:
    if y.op is None or not _small(y):
        return False
    data = y.inputs[y.op.data]
    adds = y.op in (ops.Binary("add"), ops.Binary("sub"), ops.Unary("neg")) or isinstance(y.op, ops.Cast)
    return (adds or y.op.copies) and all(map(_small, data)) and all(isinstance(x, Const) for x in y.inputs[len(data) :])


def _unknown(x: Value) -> Sum:
    units = np.eye(len(x.items), dtype=I32).reshape(-1, *x.type.sizes)
    known = np.array([n or 0 for n in x.items], I64).reshape(x.type.sizes)
    return {None: known} | {(x, i): units[i] for i, n in enumerate(x.items) if n is None}
