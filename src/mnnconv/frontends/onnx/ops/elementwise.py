"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.onnx.tensors import dtype_of
from mnnconv.frontends.recipes import casts
from mnnconv.ir import F32, I64, INT_MAX, Const, Value, ops
from mnnconv.ir.ops import Binary, Select, Unary

_UNARY: dict[str, ops.UnaryKind] = {
    "Abs": "abs", "Neg": "neg", "Sign": "sign", "Not": "not", "BitwiseNot": "not",
    "Floor": "floor", "Ceil": "ceil", "Round": "round", "Sqrt": "sqrt", "Reciprocal": "reciprocal",
    "Exp": "exp", "Expm1": "expm1", "Log": "log", "Log1p": "log1p", "Erf": "erf",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
    "Sigmoid": "sigmoid", "Softplus": "softplus", "HardSwish": "hardswish",
}  # fmt: skip

_BINARY: dict[str, ops.BinaryKind] = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge",
    "And": "and", "Or": "or", "Xor": "xor", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
}  # fmt: skip

_VARIADIC: dict[str, ops.BinaryKind] = {"Sum": "add", "Max": "max", "Min": "min"}


def _unary(kind: ops.UnaryKind, x: Value, /) -> Value:
    return Unary(kind)(x)


def _binary(kind: ops.BinaryKind, a: Value, b: Value, /) -> Value:
    return Binary(kind)(a, b)


def _variadic(kind: ops.BinaryKind, first: Value, /, *others: Value) -> Value:
    return functools.reduce(Binary(kind), others, first)


for _name, _unary_kind in _UNARY.items():
    translates(_name)(functools.partial(_unary, _unary_kind))
for _name, _kind in _BINARY.items():
    translates(_name)(functools.partial(_binary, _kind))
for _name, _kind in _VARIADIC.items():
    translates(_name)(functools.partial(_variadic, _kind))


def saturated(bound: Value) -> Value:
    """Exporters write int64's extremes for "no bound". The file's integers are int32, whose extremes say the same."""
    if isinstance(bound, Const) and bound.dtype == I64:
        extreme = (bound.array >= 2**62) | (bound.array <= -(2**62))
        if extreme.any():
            return Const(np.where(extreme, np.sign(bound.array) * INT_MAX, bound.array))
    return bound


@translates("Mean")
def mean(first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))


@translates("Pow")
def power(x: Value, exponent: Value) -> Value:
    if x.dtype != F32 and exponent.dtype == F32:
        whole = isinstance(exponent, Const) and np.all((exponent.array % 1 == 0) & (exponent.array >= 0))
        if not whole:
            return _integer_to_float_power(x, exponent)
    return Binary("pow")(x, exponent.astype(x.dtype))


def _integer_to_float_power(x: Value, exponent: Value) -> Value:
    """float32 would round a result above 2**24, so the exponents that are whole numbers are taken as integers."""
    whole = Binary("eq")(Unary("floor")(exponent), exponent)
    exact = Binary("pow")(x, Select()(whole, exponent, 0).astype(x.dtype))
    rounded = _truncated(Binary("pow")(x.astype(F32), Select()(whole, 0, exponent))).astype(x.dtype)
    return Select()(whole, exact, rounded)


def _truncated(y: Value) -> Value:
    """Nudged away from zero, so that a whole power which a kernel gives a last bit too small is not cut down."""
    return y + Unary("sign")(y) * Binary("min")(Unary("abs")(y) * 2.0**-21, 0.25)


@translates("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return Binary("fmod" if fmod else "mod")(a, b)


@translates("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    kinds: dict[str, ops.BinaryKind] = {"LEFT": "shl", "RIGHT": "shr"}
    return Binary(option("direction", direction, kinds))(x, amount)


@translates("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return Select()(condition, a, b)


@translates("IsNaN")
def is_nan(x: Value) -> Value:
    return Binary("ne")(x, x)


@translates("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return Binary("eq")(Unary("abs")(x), math.inf)
    if detect_negative or detect_positive:
        return Binary("eq")(x, math.inf if detect_positive else -math.inf)
    return Binary("gt")(x, math.inf)


# The ignored attributes concern 8-bit floats, which are refused.
@translates("Cast", ignores=("saturate", "round_mode"))
def cast(x: Value, *, to: int) -> Value:
    return casts.convert(x, dtype_of(to))


@translates("CastLike", ignores=("saturate", "round_mode"))
def cast_like(x: Value, like: Value) -> Value:
    return casts.convert(x, like.dtype)


@translates("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if dtype == x.dtype or x.dtype.itemsize == dtype.itemsize == 1:
        return x.astype(dtype)
    raise UnsupportedError(f"reading the bits of {x.dtype} as {dtype} is not supported")


@translates("Clip")
def clip(
    x: Value, low: Value | None = None, high: Value | None = None, *, min: float = -math.inf, max: float = math.inf
) -> Value:
    if x.dtype == F32 and all(bound is None or isinstance(bound, Const) for bound in (low, high)):
        limit = float(np.finfo(F32).max)
        lowest, highest = min if low is None else low.items[0], max if high is None else high.items[0]
        return ops.Clip(-math.inf if lowest == -limit else lowest, math.inf if highest == limit else highest)(x)
    x = x if low is None else Binary("max")(x, low.reshape())
    return x if high is None else Binary("min")(x, high.reshape())


@translates("Identity")
def identity(x: Value) -> Value:
    return x
