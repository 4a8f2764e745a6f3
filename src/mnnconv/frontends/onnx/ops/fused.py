"""The fused float ops that onnxruntime's optimiser leaves in a model, apart from attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mnnconv.frontends.onnx.ops import activations
from mnnconv.frontends.onnx.ops.linear import gemm, matmul, scaled, transposed
from mnnconv.frontends.onnx.ops.normalization import layer_norm, rms_norm
from mnnconv.frontends.onnx.ops.table import forwarding, option, translates
from mnnconv.frontends.onnx.ops.windows import conv
from mnnconv.ir import I32, Value, build, ops
from mnnconv.ir.ops import Unary

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Clip": lambda x, alpha, beta: ops.Clip(alpha, beta)(x),
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": Unary("hardswish"),
    "LeakyRelu": activations.leaky_relu,
    "ParametricSoftplus": activations.parametric_softplus,
    "Relu": activations.relu,
    "ScaledTanh": activations.scaled_tanh,
    "Selu": activations.selu,
    "Sigmoid": Unary("sigmoid"),
    "Softplus": Unary("softplus"),
    "Softsign": activations.softsign,
    "Tanh": Unary("tanh"),
    "ThresholdedRelu": activations.thresholded_relu,
}


def _activate(x: Value, name: str, parameters: Sequence[float | None]) -> Value:
    given = zip(("alpha", "beta", "gamma"), parameters, strict=False)
    return option("activation", name, _ACTIVATIONS)(x, **{key: value for key, value in given if value is not None})


@translates("com.microsoft.FusedConv")
@forwarding(conv)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    y = conv(x, w, bias, **attributes)
    return _activate(
        y + residual if residual else y, activation, () if activation == "HardSwish" else activation_params
    )


@translates("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activate(y, activation, (activation_alpha, activation_beta, activation_gamma))


@translates("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, flipped: int) -> Value:
        x = x.transpose((*range(1, x.rank - 1), 0, -1)) if rows_first else x
        return transposed(x) if flipped else x

    return scaled(matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)), alpha)


@translates("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return Unary("gelu")(x + bias if bias else x)


@translates("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return Unary("gelu_tanh")(x + bias if bias else x)


@translates("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@translates("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = (x + bias if bias else x) + skip
    return *layer_norm(total, gamma, beta, epsilon=epsilon, outputs=3), total


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = (x + bias if bias else x) + skip
    y, reciprocal = rms_norm(total, gamma, epsilon=epsilon)
    return y, build.full(reciprocal.dims(), 0), reciprocal, total


# onnxruntime's processor kernel gives the lengths whatever `mask_index_type` says.
@translates("com.microsoft.EmbedLayerNormalization", ignores=("mask_index_type",))
def embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value, Value]:
    look_up = ops.Gather(0, negative=False)
    total = look_up(token_table, tokens) + look_up(position_table, positions or build.arange(tokens.dim(1)))
    if segments and segment_table:
        total = total + look_up(segment_table, segments)
    lengths = build.reduce("sum", mask, [1]) if mask else build.full([tokens.dim(0)], 0, I32)
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0], lengths, total
