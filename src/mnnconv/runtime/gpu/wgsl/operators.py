"""C's conversions and operators on numbers. Constants are folded.

A shader compiler may assume that no float is NaN, so a comparison of floats also looks at their bits.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.wgsl.types import Number, Type, UntranslatableError, common, number
from mnnconv.runtime.gpu.wgsl.values import Value, Writer, constant

INFINITY_BITS = 0x7F800000

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,  # which is truncated on its way back to an integer
    "%": np.fmod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
}


def convert(x: Value, to: Type) -> Value:
    """A true scalar is 1, and a true lane of a vector is -1."""
    if x.type == to:
        return x
    source, t = x.number, number(to)
    if source.lanes not in (1, t.lanes):
        raise UntranslatableError(f"cannot convert {source} to {t}")
    negated = source.scalar == "bool" and source.lanes > 1
    if x.known is not None:
        return constant(t, -x.known.astype(int) if negated else x.known)
    if source.lanes < t.lanes:
        return Value(t, f"{t}({convert(x, Number(t.scalar)).code})")
    if negated:
        return convert(Value(t.of("int"), f"(-{t.of('int')}({x.code}))"), t)
    if t.scalar == "bool":
        return Value(t, f"({magnitude_bits(x).code if source.floating else x.code} != {_zero(source)})")
    if t.small:
        as_word = t.of("int" if t.dtype.kind == "i" else "uint")
        return Value(t, f"{t}(extractBits({as_word}({convert(x, t.of('int')).code}), 0u, {8 * t.dtype.itemsize}u))")
    return Value(t, x.code if str(source) == str(t) else f"{t}({x.code})")


def _zero(t: Number) -> str:
    return f"{t.of('uint') if t.floating else t}()"


def truth(x: Value) -> Value:
    return convert(x, x.number.of("bool"))


def mask(x: Value) -> Value:
    """The condition of a selection, which in a vector is each lane's sign."""
    t = x.number
    if t.lanes == 1 or t.scalar == "bool":
        return truth(x)
    return Value(t.of("bool"), f"({convert(x, t.of('int')).code} < {t.of('int')}())")


def magnitude_bits(x: Value) -> Value:
    """The bits of a float without its sign. Those of NaN are above infinity's."""
    t = x.number.of("uint")
    return Value(t, f"(bitcast<{t}>({convert(x, t.of('float')).code}) & {t}(0x7fffffffu))")


def unary(op: str, x: Value) -> Value:
    if op == "!":
        x = truth(x)
        return Value(x.type, f"(!{x.code})") if x.known is None else constant(x.number, ~x.known)
    t = common(x.number)
    x = convert(x, t)
    if op == "+":
        return x
    if x.known is not None:
        return constant(t, -x.known if op == "-" else ~x.known)
    return Value(t, f"({t}() - {x.code})" if op == "-" and t.scalar == "uint" else f"({op}{x.code})")


def binary(out: Writer, op: str, a: Value, b: Value) -> Value:
    shift = op in ("<<", ">>")
    logical = op in ("&", "|") and a.type == b.type and a.number.scalar == "bool"
    t = a.number if logical else common(a.number) if shift else common(a.number, b.number)
    a, b = convert(a, t), convert(b, t.of("uint") if shift else t)
    if a.known is not None and b.known is not None:
        with np.errstate(all="ignore"):
            if op in _COMPARISONS:
                return constant(t.of("bool"), _COMPARISONS[op](a.known, b.known))
            return constant(t, _ARITHMETIC[op](a.known, b.known))
    if op in _COMPARISONS:
        return _float_comparison(out, op, a, b) if t.floating else Value(t.of("bool"), f"({a.code} {op} {b.code})")
    if op == "+" and not t.floating:
        for x, other in ((a, b), (b, a)):
            if x.known is not None and not x.known.any():
                return other
    if op == "%" and t.scalar == "int":  # Vulkan and OpenGL leave the remainder of a negative number undefined
        a, b = out.reusable(a), out.reusable(b)
        return Value(t, f"({a.code} - {a.code} / {b.code} * {b.code})")
    return Value(t, f"({a.code} {op} {b.code})")


def _float_comparison(out: Writer, op: str, a: Value, b: Value) -> Value:
    if op == "!=":
        return unary("!", _float_comparison(out, "==", a, b))
    a, b = out.reusable(a), out.reusable(b)
    highest = constant(a.number.of("uint"), INFINITY_BITS)
    unknown = {x.code: x for x in (a, b) if x.known is None}.values()
    terms = [f"({a.code} {op} {b.code})", *(binary(out, "<=", magnitude_bits(x), highest).code for x in unknown)]
    return Value(a.number.of("bool"), f"({' & '.join(terms)})")


def joint_type(a: Value, b: Value, condition: Value) -> Type:
    """The type of `condition ? a : b`."""
    if a.type == b.type and not isinstance(a.type, Number):
        return a.type
    t = a.number if a.type == b.type else common(a.number, b.number)
    return Number(t.scalar, max(t.lanes, condition.number.lanes))


def select(condition: Value, a: Value, b: Value) -> Value:
    t = joint_type(a, b, condition)
    return Value(t, f"select({convert(b, t).code}, {convert(a, t).code}, {mask(condition).code})")
