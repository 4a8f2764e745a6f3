"""Elementwise ops, activations and reductions."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from mnnconv.frontends.recipes import casts, logits, lookups
from mnnconv.frontends.tflite.storage import Complex, folded
from mnnconv.frontends.tflite.table import NO_ACTIVATION, activate, axis_of, clamp, known, translates
from mnnconv.ir import BOOL, F32, Const, Value, build, normal_axis, ops
from mnnconv.ir.types import require

_UNARY: dict[str, ops.UnaryKind] = {
    "ABS": "abs",
    "CEIL": "ceil",
    "COS": "cos",
    "EXP": "exp",
    "FLOOR": "floor",
    "HARD_SWISH": "hardswish",
    "LOG": "log",
    "LOGICAL_NOT": "not",
    "LOGISTIC": "sigmoid",
    "NEG": "neg",
    "ROUND": "round",
    "RSQRT": "rsqrt",
    "SIGN": "sign",
    "SIN": "sin",
    "SQRT": "sqrt",
    "SQUARE": "square",
    "TANH": "tanh",
    "FlexErf": "erf",
}
_BINARY: dict[str, ops.BinaryKind] = {
    "ADD": "add",
    "ATAN2": "atan2",
    "BITWISE_XOR": "xor",
    "DIV": "div",
    "EQUAL": "eq",
    "FLOOR_DIV": "floordiv",
    "FLOOR_MOD": "mod",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "MUL": "mul",
    "NOT_EQUAL": "ne",
    "POW": "pow",
    "RIGHT_SHIFT": "shr",
    "SQUARED_DIFFERENCE": "sqdiff",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_MULTIPLY": "mul",
    "SUB": "sub",
}
_ON_BOOL: dict[ops.BinaryKind, ops.BinaryKind] = {"add": "or", "mul": "and"}
_CLAMPS = {"RELU": ops.RELU, "RELU6": ops.RELU6, "RELU_0_TO_1": ops.Clip(0.0, 1.0), "RELU_N1_TO_1": ops.Clip(-1.0, 1.0)}
_REDUCTIONS: dict[str, ops.ReduceKind] = {
    "MEAN": "mean",
    "REDUCE_ALL": "min",
    "REDUCE_ANY": "max",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "prod",
    "SUM": "sum",
}


def unary(kind: ops.UnaryKind, x: Value) -> Value:
    return ops.Unary(kind)(x)


def binary(kind: ops.BinaryKind, a: Value, b: Value, *, fused_activation_function: int = NO_ACTIVATION) -> Value:
    y = ops.Binary(_ON_BOOL.get(kind, kind) if a.dtype == BOOL else kind)(folded(a), folded(b))
    return activate(y, fused_activation_function)


def relu(clip: ops.Clip, x: Value) -> Value:
    return clamp(x, clip)


def reduce(kind: ops.ReduceKind, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return build.reduce(kind, x, known(axes, "axes that are") if x.rank else (), keep_dims)


for _function, _kinds in ((unary, _UNARY), (binary, _BINARY), (relu, _CLAMPS), (reduce, _REDUCTIONS)):
    for _name, _kind in _kinds.items():
        translates(_name)(functools.partial(_function, _kind))  # type: ignore[arg-type]


@translates("DENSIFY", "DEQUANTIZE", "QUANTIZE")
def restore(x: Value) -> Value:
    """The identity on real numbers: the input and output tensors carry their own quantization."""
    return x


@translates("CAST", ignores=("in_data_type", "out_data_type"))
def cast(x: Value | Complex, *, dtype: np.dtype | None) -> Value | Complex:
    """A `dtype` of None is complex. A cast to any other drops the imaginary part."""
    if dtype is None:
        return x if isinstance(x, Complex) else Complex(x.astype(F32), build.full(x.dims(), 0))
    return casts.convert(x.real if isinstance(x, Complex) else x, dtype)


@translates("ADD_N")
def add_n(*terms: Value) -> Value:
    return functools.reduce(operator.add, terms)


@translates("SELECT")
def select(condition: Value, a: Value, b: Value) -> Value:
    return lookups.select_rows(condition, a, b)


@translates("SELECT_V2")
def select_v2(condition: Value, a: Value, b: Value) -> Value:
    return ops.Select()(condition, a, b)


@translates("ELU")
def elu(x: Value) -> Value:
    return ops.Elu()(x)


@translates("GELU")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    return ops.Unary("gelu_tanh" if approximate else "gelu")(x)


@translates("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0.0) -> Value:
    return ops.LeakyRelu(alpha)(x)


@translates("PRELU")
def prelu(x: Value, alpha: Value) -> Value:
    alpha = folded(alpha)
    if isinstance(alpha, Const) and alpha.rank <= x.rank:
        if alpha.array.size == 1:
            return ops.LeakyRelu(alpha.array.item())(x)
        if alpha.array.size == alpha.shape[-1] == x.shape[-1]:
            return ops.PRelu(x.rank - 1)(x, alpha.reshape(-1))
    return ops.RELU(x) + alpha * ops.Binary("min")(x, 0.0)


@translates("SOFTMAX")
def softmax(x: Value, *, beta: float = 0.0) -> Value:
    return ops.Softmax(x.rank - 1)(x if beta == 1 else x * beta)


@translates("LOG_SOFTMAX")
def log_softmax(x: Value) -> Value:
    return logits.log_softmax(x)


@translates("L2_NORMALIZATION")
def l2_normalization(x: Value, *, fused_activation_function: int = NO_ACTIVATION) -> Value:
    norm = ops.Unary("sqrt")(build.reduce("sum", x * x, [-1], keepdims=True))
    return activate(x / ops.Binary("max")(norm, 1e-6), fused_activation_function)


@translates("FAKE_QUANT")
def fake_quant(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    """Rounds to a grid from about `min` to about `max`, shifted so that zero lies on it."""
    require(2 <= num_bits <= 16 and min < max, "the range or the number of bits is wrong")
    steps = 2**num_bits - (2 if narrow_range else 1)
    scale = (F32.type(max) - F32.type(min)) / F32.type(steps)
    zero = int(np.clip(math.floor(-F32.type(min) / scale + 0.5), 0, steps))
    low, high = -zero * scale, (steps - zero) * scale
    return ops.Unary("floor")((ops.Clip(float(low), float(high))(x) - low) * (1 / scale) + 0.5) * scale + low


# The output tensor's type says what `output_type` does.
@translates("ARG_MAX", ignores=("output_type",))
def arg_max(x: Value, axis: Value) -> Value:
    return ops.ArgReduce(normal_axis(axis_of(axis), x.rank), "max")(x)


@translates("ARG_MIN", ignores=("output_type",))
def arg_min(x: Value, axis: Value) -> Value:
    return ops.ArgReduce(normal_axis(axis_of(axis), x.rank), "min")(x)


@translates("CUMSUM")
def cumsum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return ops.CumSum(normal_axis(axis_of(axis), x.rank), exclusive, reverse)(x)


@translates("TOPK_V2")
def top_k(x: Value, k: Value) -> tuple[Value, ...]:
    return ops.TopK(x.rank - 1).apply(x, k.reshape())
