"""Arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.table import aten, aten_view, cast, fixed, promoted, refuse_training
from mnnconv.frontends.recipes.axes import along
from mnnconv.ir import BOOL, F32, Const, Type, Value, build, ops
from mnnconv.ir.ops import Binary, Select, Unary

_UNARY: dict[str, ops.UnaryKind] = {
    "abs": "abs", "neg": "neg", "sign sgn": "sign", "square": "square", "bitwise_not": "not",
    "sqrt": "sqrt", "rsqrt": "rsqrt", "reciprocal": "reciprocal", "exp": "exp", "expm1": "expm1", "log": "log",
    "log1p": "log1p", "erf": "erf", "sin": "sin", "cos": "cos", "tan": "tan", "asin": "asin", "acos": "acos",
    "atan": "atan", "sinh": "sinh", "cosh": "cosh", "tanh": "tanh", "asinh": "asinh", "acosh": "acosh",
    "atanh": "atanh", "sigmoid": "sigmoid", "hardswish": "hardswish", "silu": "silu",
}  # fmt: skip
_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "floor": lambda x: _rounded("floor", x),
    "ceil": lambda x: _rounded("ceil", x),
    "trunc": lambda x: _truncated(x),
    "log2": lambda x: Unary("log")(x) * (1 / math.log(2)),
    "log10": lambda x: Unary("log")(x) * (1 / math.log(10)),
    "exp2": lambda x: Binary("pow")(2.0, x),
    "erfc": lambda x: 1 - Unary("erf")(x),
    "hardsigmoid": lambda x: ops.Clip(0.0, 1.0)(x * (1 / 6) + 0.5),
    "mish": lambda x: x * Unary("tanh")(Unary("softplus")(x)),
    "log_sigmoid": lambda x: -Unary("softplus")(-x),
    "logical_not": lambda x: Unary("not")(x),
}
_BINARY: dict[str, ops.BinaryKind] = {
    "mul": "mul", "true_divide": "div", "floor_divide": "floordiv", "remainder": "mod", "fmod": "fmod",
    "atan2": "atan2", "maximum max.other": "max", "minimum min.other": "min",
    "bitwise_and logical_and __and__": "and", "bitwise_or logical_or __or__": "or",
    "bitwise_xor logical_xor __xor__": "xor", "bitwise_left_shift __lshift__": "shl",
    "bitwise_right_shift __rshift__": "shr",
}  # fmt: skip
_COMPARISONS: tuple[ops.BinaryKind, ...] = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_BOOLS: dict[str, ops.BinaryKind] = {"add": "or", "mul": "and"}


def _unary(function: Callable[[Value], Value], x: Value, /, *, result: Type) -> Value:
    return function(cast(x, result.dtype))


def _binary(kind: ops.BinaryKind, x: Any, /, *, other: Any, result: Type) -> Value:
    kind = _ON_BOOLS.get(kind, kind) if result.dtype == BOOL else kind
    return Binary(kind)(cast(x, result.dtype), cast(other, result.dtype))


def _compare(kind: ops.BinaryKind, x: Value, /, *, other: Any) -> Value:
    return Binary(kind)(*promoted(x, other))


for _names, _function in ({names: Unary(kind) for names, kind in _UNARY.items()} | _FORMULAS).items():
    aten(_names)(partial(_unary, _function))
for _names, _kind in _BINARY.items():
    aten(_names)(partial(_binary, _kind))
for _kind in _COMPARISONS:
    aten(_kind)(partial(_compare, _kind))


def _rounded(kind: ops.UnaryKind, x: Value) -> Value:
    return Unary(kind)(x) if x.dtype == F32 else x


def _truncated(x: Value) -> Value:
    return Unary("sign")(x) * Unary("floor")(Unary("abs")(x)) if x.dtype == F32 else x


def scaled(x: Any, factor: Any, result: Type) -> Any:
    return x if factor == 1 else cast(x, result.dtype) * cast(factor, result.dtype)


@aten("round")
def round_(x: Value, *, decimals: int = 0) -> Value:
    return _rounded("round", x * 10.0**decimals) / 10.0**decimals if decimals else _rounded("round", x)


@aten("add")
def add(x: Any, *, other: Any, alpha: Any = 1, result: Type) -> Value:
    return _binary("add", x, other=scaled(other, alpha, result), result=result)


@aten("sub")
def sub(x: Any, *, other: Any, alpha: Any = 1, result: Type) -> Value:
    return _binary("sub", x, other=scaled(other, alpha, result), result=result)


@aten("rsub")
def rsub(x: Any, *, other: Any, alpha: Any = 1, result: Type) -> Value:
    return sub(other, other=x, alpha=alpha, result=result)


@aten("addcmul")
def add_product(x: Value, *, tensor1: Value, tensor2: Value, value: Any = 1, result: Type) -> Value:
    return add(x, other=_binary("mul", tensor1, other=tensor2, result=result), alpha=value, result=result)


@aten("div")
def div(x: Any, *, other: Any, rounding_mode: str | None = None, result: Type) -> Value:
    y = _binary("floordiv" if rounding_mode == "floor" else "div", x, other=other, result=result)
    return _truncated(y) if rounding_mode == "trunc" else y


@aten("pow")
def power(x: Any, *, exponent: Any, result: Type) -> Value:
    return _binary("pow", x, other=exponent, result=result)


@aten("isnan")
def is_nan(x: Value) -> Value:
    return Binary("ne")(x, x)


@aten("isinf")
def is_inf(x: Value) -> Value:
    return Binary("eq")(Unary("abs")(x.astype(F32)), math.inf)


@aten("signbit")
def sign_bit(x: Value) -> Value:
    """The reciprocal tells the two zeros apart."""
    x = x.astype(F32)
    return Binary("lt")(Select()(Binary("eq")(x, 0), 1 / x, x), 0)


@aten("copysign")
def copy_sign(x: Value, *, other: Any) -> Value:
    size = Unary("abs")(x.astype(F32))
    return Select()(sign_bit(cast(other, F32)), -size, size)


@aten("hypot")
def hypotenuse(x: Value, *, other: Value) -> Value:
    """Scaled, so that no square overflows."""
    a, b = (Unary("abs")(side) for side in promoted(x, other))
    long, short = Binary("max")(a, b), Binary("min")(a, b)
    return long * Unary("sqrt")(1 + Unary("square")(Select()(Binary("eq")(a, b), 1.0, short / long)))


def _extreme_number(kind: ops.BinaryKind, x: Value, /, *, other: Value) -> Value:
    a, b = promoted(x, other)
    return Select()(is_nan(a), b, Select()(is_nan(b), a, Binary(kind)(a, b)))


aten("fmax")(partial(_extreme_number, "max"))
aten("fmin")(partial(_extreme_number, "min"))


@aten("where")
def where(condition: Value, *, x: Any, other: Any, result: Type) -> Value:
    return Select()(condition.astype(BOOL), cast(x, result.dtype), cast(other, result.dtype))


@aten("masked_fill")
def masked_fill(x: Value, *, mask: Value, value: Any) -> Value:
    return Select()(mask.astype(BOOL), cast(value, x.dtype), x)


@aten("clamp clip clamp_min clamp_max")
def clamp(x: Value, *, min: Any = None, max: Any = None, result: Type) -> Value:
    y = cast(x, result.dtype)
    if y.dtype == F32 and not isinstance(min, Value) and not isinstance(max, Value):
        return ops.Clip(-math.inf if min is None else float(min), math.inf if max is None else float(max))(y)
    y = y if min is None else Binary("max")(y, cast(min, y.dtype))
    return y if max is None else Binary("min")(y, cast(max, y.dtype))


aten("relu")(lambda x: clamp(x, min=0, result=x.type))
aten("relu6")(lambda x: clamp(x, min=0, max=6, result=x.type))


@aten("hardtanh")
def hardtanh(x: Value, *, min_val: float = -1, max_val: float = 1) -> Value:
    return clamp(x, min=min_val, max=max_val, result=x.type)


@aten("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise UnsupportedError(f"the approximation {approximate!r} is not supported")
    return Unary("gelu" if approximate == "none" else "gelu_tanh")(x)


@aten("leaky_relu")
def leaky_relu(x: Value, *, negative_slope: float = 0.01) -> Value:
    return ops.LeakyRelu(float(fixed(negative_slope, "the slope")))(x)


@aten("prelu")
def prelu(x: Value, *, weight: Value) -> Value:
    if isinstance(weight, Const):
        return ops.LeakyRelu(weight.items[0])(x) if weight.array.size == 1 else ops.PRelu()(x, weight)
    slope = weight.reshape() if weight.type.size == 1 else along(weight, 1, x.rank)
    return Select()(Binary("lt")(x, 0), x * slope, x)


@aten("elu")
def elu(x: Value, *, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale == 1:
        return scaled(ops.Elu(float(alpha))(x), scale, x.type)
    return Select()(Binary("gt")(x, 0), x, Unary("expm1")(x * input_scale) * alpha) * scale


@aten("softplus")
def softplus(x: Value, *, beta: float = 1, threshold: float = 20) -> Value:
    """From the default threshold on, softplus is the identity in float32 anyway."""
    inner = scaled(x, beta, x.type)
    y = scaled(Unary("softplus")(inner), 1 / beta, x.type)
    return y if threshold >= 20 else Select()(Binary("gt")(inner, threshold), x, y)


@aten("glu")
def glu(x: Value, *, dim: int = -1) -> Value:
    values, gates = build.split(x, dim, [x.dim(dim) // 2] * 2)
    return values * Unary("sigmoid")(gates)


@aten_view("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(x: Value, *, p: float, train: bool | None) -> Value:
    if p and train is not False:
        refuse_training("dropout is random")
    return x


@aten("native_dropout")
def native_dropout(x: Value, *, p: float, train: bool | None) -> tuple[Value, Value]:
    return dropout(x, p=p, train=train), build.full(x.dims(), 1, BOOL)
