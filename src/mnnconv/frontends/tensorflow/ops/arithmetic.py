"""Ops that work element by element, and matrix products."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from mnnconv.frontends.recipes import casts, einsum, lookups
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.table import translates
from mnnconv.ir import F32, Const, Value, build, ops

_UNARY: dict[str, ops.UnaryKind] = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh", "Atan": "atan", "Atanh": "atanh",
    "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Erf": "erf", "Exp": "exp", "Expm1": "expm1", "Floor": "floor",
    "Inv": "reciprocal", "Invert": "not", "Log": "log", "Log1p": "log1p", "LogicalNot": "not", "Neg": "neg",
    "Reciprocal": "reciprocal", "Rint": "round", "Rsqrt": "rsqrt", "Sigmoid": "sigmoid", "Sign": "sign", "Sin": "sin",
    "Sinh": "sinh", "Softplus": "softplus", "Sqrt": "sqrt", "Square": "square", "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip
_BINARY: dict[str, ops.BinaryKind] = {
    "Add": "add", "AddV2": "add", "Atan2": "atan2", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
    "Div": "div", "FloorDiv": "floordiv", "FloorMod": "mod", "Greater": "gt", "GreaterEqual": "ge", "LeftShift": "shl",
    "Less": "lt", "LessEqual": "le", "LogicalAnd": "and", "LogicalOr": "or", "Maximum": "max", "Minimum": "min",
    "Mod": "fmod", "Mul": "mul", "Pow": "pow", "RealDiv": "div", "RightShift": "shr", "SquaredDifference": "sqdiff",
    "Sub": "sub", "TruncateMod": "fmod",
}  # fmt: skip

for _name, _unary in _UNARY.items():
    translates(_name)(ops.Unary(_unary))
for _name, _binary in _BINARY.items():
    translates(_name)(ops.Binary(_binary))

_abs, _log = ops.Unary("abs"), ops.Unary("log")
_equal, _max, _min = ops.Binary("eq"), ops.Binary("max"), ops.Binary("min")


@translates("Cast", ignores=["Truncate"])  # which concerns only the floats that we widen
def cast(x: Value, *, DstT: str) -> Value:
    return casts.convert(x, dtype_of(DstT))


# With `incompatible_shape_error` off, shapes that do not broadcast give a scalar. Here they are still an error.
@translates("Equal", ignores=["incompatible_shape_error"])
def equal(a: Value, b: Value) -> Value:
    return _equal(a, b)


@translates("NotEqual", ignores=["incompatible_shape_error"])
def not_equal(a: Value, b: Value) -> Value:
    return ops.Binary("ne")(a, b)


@translates("ApproximateEqual")
def approximately_equal(a: Value, b: Value, *, tolerance: float = 1e-5) -> Value:
    return ops.Binary("lt")(_abs(a - b), tolerance)


@translates("IsNan")
def is_nan(x: Value) -> Value:
    return ops.Unary("not")(_equal(x, x))


@translates("IsInf")
def is_inf(x: Value) -> Value:
    return _equal(_abs(x), math.inf)


@translates("IsFinite")
def is_finite(x: Value) -> Value:
    return ops.Binary("and")(_equal(x, x), ops.Unary("not")(is_inf(x)))


@translates("Round")
def round_to_even(x: Value) -> Value:
    return ops.Unary("round")(x) if x.dtype == F32 else x


@translates("TruncateDiv")
def truncate_div(a: Value, b: Value) -> Value:
    quotient = a / b
    return ops.Unary("sign")(quotient) * ops.Unary("floor")(_abs(quotient)) if a.dtype == F32 else quotient


def _zero_where_zero(x: Value, result: Value) -> Value:
    return ops.Select()(_equal(x, 0), 0, result)


@translates("DivNoNan")
def div_no_nan(a: Value, b: Value) -> Value:
    return _zero_where_zero(b, a / b)


@translates("MulNoNan")
def mul_no_nan(a: Value, b: Value) -> Value:
    return _zero_where_zero(b, a * b)


@translates("Xdivy")
def xdivy(x: Value, y: Value) -> Value:
    return _zero_where_zero(x, x / y)


@translates("Xlogy")
def xlogy(x: Value, y: Value) -> Value:
    return _zero_where_zero(x, x * _log(y))


@translates("Xlog1py")
def xlog1py(x: Value, y: Value) -> Value:
    return _zero_where_zero(x, x * ops.Unary("log1p")(y))


@translates("Erfc")
def erfc(x: Value) -> Value:
    return 1 - ops.Unary("erf")(x)


@translates("Erfinv")
def erfinv(x: Value) -> Value:
    """Winitzki's closed form, which is within 0.2%, then two of Newton's steps on erf."""
    a, logarithm = 0.147, ops.Unary("log1p")(-x * x)
    half = 2 / (math.pi * a) + logarithm / 2
    root = ops.Unary("sqrt")(half * half - logarithm / a)
    y = ops.Unary("sign")(x) * ops.Unary("sqrt")(_max(root - half, 0))
    for _ in range(2):
        y = y - (ops.Unary("erf")(y) - x) * ops.Unary("exp")(y * y) * (math.sqrt(math.pi) / 2)
    return ops.Select()(_equal(_abs(x), 1), x * math.inf, y)


@translates("AddN")
@translates("AccumulateNV2", ignores=["shape"])
def add_all(*terms: Value) -> Value:
    return functools.reduce(operator.add, terms)


@translates("ClipByValue")
def clip(x: Value, low: Value, high: Value) -> Value:
    if x.dtype == F32 and isinstance(low, Const) and isinstance(high, Const) and low.rank == high.rank == 0:
        return ops.Clip(low.array.item(), max(low.array.item(), high.array.item()))(x)
    return _max(_min(x, high), low)


@translates("Relu")
def relu(x: Value) -> Value:
    return ops.RELU(x) if x.dtype == F32 else _max(x, 0)


@translates("Relu6")
def relu6(x: Value) -> Value:
    return ops.RELU6(x) if x.dtype == F32 else _min(_max(x, 0), 6)


@translates("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.2) -> Value:
    return ops.LeakyRelu(float(alpha))(x)


@translates("Elu")
def elu(x: Value) -> Value:
    return ops.Elu()(x)


@translates("Selu")
def selu(x: Value) -> Value:
    return ops.Elu(1.6732632423543772)(x) * 1.0507009873554805


@translates("Softsign")
def softsign(x: Value) -> Value:
    return x / (_abs(x) + 1)


translates("Select")(lookups.select_rows)
translates("SelectV2")(ops.Select())


@translates("Bucketize")
def bucketize(x: Value, *, boundaries: tuple[float, ...]) -> Value:
    return lookups.bucketize(x, np.array(boundaries))


@translates("Cross")
def cross(a: Value, b: Value) -> Value:
    def turned(x: Value, by: int) -> Value:
        return build.take(x, np.roll([0, 1, 2], -by).tolist(), -1)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@translates("MatMul", ignores=["grad_a", "grad_b"])
def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    if a.dtype == b.dtype == F32:
        return ops.MatMul(transpose_a, transpose_b)(a, b)
    # The IR multiplies only float matrices, which would round large integers.
    rows, columns = a.unsqueeze(-1), b.unsqueeze(-3)
    rows = rows.transpose((*range(rows.rank - 3), -2, -3, -1)) if transpose_a else rows
    columns = columns.transpose((*range(columns.rank - 2), -1, -2)) if transpose_b else columns
    return build.reduce("sum", rows * columns, [-2])


@translates("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", ignores=["grad_x", "grad_y", "Ta", "Tb"])
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: str | None = None) -> Value:
    if Tout is not None:
        a, b = a.astype(dtype_of(Tout)), b.astype(dtype_of(Tout))
    return matmul(a, b, transpose_a=adj_x, transpose_b=adj_y)


@translates("Einsum")
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum.einsum(equation, operands)
