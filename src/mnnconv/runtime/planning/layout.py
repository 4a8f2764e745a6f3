"""Where each value of a graph lives, and the copies that give a view the layout that a kernel needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from mnnconv.ir import BOOL, F32, I32, Const, LateConst, Node, Value, limits, ops
from mnnconv.ir.symbolic import hints
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.view import View


class Copier(Protocol):
    def copy(self, x: View, y: View) -> None:
        """Append the command y = x, broadcast. `y` may be empty."""


class ViewTable(Copier):
    """The view of each value. A backend adds `copy`, and its other commands."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._views: dict[Value, View] = {}
        self._homes = _homes(flow)

    def stored_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype in memory of a value that a kernel computes."""
        return I32 if dtype == BOOL else dtype

    def __getitem__(self, value: Value) -> View:
        if view := self._views.get(value):
            return view
        if isinstance(value, Const):
            self._views[value] = View.of(value.array, value)
        elif isinstance(value, LateConst):
            self._views[value] = View.deferred(value.contents, value.type.sizes, value.dtype)
        return self._views[value]

    def __setitem__(self, value: Value, view: View) -> None:
        self._views[value] = view

    def __contains__(self, value: Value) -> bool:
        return value in self._views

    def dense_output(self, value: Value, order: Sequence[int] | None = None) -> View:
        """Give a value a buffer of its own."""
        view = self._views[value] = View.empty(value.type.sizes, order, self.stored_dtype(value.dtype))
        return view

    def output(self, value: Value, order: Sequence[int]) -> View:
        """Give a value a place with its axes in `order`, in which rows of the innermost axis may be further apart.

        If the value goes into a concatenation, that place is its part of the result, so nothing is copied.
        """
        if value not in self._views and value not in self._homes:
            return self.dense_output(value, order)
        chain = [value]
        while chain[-1] not in self and (home := self._homes.get(chain[-1])):
            chain.append(home.concat.output)
        outer = chain.pop()
        if outer not in self:
            self.dense_output(outer, order)
        for inner in reversed(chain):
            part = self._part(inner)
            rows = part.transpose(order)
            if rows.contiguous or (rows.shape[-1] > 1 and rows.pitch):
                self[inner] = part
            else:
                self.dense_output(inner, order)
        return self[value]

    def _part(self, value: Value) -> View:
        """Where a value lies in the result of its home."""
        concat, index = self._homes[value]
        assert isinstance(concat.op, ops.Concat)
        axis = concat.op.axis
        start = sum(x.shape[axis] or 0 for x in concat.inputs[:index])
        return self[concat.output].section(axis, start, value.type.sizes[axis])


class _Home(NamedTuple):
    """A concatenation whose result holds a value, from its input at `position` on."""

    concat: Node
    position: int


def _homes(flow: Dataflow) -> dict[Value, _Home]:
    """For most values, the first concatenation that reads them.

    A concatenation of some neighbouring inputs of a longer one lies in that. A DenseNet thus grows in one buffer.
    """
    concats = [node for node in reversed(flow.graph.nodes) if isinstance(node.op, ops.Concat)]
    homes = {x: _Home(node, node.inputs.index(x)) for node in concats for x in node.inputs}
    for node in concats:
        first, count = node.inputs[0], len(node.inputs)
        for other in flow.readers[first]:
            if other.op == node.op and len(other.inputs) > count:
                position = other.inputs.index(first)
                if other.inputs[position : position + count] == node.inputs:
                    homes.setdefault(node.output, _Home(other, position))
                    break
    return homes


def scalar(number: float, dtype: np.dtype = F32) -> View:
    return View.of(np.array(number, dtype))


def dense_copy(script: Copier, x: View, order: Sequence[int] | None = None) -> View:
    """A dense copy, with its axes in `order`."""
    y = View.empty(x.shape, order, x.dtype)
    script.copy(x, y)
    return y


def dense(script: Copier, x: View, order: Sequence[int] | None = None) -> View:
    """`x` if it is dense with its axes in `order`, and otherwise a copy that is."""
    return x if (x if order is None else x.transpose(order)).contiguous else dense_copy(script, x, order)


def adjacent(script: Copier, x: View) -> View:
    """`x` if its last axis has a stride of one, and otherwise a row-major copy."""
    return x if x.adjacent else dense_copy(script, x)


def pitched(script: Copier, x: View) -> View:
    """`x` if it is a matrix of evenly spaced rows, and otherwise a row-major copy."""
    return dense_copy(script, x) if x.pitch is None else x


def reshaped(script: Copier, x: View, shape: Sequence[int]) -> View:
    """A view if there can be one, and otherwise a row-major copy."""
    if view := x.reshape(shape):
        return view
    return dense_copy(script, x).view(shape, View.empty(shape).strides)


def padded(
    script: Copier,
    x: View,
    widths: Sequence[tuple[int, int]],
    order: Sequence[int] | None = None,
    fill: View | None = None,
) -> View:
    """A copy of `x` surrounded by the scalar `fill`, or zeros."""
    y = View.empty([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)], order, x.dtype)
    limits.check_shape(y.shape)  # kernels reach into it by int32 offsets
    surround(script, x, y, widths, fill or scalar(0, x.dtype))
    return y


def surround(script: Copier, x: View, y: View, widths: Sequence[tuple[int, int]], fill: View) -> None:
    """Write `x` into `y`, and `fill` into the margins."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            head, y, tail = y.sections(axis, [before, x.shape[axis], after])
            script.copy(fill, head)
            script.copy(fill, tail)
    script.copy(x, y)


def leading_order(shape: Sequence[int], operands: Sequence[View]) -> tuple[int, ...]:
    """The order in memory for a result: that of its largest operand. Of equal ones, a kernel's output is preferred."""

    def weight(x: View) -> tuple[int, bool]:
        return math.prod(hints(x.unbroadcast().shape)), x.buffer.temporary

    leader = max(operands, key=weight)
    missing = len(shape) - leader.rank
    return (*range(missing), *(axis + missing for axis in leader.order))


def factor(b: ViewTable, node: Node, index: int) -> View:
    """An input of a MatMul, transposed as the op says and with as many axes as the result."""
    assert isinstance(node.op, ops.MatMul)
    x = b[node.inputs[index]]
    x = x.broadcast((1,) * (len(node.types[0].shape) - x.rank) + x.shape)
    return x.move(-2, -1) if (node.op.transpose_a, node.op.transpose_b)[index] else x
