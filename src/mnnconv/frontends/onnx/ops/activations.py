"""Activation functions, and the softmax family."""

from __future__ import annotations

from collections.abc import Callable

from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.recipes.axes import along
from mnnconv.ir import F32, Const, Value, build, normal_axis, ops
from mnnconv.ir.ops import Binary, Select, Unary

# Below this, exp is no normal float32, and a kernel may give its smallest result in place of zero.
_UNDERFLOW = -87.0


@translates("Relu")
def relu(x: Value) -> Value:
    return ops.RELU(x) if x.dtype == F32 else Binary("max")(x, 0)


@translates("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.LeakyRelu(alpha)(x)


@translates("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    if isinstance(slope, Const) and x.dtype == F32 and slope.rank <= x.rank:
        varying = [axis for axis, n in enumerate(slope.shape, x.rank - slope.rank) if n != 1]
        if not varying:
            return ops.LeakyRelu(slope.items[0])(x)
        if len(varying) == 1 and x.shape[varying[0]] != 1:
            return ops.PRelu(varying[0])(x, slope.reshape(-1))
    return Select()(Binary("lt")(x, 0), x * slope, x)


@translates("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.Elu(alpha)(x)


@translates("Selu")
def selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return ops.Elu(alpha)(x) * gamma


@translates("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.RELU(x) + Binary("min")(Unary("expm1")(x / alpha) * alpha, 0)


@translates("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    kinds: dict[str, ops.UnaryKind] = {"none": "gelu", "tanh": "gelu_tanh"}
    return Unary(option("approximate", approximate, kinds))(x)


@translates("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.Clip(0.0, 1.0)(x * alpha + beta)


@translates("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return Unary("silu")(x) if alpha == 1 else x * Unary("sigmoid")(x * alpha)


@translates("Mish")
def mish(x: Value) -> Value:
    return x * Unary("tanh")(Unary("softplus")(x))


@translates("Softsign")
def softsign(x: Value) -> Value:
    return x / (Unary("abs")(x) + 1)


@translates("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return Select()(Binary("gt")(x, alpha), x, 0)


@translates("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    y = x.astype(F32)
    return Select()(Binary("lt")(y, -lambd), y + bias, Select()(Binary("gt")(y, lambd), y - bias, 0)).astype(x.dtype)


def _over_classes(function: Callable[[Value, int], Value], x: Value, axis: int | None, opset: int) -> Value:
    """Before opset 13, the classes are all the axes from `axis` on."""
    default_axis = -1 if opset >= 13 else min(1, x.rank - 1)
    axis = normal_axis(default_axis if axis is None else axis, x.rank)
    if opset >= 13 or all(n == 1 for n in x.shape[axis + 1 :]):
        return function(x, axis)
    return function(x.reshape(*[0] * axis, -1), axis).reshape(ops.Shape()(x))


@translates("Softmax")
def softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _over_classes(lambda y, a: ops.Softmax(a)(y), x, axis, opset)


def _log_softmax(x: Value, axis: int) -> Value:
    """ONNX asks for full precision near zero, so the 1 that the likeliest class adds to the sum is kept apart."""
    shifted = x - build.reduce("max", x, [axis], keepdims=True)
    peaks = Binary("eq")(shifted, 0)
    ties = build.reduce("sum", peaks.astype(F32), [axis], keepdims=True) - 1
    left_out = Binary("or")(peaks, Binary("le")(shifted, _UNDERFLOW))
    others = build.reduce("sum", Select()(left_out, 0, Unary("exp")(shifted)), [axis], keepdims=True)
    return shifted - Unary("log1p")(others + ties)


@translates("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _over_classes(_log_softmax, x, axis, opset)


def _hardmax(x: Value, axis: int) -> Value:
    positions = along(build.arange(x.dim(axis)), axis, x.rank)
    return Binary("eq")(ops.ArgReduce(axis, keepdims=True)(x), positions).astype(x.dtype)


@translates("Hardmax")
def hardmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _over_classes(_hardmax, x, axis, opset)


@translates("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@translates("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return Unary("tanh")(x * beta) * alpha


@translates("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return Unary("softplus")(x * beta) * alpha
