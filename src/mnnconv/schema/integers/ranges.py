"""Value range analysis: the interval in which the elements of an integer tensor are proven to lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mnnconv.ir import BOOL, F32, I64, INT_MAX, Const, Dim, Node, Value, ancestors, ops


class Interval(NamedTuple):
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def within(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high

    def clipped(self, limits: Interval) -> Interval:
        return Interval(*(min(max(bound, limits.low), limits.high) for bound in self))


INT32 = Interval(-INT_MAX - 1, INT_MAX)
INT64 = Interval(-(2**63), 2**63 - 1)
#: float32 holds every integer in this interval.
FLOAT32 = Interval(-(2**24), 2**24)
UNBOUNDED = Interval(-(2**64), 2**64)

_PICKS = (ops.Select, ops.GatherElements, ops.GatherND, ops.Assert)


class Ranges:
    """The intervals of one graph's integers, as a file holds them: in 32 bits."""

    def __init__(self) -> None:
        self._exact: dict[Value, Interval] = {}

    def __getitem__(self, x: Value) -> Interval:
        """An int64 result that does not fit has stopped the run, and any other has wrapped."""
        exact = self.exact(x)
        if isinstance(x, Const) or exact.within(_limits(x.dtype)):
            return exact
        return exact.clipped(INT32) if x.dtype == I64 else _limits(x.dtype)

    def exact(self, x: Value) -> Interval:
        """The interval of the true result of the op that makes `x`, which may be too large for 32 bits."""
        for node in ancestors([x], stop=lambda v: v in self._exact or v.dtype in (F32, BOOL)):
            operands = [self[v] for v in node.inputs]
            self._exact.update((y, result_interval(node, y.index, operands)) for y in node.outputs)
        if x not in self._exact:
            self._exact[x] = interval_of(x.array) if isinstance(x, Const) and x.dtype != F32 else _limits(x.dtype)
        return self._exact[x]

    def may_overflow(self, x: Value) -> bool:
        """Whether `x` is an int64 result that is not proven to fit in int32."""
        return x.dtype == I64 and not self.exact(x).within(INT32)


def _limits(dtype: np.dtype) -> Interval:
    if dtype == F32:
        return UNBOUNDED
    if dtype == BOOL:
        return Interval(0, 1)
    return INT32 if dtype == I64 else Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def interval_of(array: np.ndarray) -> Interval:
    return Interval(int(array.min()), int(array.max())) if array.size else Interval(0, 0)


def hull(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return Interval(min(lows), max(highs))


def result_interval(node: Node, index: int, operands: Sequence[Interval]) -> Interval:
    """The interval of output `index`, given one for each input."""
    op, shape = node.op, node.inputs[0].shape if node.inputs else ()
    if op.copies or isinstance(op, _PICKS):
        return hull(operands[op.data])
    match op:
        case ops.Binary(kind):
            return _binary(kind, *operands)
        case ops.Unary(kind):
            return _unary(kind, operands[0])
        case ops.Cast() | ops.Reduce("min" | "max" | "mean"):
            return operands[0]
        case ops.TopK() if index == 0:
            return operands[0]
        case ops.Reduce("sum", axes):
            return _product(operands[0], _counts([math.prod(shape[axis] or INT_MAX for axis in axes)]))
        case ops.Reduce("prod", axes):
            return _power(operands[0], math.prod(shape[axis] or INT_MAX for axis in axes))
        case ops.CumSum(axis):
            return _product(operands[0], _counts([shape[axis]]))
        case ops.ArgReduce(axis) | ops.TopK(axis):
            return _counts([shape[axis]])
        case ops.Shape() | ops.NonZero():
            return _counts(shape)
        case ops.Range():
            return hull(operands[:2])
        case ops.Pad():
            return hull([operands[0], operands[2]])
    return _limits(node.types[index].dtype)


def _counts(sizes: Sequence[Dim]) -> Interval:
    """From zero to the largest of these sizes."""
    return Interval(0, max((INT_MAX if size is None else size for size in sizes), default=0))


def _signed(magnitude: int) -> Interval:
    return Interval(-magnitude, magnitude)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return Interval(min(corners), max(corners))


def _power(base: Interval, highest_exponent: int) -> Interval:
    exponent = min(max(highest_exponent, 0), 64)
    magnitude = max(base.magnitude**exponent, 1)
    return Interval(0, magnitude) if base.low >= 0 else _signed(magnitude)


def _unary(kind: ops.UnaryKind, x: Interval) -> Interval:
    match kind:
        case "neg":
            return Interval(-x.high, -x.low)
        case "not":
            return Interval(-1 - x.high, -1 - x.low)
        case "abs":
            return Interval(0, x.magnitude)
        case "square":
            return Interval(0, x.magnitude**2)
    return _signed(1) if kind == "sign" else UNBOUNDED


def _binary(kind: ops.BinaryKind, a: Interval, b: Interval) -> Interval:
    match kind:
        case "add":
            return Interval(a.low + b.low, a.high + b.high)
        case "sub":
            return Interval(a.low - b.high, a.high - b.low)
        case "mul":
            return _product(a, b)
        case "sqdiff":
            return _unary("square", _binary("sub", a, b))
        case "pow":
            return _power(a, b.high)
        case "shl":
            return _product(a, _power(Interval(0, 2), b.high))
        case "shr" if b.low >= 0:
            return hull([Interval(a.low >> b.low, a.high >> b.low), Interval(0, 0)])
        case "min":
            return Interval(min(a.low, b.low), min(a.high, b.high))
        case "max":
            return Interval(max(a.low, b.low), max(a.high, b.high))
        case "div" | "floordiv" if b.low >= 0:
            divisor = max(b.low, 1)
            return hull([Interval(a.low // divisor, -(-a.high // divisor)), Interval(0, 0)])
        case "div" | "floordiv":
            return _signed(a.magnitude)
        case "mod" if b.low >= 0:
            return Interval(0, max(b.high - 1, 0))
        case "mod" | "fmod":
            return _signed(max(b.magnitude - 1, 0))
        case "and" if a.low >= 0 or b.low >= 0:
            return Interval(0, min(x.high for x in (a, b) if x.low >= 0))
    bits = max(a.magnitude, b.magnitude).bit_length()  # the bitwise ops set no higher bit, apart from the sign's
    return Interval(0 if min(a.low, b.low) >= 0 else -(1 << bits), (1 << bits) - 1)
