"""Values and the nodes that compute them.

A value points at its node and a node at its inputs, never the other way, so dropping a graph frees its weights
at once. Neither changes after it is made, apart from the labels `name` and `uses`.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from mnnconv.errors import UnsupportedError
from mnnconv.ir.limits import check_shape
from mnnconv.ir.tape import Deferred, SymInt, Tape, key_of, resolve, tape_of
from mnnconv.ir.types import BOOL, F32, I32, INT_MAX, Dim, Type, normal_axis

if TYPE_CHECKING:
    from mnnconv.ir.op import Op

Operand: TypeAlias = "Value | np.ndarray | np.generic | float | Sequence[Any]"

serials = itertools.count()
_is_fixed = operator.attrgetter("fixed")


class Value:
    """A tensor. Without a node it is an input of a graph."""

    __slots__ = (
        "__weakref__", "dtype", "fixed", "index", "inputs", "name", "node", "op", "partial", "rank", "serial", "shape",
        "type", "uses",
    )  # fmt: skip
    __array_ufunc__ = None  # `array * value` comes to `__rmul__`

    def __init__(self, type: Type, name: str = "", node: Node | None = None, index: int = 0) -> None:
        if node is None:
            check_shape(type.shape)
        self.type = type
        self.dtype, self.shape, self.rank = type.dtype, type.shape, len(type.shape)
        self.name = name  # the source's name for exactly these numbers, if it has one
        self.node = node
        self.op: Op | None = node.op if node else None
        self.inputs: tuple[Value, ...] = node.inputs if node else ()
        self.index = index
        self.serial = next(serials)
        self.uses = 1  # readers in the graph being rewritten: a guide to profit, never to correctness
        #: Whether it depends on constants alone.
        self.fixed: bool = node is not None and all(map(_is_fixed, node.inputs)) and not node.op.draws
        self.partial: np.ma.MaskedArray | None = None  # for a small tensor, the elements known ahead of a run

    @property
    def items(self) -> tuple[Any, ...]:
        """The elements of a small tensor, such as a shape, with None for each unknown one."""
        if self.partial is not None:
            return tuple(self.partial.ravel().tolist())
        size = self.type.size
        if size is None:
            raise UnsupportedError("a shape or a list of indices whose length is known only at run time")
        return (None,) * size

    @property
    def late_items(self) -> tuple[Any, ...]:
        """`items` that pin no symbolic size: a float that depends on one is a deferred call."""
        return self.items

    def __repr__(self) -> str:
        return f"<{self.op or type(self).__name__} {self.name!r} {self.type}>"

    def astype(self, dtype: DTypeLike) -> Value:
        return ops.Cast(np.dtype(dtype))(self)

    def transpose(self, perm: Sequence[int]) -> Value:
        return ops.Transpose(tuple(normal_axis(axis, self.rank) for axis in perm))(self)

    def reshape(self, *dims: int | Value) -> Value:
        """Each of `dims` is a size, 0 to keep that axis, -1 for the rest, or an integer scalar or vector."""
        return ops.Reshape()(self, build.vector(*dims))

    def squeeze(self, *axes: int) -> Value:
        return ops.Squeeze(tuple(sorted(normal_axis(axis, self.rank) for axis in axes)))(self)

    def unsqueeze(self, *axes: int) -> Value:
        return ops.Unsqueeze(tuple(sorted(normal_axis(axis, self.rank + len(axes)) for axis in axes)))(self)

    def slice(
        self, axis: int, start: int | Value | None = None, end: int | Value | None = None, step: int = 1
    ) -> Value:
        """`start:end:step` along one axis."""
        first, last = (0, INT_MAX) if step > 0 else (-1, -INT_MAX)
        starts, ends = build.vector(first if start is None else start), build.vector(last if end is None else end)
        return ops.Slice((normal_axis(axis, self.rank),), (step,))(self, starts, ends)

    def dim(self, axis: int) -> Any:
        """The size of an axis: an int if it is known, else an int32 scalar value. Both take arithmetic."""
        axis = normal_axis(axis, self.rank)
        size: Dim = self.shape[axis]
        return ops.Gather(0)(ops.Shape()(self), axis) if size is None else size

    def dims(self) -> list[Any]:
        return [self.dim(axis) for axis in range(self.rank)]

    def __neg__(self) -> Value:
        return ops.Unary("neg")(self)

    def __add__(self, other: Operand) -> Value:
        return ops.Binary("add")(self, other)

    def __radd__(self, other: Operand) -> Value:
        return ops.Binary("add")(other, self)

    def __sub__(self, other: Operand) -> Value:
        return ops.Binary("sub")(self, other)

    def __rsub__(self, other: Operand) -> Value:
        return ops.Binary("sub")(other, self)

    def __mul__(self, other: Operand) -> Value:
        return ops.Binary("mul")(self, other)

    def __rmul__(self, other: Operand) -> Value:
        return ops.Binary("mul")(other, self)

    def __truediv__(self, other: Operand) -> Value:
        return ops.Binary("div")(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return ops.Binary("div")(other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return ops.Binary("floordiv")(self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return ops.Binary("floordiv")(other, self)

    def __mod__(self, other: Operand) -> Value:
        return ops.Binary("mod")(self, other)

    def __rmod__(self, other: Operand) -> Value:
        return ops.Binary("mod")(other, self)


class Const(Value):
    """A tensor known at conversion. Every float is float32; Python's ints are int32 where they fit."""

    __slots__ = ("array",)
    __match_args__ = ("array",)

    def __init__(self, data: Any, name: str = "") -> None:
        array = np.asarray(data)
        if array is not data and not isinstance(data, np.ndarray | np.generic) and _fits_int32(array):
            array = array.astype(I32)
        elif array.dtype != F32 and array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                array = array.astype(F32)
        super().__init__(Type(array.dtype, array.shape), name)
        self.array = array  # never written to
        self.fixed = True

    @property
    def items(self) -> tuple[Any, ...]:
        return tuple(self.array.ravel().tolist())


class LateConst(Value):
    """A tensor that depends on symbolic sizes alone, so it is known once they are bound.

    `contents` gives its array then. A small tensor of integers also has its `elements`.
    """

    __slots__ = ("contents", "elements", "tape")

    def __init__(self, type: Type, tape: Tape, contents: Deferred, elements: tuple[int, ...] | None = None) -> None:
        super().__init__(type)
        self.tape, self.contents, self.elements = tape, contents, elements

    @property
    def items(self) -> tuple[Any, ...]:
        """Without `elements`, this pins the sizes that it depends on."""
        if self.elements is None:
            return tuple(resolve(self.contents, operator.index, {}).ravel().tolist())
        return self.elements

    @property
    def late_items(self) -> tuple[Any, ...]:
        if self.elements is None:
            return tuple(self.tape.defer(np.ndarray.item, self.contents, i) for i in range(self.type.size or 0))
        return self.elements


def from_sizes(sizes: Sequence[Any], type: Type) -> Value:
    """The constant with these elements, which is late if any is symbolic. Bools are decided now, by guards."""
    elements = tuple(map(bool, sizes) if type.dtype == BOOL else sizes)
    if not (tape := tape_of(elements)):
        return Const(_array(elements, type))
    return tape.shared(
        (type, key_of(elements)), lambda: LateConst(type, tape, Deferred(tape, _array, elements, type), elements)
    )


def _array(elements: Sequence[int], type: Type) -> np.ndarray:
    return np.array(elements, type.dtype).reshape(type.sizes)


def _fits_int32(array: np.ndarray) -> bool:
    return not array.size or (array.dtype.kind == "i" and array.min() >= -INT_MAX - 1 and array.max() <= INT_MAX)


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return from_sizes([operand], Type(I32, ())) if isinstance(operand, SymInt) else Const(operand)


class Node:
    """One use of an op. `name` is the source node that it came from."""

    __slots__ = ("_outputs", "inputs", "name", "op", "types")

    def __init__(self, op: Op, inputs: tuple[Value, ...], types: tuple[Type, ...], name: str) -> None:
        self.op = op
        self.inputs = inputs
        self.types = types
        self.name = name
        self._outputs: list[weakref.ref[Value] | None] = [None] * len(types)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """An output that nothing holds is made anew, so keep the tuple if you key on its members."""
        return (self._output(0),) if len(self.types) == 1 else tuple(map(self._output, range(len(self.types))))

    @property
    def output(self) -> Value:
        ref = self._outputs[0]
        return (ref and ref()) or self._output(0)

    def _output(self, index: int) -> Value:
        ref = self._outputs[index]
        value = ref() if ref else None
        if value is None:
            value = Value(self.types[index], "", self, index)
            self._outputs[index] = weakref.ref(value)
        return value

    def __repr__(self) -> str:
        return f"<Node {self.name!r} {self.op}>"


# The methods above build ops, and ops are defined over values.
from mnnconv.ir import build, ops  # noqa: E402
