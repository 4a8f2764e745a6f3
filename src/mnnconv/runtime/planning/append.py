"""Appending to a buffer that a session keeps between runs. The op exists only in the graphs that `state.py` makes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir import I32, Node, Op, Type, Value, ops
from mnnconv.ir.types import total, with_dim
from mnnconv.runtime.planning.layout import ViewTable
from mnnconv.runtime.planning.view import View


class BufferFullError(Exception):
    """A buffer has no room for `added` more entries. The session enlarges it, and runs again."""

    def __init__(self, added: int) -> None:
        super().__init__(added)
        self.added = added


@dataclass(frozen=True)
class Append(Op):
    """(buffer, int32 length, new) gives concat(buffer[:length], new) along `axis`, and the length of that.

    It writes `new` into the buffer and gives a view. No other node reads the buffer beyond `length`, so within a run
    that cannot be told from a copy.
    """

    axis: int

    data = slice(0, 3, 2)
    folds = False

    def infer(self, buffer: Value, length: Value, new: Value) -> tuple[Type, Type]:
        joined = ops.Concat(self.axis).infer(buffer, new)
        capacity, added = buffer.shape[self.axis], new.shape[self.axis]
        end = total([length.items[0], added])
        if end is not None and capacity is not None and end > capacity:
            raise BufferFullError(int(added or 0))
        return Type(joined.dtype, with_dim(joined.shape, self.axis, end)), Type(I32, ())

    def eval(self, buffer: np.ndarray, length: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        end, outer = int(length) + new.shape[self.axis], (slice(None),) * self.axis
        buffer[*outer, int(length) : end] = new
        return buffer[*outer, :end], np.array(end, I32)


def append(node: Node, b: ViewTable) -> str:
    assert isinstance(node.op, Append)
    (buffer, length, new), (joined, new_length), axis = node.inputs, node.outputs, node.op.axis
    end = joined.type.sizes[axis]
    b.copy(b[new], b[buffer].section(axis, length.items[0], new.type.sizes[axis]))
    b[joined], b[new_length] = b[buffer].section(axis, 0, end), View.table((), I32, np.array, end, I32)
    return "append in place"
