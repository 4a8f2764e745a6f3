"""Questions that many rules ask of a node's operands."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import Const, Value, ops

RESHAPES = (ops.Reshape, ops.Squeeze, ops.Unsqueeze)


def uniform(x: Value) -> float | None:
    """The number that fills a constant."""
    if not isinstance(x, Const) or not x.array.size:
        return None
    first = x.array.flat[0]
    return first.item() if x.array.flat[-1] == first and (x.array == first).all() else None


def is_zero(x: Value) -> bool:
    """Whether `x` is all zeros, though its shape may be known only at run time."""
    while isinstance(x.op, (ops.Broadcast, ops.Tile, *RESHAPES)):
        x = x.inputs[0]
    return uniform(x) == 0


def with_constant(y: Value) -> tuple[Value, np.ndarray] | None:
    """(x, c) where `y` is the binary op `x ∘ c`, or `c ∘ x` and the order makes no difference."""
    match y:
        case Value(op=ops.Binary(), inputs=[x, Const(c)]):
            return x, c
        case Value(op=ops.Binary("add" | "mul" | "min" | "max"), inputs=[Const(c), x]):
            return x, c
    return None


def varying_axes(c: np.ndarray, rank: int) -> list[int]:
    """The axes of a tensor of that rank along which `c` does not broadcast."""
    return [axis for axis, n in enumerate(c.shape, rank - c.ndim) if n != 1]


def moves_data(x: Value, perm: tuple[int, ...]) -> bool:
    """Whether a transpose is more than a reshape."""
    order = [axis for axis in perm if x.shape[axis] != 1]
    return order != sorted(order)
