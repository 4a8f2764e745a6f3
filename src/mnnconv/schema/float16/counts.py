"""Which integers count things, such as sizes and positions, and are therefore taken to be small."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import Const, Node, Value, ancestors, ops

#: Float32 holds every integer up to this.
EXACT = 1 << 24

_POSITIONS = (ops.Shape, ops.Range, ops.ArgReduce, ops.NonZero, ops.NonMaxSuppression)


class Counts:
    """Contains the integers that come from sizes, positions, flags, bytes and small constants alone.

    That spares the arithmetic on shapes the extra ops that data of any size needs.
    """

    def __init__(self) -> None:
        self._known: dict[Node, bool] = {}

    def __contains__(self, x: Value) -> bool:
        for node in ancestors([x], stop=lambda v: self._at_sight(v) is not None):
            self._known[node] = all(map(self._at_sight, node.inputs[node.op.data]))
        return bool(self._at_sight(x))

    def _at_sight(self, x: Value) -> bool | None:
        """None where it depends on the inputs of the op."""
        if isinstance(x, Const):
            return x.array.size == 0 or -EXACT <= np.min(x.array).item() <= np.max(x.array).item() <= EXACT
        if x.dtype.itemsize == 1 or isinstance(x.op, _POSITIONS) or (isinstance(x.op, ops.TopK) and x.index == 1):
            return True
        if x.node is None or not x.inputs[x.node.op.data] or x.node.op.subgraphs or x.op == ops.Binary("shl"):
            return False
        return self._known.get(x.node)
