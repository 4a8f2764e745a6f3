"""Remainders of int64 expressions that are too large for 32 bits, such as the hash `(ids * 1000003) % 1009`.

Sums and products commute with taking a remainder, so the expression is computed on residues. Only integer ops are
used, as a phone may compute floats in 16 bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mnnconv.ir import I32, I64, INT_MAX, Const, Node, Value, ancestors, as_value, build, named, ops
from mnnconv.ir.ops import Binary, Select, Unary
from mnnconv.schema.integers.ranges import INT64, Interval, Ranges, result_interval

T = TypeVar("T")

#: Ids are taken to have up to this many bits.
ID_BITS = 20
_ARITHMETIC = (Binary("add"), Binary("sub"), Binary("mul"))
_BITWISE = (Binary("and"), Binary("or"), Binary("xor"))
# `Residues.multiply` takes a factor in digits of this many bits, and estimates quotients from that many leading bits.
_DIGIT_BITS, _LEADING_BITS = 11, 15


@dataclass(frozen=True)
class Expression:
    """The `nodes` that lead from `leaves`, which fit in int32 or are constants, to a `result` that may not."""

    result: Value
    nodes: Sequence[Node]

    @staticmethod
    def find(result: Value, ranges: Ranges, admits: Callable[[Node], bool]) -> Expression | None:
        """The part of the graph before `result` that may overflow, if `admits` takes its nodes and it multiplies."""
        nodes: dict[Node, None] = {}
        for node in ancestors([result], stop=lambda x: x.dtype != I64 or x.node is None or not admits(x.node)):
            operands = node.inputs[node.op.data]
            reads_large = any(x.node in nodes or (isinstance(x, Const) and ranges.may_overflow(x)) for x in operands)
            if reads_large or ranges.may_overflow(node.output):
                nodes[node] = None
        needed = list(ancestors([result], stop=lambda x: x.node not in nodes))
        return Expression(result, needed) if any(node.op == Binary("mul") for node in needed) else None

    @functools.cached_property
    def leaves(self) -> list[Value]:
        inner = set(self.nodes)
        return list(dict.fromkeys(x for node in self.nodes for x in node.inputs[node.op.data] if x.node not in inner))

    def evaluate(self, enter: Callable[[Value], T], apply: Callable[[Node, list[T]], T]) -> T:
        """The result in another arithmetic, given its form of a leaf, and of a node's result from its data inputs."""
        values = {x: enter(x) for x in self.leaves}
        for node in self.nodes:
            with named(node.name):
                values[node.output] = apply(node, [values[x] for x in node.inputs[node.op.data]])
        return values[self.result]

    def interval(self, ranges: Ranges, limits: Interval) -> Interval:
        """That of the result, where the leaves that are not constants stay within `limits`."""
        return self.evaluate(
            lambda x: ranges[x] if isinstance(x, Const) else ranges[x].clipped(limits),
            lambda node, operands: result_interval(node, 0, operands),
        )


def same_op(node: Node, operands: list[Value]) -> Value:
    """`node` with other data inputs."""
    return node.op(*operands, *node.inputs[len(operands) :])


def is_product(node: Node) -> bool:
    return node.op == Binary("mul") or node.op.copies


def _is_static_sum(node: Node) -> bool:
    match node.op:
        case ops.Reduce("sum", axes):
            return all(node.inputs[0].shape[axis] for axis in axes)
    return False


def low_bits(x: Value, mask: Value, ranges: Ranges) -> Value | None:
    """`x & mask`, for a constant mask of at most 31 bits. int32 arithmetic wraps, and so has the low bits right."""

    def admits(node: Node) -> bool:
        return node.op in (*_ARITHMETIC, *_BITWISE) or node.op.copies or _is_static_sum(node)

    def wrapped(leaf: Value) -> Value:
        return Const(leaf.array.astype(I32)) if isinstance(leaf, Const) else leaf.astype(I32)

    expression = Expression.find(x, ranges, admits)
    if expression is None:
        return None
    return Binary("and")(expression.evaluate(wrapped, same_op), mask.astype(I32)).astype(I64)


def remainder(kind: ops.BinaryKind, x: Value, divisor: Value, ranges: Ranges) -> Value | None:
    """`Binary(kind)(x, divisor)` for "mod" or "fmod", or None if `x` is no expression that this can reduce."""
    if kind == "mod" and isinstance(divisor, Const) and _are_powers_of_two(divisor.array):
        return low_bits(x, divisor - 1, ranges)
    single = divisor.type.size == 1  # a residue by several divisors has their shape, so it cannot be rearranged

    def admits(node: Node) -> bool:
        return node.op in _ARITHMETIC or (single and (node.op.copies or _is_static_sum(node)))

    expression = Expression.find(x, ranges, admits)
    if expression is None or ranges[divisor].magnitude > INT_MAX + 1:
        return None
    # fmod has the sign of `x`. A product's sign follows from its factors; a sum's is known only if none is negative.
    signed = kind == "mod" or all(map(is_product, expression.nodes))
    limits = _leaf_limits(expression, ranges, signed)
    if limits is None:
        return None
    modulus = (divisor.reshape() if single else divisor).astype(I32)
    residues = Residues(modulus if ranges[modulus].low > 0 else Binary("max")(Unary("abs")(modulus), 1), ranges)
    y = expression.evaluate(residues.enter, residues.apply)
    if kind == "fmod" and signed:
        sign = expression.evaluate(lambda leaf: Unary("sign")(leaf).astype(I32), same_op)
        y = Select()(Binary("lt")(sign, 0), y - residues.modulus, y)
    return _asserting(Binary(kind)(y, divisor.astype(I32)), expression, ranges, limits).astype(I64)


def _are_powers_of_two(array: np.ndarray) -> bool:
    return bool(((array > 0) & (array <= 2**31) & (array & (array - 1) == 0)).all())


def _leaf_limits(expression: Expression, ranges: Ranges, signed: bool) -> Interval | None:
    """The widest interval of leaves for which the source's own int64 does not wrap. None if ids would not fit in it."""
    allowed = INT64 if signed else Interval(0, INT64.high)
    for bits in range(31, ID_BITS - 1, -1):
        limits = Interval(-(1 << bits) if signed else 0, (1 << bits) - 1)
        if expression.interval(ranges, limits).within(allowed):
            return limits
    return None


def _asserting(y: Value, expression: Expression, ranges: Ranges, limits: Interval) -> Value:
    """`y`, in a run that keeps the leaves within `limits`."""
    for leaf in expression.leaves:
        if not isinstance(leaf, Const) and not ranges[leaf].within(limits):
            inside = Binary("and")(Binary("ge")(leaf, limits.low), Binary("le")(leaf, limits.high))
            message = f"this remainder is exact only for operands from {limits.low} to {limits.high}"
            y = ops.Assert(message)(y, build.reduce("min", inside))
    return y


@dataclass(frozen=True)
class Residues:
    """Arithmetic on int32 values from 0 to `modulus` - 1, for any positive int32 modulus."""

    modulus: Value
    ranges: Ranges

    def enter(self, x: Value) -> Value:
        if isinstance(x, Const) and isinstance(self.modulus, Const):
            return (x % self.modulus).astype(I32)
        if isinstance(x, Const) and self.ranges.may_overflow(x):
            return self._joined(self.enter(x // 2**30), 2**30, self.enter(x % 2**30))
        return x.astype(I32) % self.modulus

    def apply(self, node: Node, operands: list[Value]) -> Value:
        match node.op:
            case Binary("add"):
                return self.add(*operands)
            case Binary("sub"):
                return same_op(node, operands) % self.modulus
            case Binary("mul"):
                return self.multiply(*operands)
            case ops.Reduce() as reduce:
                return self._sum(reduce, operands[0])
        return same_op(node, operands)

    def add(self, a: Value, b: Value) -> Value:
        return (a - (self.modulus - b)) % self.modulus

    def multiply(self, a: Value, b: Value) -> Value:
        """Long multiplication by the digits of `b`.

        Each step's total may wrap. An estimate of its quotient, from leading bits alone, is off by at most 3/4. So
        the total less that multiple of the modulus is smaller than the modulus, and the wrapped difference is exact.
        """
        modulus, highest = self.modulus, self.ranges[b].high
        if self.ranges[a].high * highest <= INT_MAX:
            return a * b % modulus
        unit = modulus / 2**_LEADING_BITS + 1
        leading_modulus, leading_a = modulus / unit, a / unit
        y = as_value(0)
        for shift in reversed(range(0, highest.bit_length(), _DIGIT_BITS)):
            digit = Binary("and")(Binary("shr")(b, shift), 2**_DIGIT_BITS - 1)
            total = Binary("shl")(y, _DIGIT_BITS) + a * digit
            leading_total = Binary("shl")(y / unit, _DIGIT_BITS) + leading_a * digit
            quotient = (leading_total + leading_modulus / 2) / leading_modulus
            y = (total - quotient * modulus) % modulus
        return y

    def _sum(self, reduce: ops.Reduce, x: Value) -> Value:
        """Many large residues are summed in two halves. Those sums are int64, and so are checked."""
        count = math.prod(x.shape[axis] or 0 for axis in reduce.axes)
        if count * (self.ranges[self.modulus].high - 1) <= INT_MAX:
            return reduce(x) % self.modulus
        high, low = (self.enter(reduce(half.astype(I64))) for half in (x / 2**16, x % 2**16))
        return self._joined(high, 2**16, low)

    def _joined(self, high: Value, base: int, low: Value) -> Value:
        return self.add(self.multiply(high, self.enter(Const(base))), low)
