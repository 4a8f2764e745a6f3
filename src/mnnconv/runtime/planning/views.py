"""Where each value of a graph lives, and the copies that give a view the layout that a kernel needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mnnconv.ir import BOOL, F32, Const, Node, Value, limits, ops
from mnnconv.runtime.planning.flow import Flow
from mnnconv.runtime.planning.tensor import Tensor


class Copier(Protocol):
    def copy(self, x: Tensor, y: Tensor) -> None:
        """Append the command y = x, broadcast. `y` may be empty."""


class Views(Copier):
    """The tensor of each value. A backend adds `copy`, and its other commands."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._tensors: dict[Value, Tensor] = {}

    def itemsize(self, dtype: np.dtype) -> int:
        return 4 if dtype == BOOL else dtype.itemsize

    def __getitem__(self, value: Value) -> Tensor:
        if isinstance(value, Const) and value not in self._tensors:
            self._tensors[value] = Tensor.of(value.array, value)
        return self._tensors[value]

    def __setitem__(self, value: Value, tensor: Tensor) -> None:
        self._tensors[value] = tensor

    def __contains__(self, value: Value) -> bool:
        return value in self._tensors

    def dense_output(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """Give a value a buffer of its own."""
        self[value] = Tensor.empty(value.type.sizes, order, self.itemsize(value.dtype))
        return self[value]

    def output(self, value: Value, order: Sequence[int]) -> Tensor:
        """Give a value a place with its axes in `order`, in which rows of the innermost axis may be further apart.

        If the value goes into a concatenation, that place is its part of the result, so nothing is copied.
        """
        chain = [value]
        while chain[-1] not in self and (concat := self._concat_of(chain[-1])):
            chain.append(concat.output)
        outer = chain.pop()
        if outer not in self:
            self.dense_output(outer, order)
        for inner in reversed(chain):
            part = self.part_of(outer, outer.inputs.index(inner))
            rows = part.transpose(order)
            if rows.contiguous or (rows.shape[-1] > 1 and rows.pitch):
                self[inner] = part
            else:
                self.dense_output(inner, order)
            outer = inner
        return self[value]

    def _concat_of(self, value: Value) -> Node | None:
        return next((node for node in self._flow.readers[value] if isinstance(node.op, ops.Concat)), None)

    def part_of(self, joined: Value, index: int) -> Tensor:
        """Where the input at `index` lies in the result of a concatenation."""
        assert isinstance(joined.op, ops.Concat)
        axis = joined.op.axis
        start = sum(x.shape[axis] or 0 for x in joined.inputs[:index])
        return self[joined].slice(axis, start, start + joined.inputs[index].type.sizes[axis])


def scalar(number: float, dtype: np.dtype = F32) -> Tensor:
    return Tensor.of(np.array(number, dtype))


def relaid(script: Copier, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """A dense copy, with its axes in `order`."""
    y = Tensor.empty(x.shape, order, x.itemsize)
    script.copy(x, y)
    return y


def dense(script: Copier, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """`x` if it is dense with its axes in `order`, and otherwise a copy that is."""
    return x if (x if order is None else x.transpose(order)).contiguous else relaid(script, x, order)


def adjacent(script: Copier, x: Tensor) -> Tensor:
    """`x` if its last axis has a stride of one, and otherwise a row-major copy."""
    return x if x.adjacent else relaid(script, x)


def pitched(script: Copier, x: Tensor) -> Tensor:
    """`x` if it is a matrix of evenly spaced rows, and otherwise a row-major copy."""
    return relaid(script, x) if x.pitch is None else x


def reshaped(script: Copier, x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view if there can be one, and otherwise a row-major copy."""
    if view := x.reshape(shape):
        return view
    return relaid(script, x).view(shape, Tensor.empty(shape).strides)


def padded(
    script: Copier,
    x: Tensor,
    widths: Sequence[tuple[int, int]],
    order: Sequence[int] | None = None,
    fill: Tensor | None = None,
) -> Tensor:
    """A copy of `x` amid the scalar `fill`, or zeros."""
    y = Tensor.empty([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)], order, x.itemsize)
    limits.check_shape(y.shape)  # kernels reach into it by int32 offsets
    surround(script, x, y, widths, fill or scalar(0, np.dtype(f"i{x.itemsize}")))
    return y


def surround(script: Copier, x: Tensor, y: Tensor, widths: Sequence[tuple[int, int]], fill: Tensor) -> None:
    """Write `x` into `y`, and `fill` into the margins."""
    for axis, (before, after) in enumerate(widths):
        end = before + x.shape[axis]
        if before:
            script.copy(fill, y.slice(axis, 0, before))
        if after:
            script.copy(fill, y.slice(axis, end, None))
        y = y.slice(axis, before, end)
    script.copy(x, y)


def leading_order(shape: Sequence[int], operands: Sequence[Tensor]) -> tuple[int, ...]:
    """The order of the operand that a result should follow: the largest, and rather one that a kernel laid out."""

    def weight(x: Tensor) -> tuple[int, bool]:
        return math.prod(size for size, stride in zip(x.shape, x.strides, strict=True) if stride), x.buffer.temporary

    leader = max(operands, key=weight)
    missing = len(shape) - leader.rank
    return (*range(missing), *(axis + missing for axis in leader.order))


def factor(b: Views, node: Node, index: int) -> Tensor:
    """An input of a MatMul, transposed as the op says and with as many axes as the result."""
    assert isinstance(node.op, ops.MatMul)
    x = b[node.inputs[index]]
    x = x.broadcast((1,) * (len(node.types[0].shape) - x.rank) + x.shape)
    return x.move(-2, -1) if (node.op.transpose_a, node.op.transpose_b)[index] else x
