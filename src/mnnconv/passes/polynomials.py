"""Small expressions multiplied out, so that a rule can match their algebra however they are written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from mnnconv.ir import F32, Const, Value, ops
from mnnconv.passes.operands import uniform

#: A product of powers of values.
Monomial = frozenset[tuple[Value, int]]
#: The float64 coefficient of each monomial. It is an array where the expression has per-channel constants.
Polynomial = dict[Monomial, np.ndarray]

ONE: Monomial = frozenset()
# Exporters round constants such as 1/sqrt(2) to float32, and some write them with six digits.
TOLERANCE = 1e-5
MAX_DEPTH = 6
MAX_COEFFICIENT = 1 << 16
MAX_TERMS = 16

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "pow", "sqdiff", "neg", "square", "reciprocal"})


def monomial(*factors: Value) -> Monomial:
    return frozenset(Counter(factors).items())


def arithmetic_sources(y: Value, depth: int) -> list[Value]:
    """`y` and the variables that reach it through at most `depth` steps of arithmetic, the nearest first."""
    found, frontier = {y: None}, [y]
    for _ in range(depth):
        frontier = [x for v in frontier if _is_arithmetic(v) for x in v.inputs if not x.fixed and x not in found]
        found.update(dict.fromkeys(frontier))
    return list(found)


def expand(y: Value, *variables: Value, units: Mapping[Value, float] | None = None) -> Polynomial | None:
    """`y` as a polynomial in `variables`, if it is one. A variable with a unit stands for that multiple of itself."""
    known: dict[Value, Polynomial | None] = {x: {monomial(x): np.array((units or {}).get(x, 1.0))} for x in variables}

    def visit(x: Value, depth: int) -> Polynomial | None:
        if isinstance(x, Const):
            return {ONE: x.array.astype(float)} if 0 < x.array.size <= MAX_COEFFICIENT else None
        if x not in known and depth and _is_arithmetic(x):
            operands = [p for operand in x.inputs if (p := visit(operand, depth - 1))]
            known[x] = _combine(x, *operands) if len(operands) == len(x.inputs) else None
        return known.get(x)

    with np.errstate(all="ignore"):
        result = visit(y, MAX_DEPTH)
    return result if result and all(np.isfinite(c).all() for c in result.values()) else None


def equals(p: Polynomial | None, wanted: Mapping[Monomial, float | np.ndarray]) -> bool:
    return p is not None and all(np.allclose(p.get(m, 0), wanted.get(m, 0), TOLERANCE, 0) for m in {*p, *wanted})


def multiple(p: Polynomial | None, pattern: Mapping[Monomial, float]) -> tuple[np.ndarray, np.ndarray] | None:
    """(a, b) where p == a * pattern + b."""
    first = next(iter(pattern))
    if p is None or first not in p:
        return None
    a, b = p[first] / pattern[first], p.get(ONE, np.zeros(()))
    return (a, b) if equals(p, {m: a * c for m, c in pattern.items()} | {ONE: b}) else None


def scaled(y: Value, a: np.ndarray, b: np.ndarray, like: Value) -> Value | None:
    """y * a + b, if that has the shape of `like`."""
    y = y if np.allclose(a, 1, 2e-7, 0) else y * a
    y = y + b if b.any() else y
    return y if y.shape == like.shape else None


def _is_arithmetic(y: Value) -> bool:
    op = y.op
    return isinstance(op, ops.Binary | ops.Unary) and op.kind in _ARITHMETIC and y.dtype == F32


def _combine(y: Value, a: Polynomial, b: Polynomial | None = None) -> Polynomial | None:
    match y.op, b:
        case ops.Unary("neg"), _:
            return _sum({}, a, -1)
        case ops.Unary("square"), _:
            return _product(a, a)
        case ops.Unary("reciprocal"), _:
            return _reciprocal(a)
        case ops.Binary("add" | "sub" as kind), dict(b):
            return _sum(a, b, 1 if kind == "add" else -1)
        case ops.Binary("sqdiff"), dict(b):
            return _product(_sum(a, b, -1), _sum(a, b, -1))
        case ops.Binary("mul"), _:
            return _product(a, b)
        case ops.Binary("div"), dict(b):
            return _product(a, _reciprocal(b))
        case ops.Binary("pow"), _ if uniform(y.inputs[1]) == 3 and y.shape == y.inputs[0].shape:
            return _product(a, _product(a, a))
    return None


def _sum(a: Polynomial, b: Polynomial, sign: int) -> Polynomial:
    return a | {m: a.get(m, 0) + sign * c for m, c in b.items()}


def _product(a: Polynomial, b: Polynomial | None) -> Polynomial | None:
    if b is None or len(a) * len(b) > MAX_TERMS:
        return None
    result: Polynomial = {}
    for m, c in a.items():
        for n, d in b.items():
            powers = Counter(dict(m))
            powers.update(dict(n))
            key = frozenset(powers.items())  # x / x keeps a zeroth power, as it is not 1 everywhere
            result[key] = result.get(key, 0) + c * d
    return result


def _reciprocal(a: Polynomial) -> Polynomial | None:
    return {frozenset((x, -power) for x, power in m): 1 / c for m, c in a.items()} if len(a) == 1 else None
