"""The rewrites of int64 ops ahead of lowering."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from mnnconv.ir import BOOL, F32, I64, INT_MAX, Const, Node, Value, ancestors, named, ops
from mnnconv.ir.ops import Binary, Select, Unary
from mnnconv.schema.idioms import same
from mnnconv.schema.integers import modular
from mnnconv.schema.integers.ranges import Interval, Ranges

# A power up to this one is written as products.
_MAX_EXPONENT = 8
_MASKS = Interval(0, INT_MAX)
_REMAINDERS: dict[object, ops.BinaryKind] = {Binary("div"): "fmod", Binary("floordiv"): "mod"}
# What a cast to int64 gives for NaN and the infinities, where it is not an error. x86 gives the lowest integer; this
# leaves room for arithmetic.
_UNDEFINED = -(2.0**30)


class Int64Rule:
    """A rule for `ir.rewrite`."""

    def __init__(self) -> None:
        self._ranges = Ranges()
        self._finite: dict[Value, Value] = {}

    def __call__(self, node: Node) -> Value | None:
        if not any(x.dtype == I64 for x in node.inputs[node.op.data]):
            return None
        match node.op, node.inputs:
            case Binary("mod" | "fmod" as kind), [x, divisor]:
                return modular.remainder(kind, x, divisor, self._ranges)
            case Binary("sub"), [x, multiple] if found := _spelled_remainder(x, multiple):
                return modular.remainder(found[0], x, found[1], self._ranges)
            case Binary("and"), [x, Const() as mask] | [Const() as mask, x] if self._ranges[mask].within(_MASKS):
                return modular.low_bits(x, mask, self._ranges)
            case ops.Cast(dtype), [x] if dtype == F32:
                return self._float_product(x)
            case Select() | Binary("min" | "max"), _:
                return self._allowing_undefined(node)
        return _as_arithmetic(node) if self._ranges.may_overflow(node.outputs[0]) else None

    def _float_product(self, x: Value) -> Value | None:
        """A product that is cast to float, such as `(1 - mask) * -10000`, is multiplied as floats."""
        expression = modular.Expression.find(x, self._ranges, modular.is_product)
        return expression.evaluate(lambda leaf: leaf.astype(F32), modular.same_op) if expression else None

    def _allowing_undefined(self, node: Node) -> Value | None:
        """A selection or a clamp may discard the cast of an infinity, as T5's position buckets do with log(0).

        Such a cast must not be an error, so its input is made finite first.
        """

        def is_boundary(x: Value) -> bool:
            return x in self._finite or x.dtype not in (I64, BOOL) or x.op is None or not x.op.elementwise

        for earlier in ancestors(node.inputs, stop=is_boundary):
            inputs = [self._finite.get(x, x) for x in earlier.inputs]
            with named(earlier.name):
                if earlier.op == ops.Cast(I64) and inputs[0].dtype == F32:
                    inputs = [Select()(Binary("lt")(Unary("abs")(inputs[0]), math.inf), inputs[0], _UNDEFINED)]
                y = earlier.output if tuple(inputs) == earlier.inputs else earlier.op(*inputs)
            self._finite[earlier.output] = self._finite[y] = y
        inputs = [self._finite.get(x, x) for x in node.inputs]
        if tuple(inputs) == node.inputs:
            return None
        y = node.op(*inputs)
        self._finite[y] = y
        return y


def _spelled_remainder(x: Value, multiple: Value) -> tuple[ops.BinaryKind, Value] | None:
    """The kind and the divisor, if `x - multiple` is `x - (x / divisor) * divisor`."""
    if multiple.op == Binary("mul"):
        for quotient, divisor in (multiple.inputs, multiple.inputs[::-1]):
            if quotient.op in _REMAINDERS and quotient.inputs[0] is x and same(quotient.inputs[1], divisor):
                return _REMAINDERS[quotient.op], divisor
    return None


def _as_arithmetic(node: Node) -> Value | None:
    """The op as sums, products and powers, which a file can mark as int64 and a modulus can reduce."""
    match node.op, node.inputs:
        case Unary("neg"), [x]:
            return 0 - x
        case Unary("abs"), [x]:
            return Binary("max")(x, 0 - x)
        case Unary("square"), [x]:
            return x * x
        case Binary("sqdiff"), [a, b]:
            difference = a - b
            return difference * difference
        case Binary("shl"), [x, amount]:
            return x * Binary("pow")(np.int64(2), amount)
        case Binary("pow"), [x, Const(exponent)] if exponent.ndim <= x.rank and exponent.size == 1:
            if 1 <= exponent.item() <= _MAX_EXPONENT:
                return functools.reduce(operator.mul, [x] * exponent.item())
    return None
