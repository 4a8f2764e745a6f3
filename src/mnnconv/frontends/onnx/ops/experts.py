"""onnxruntime's mixtures of experts.

A file cannot skip work, so every expert runs on every token, and those that the router did not choose count for 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.attention import refuse
from mnnconv.frontends.onnx.ops.qlinear import unpacked
from mnnconv.frontends.onnx.ops.quantization import dequantize_blocks
from mnnconv.frontends.onnx.ops.table import forwarding, option, translates
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import F32, U8, Const, Value, build, ops
from mnnconv.ir.ops import Binary, Unary

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": ops.RELU,
    "gelu": Unary("gelu_tanh"),
    "silu": Unary("silu"),
}


def _shares(logits: Value, count: int, normalize: int) -> Value:
    """[tokens, experts]: the softmax of the logits for the `count` largest, and 0 for the others."""
    _, chosen = ops.TopK(1).apply(logits, count)
    hits = Binary("eq")(chosen.unsqueeze(2), build.arange(logits.dim(1))).astype(F32)
    shares = ops.Softmax(1)(logits) * build.reduce("sum", hits, [1])
    return shares / build.reduce("sum", shares, [1], keepdims=True) if normalize else shares


def _each_expert(x: Value, w: Value, bias: Value | None) -> Value:
    """[tokens, experts, features] from `x` [tokens, inputs] and `w` [experts, features, inputs]."""
    y = ops.MatMul(transpose_b=True)(x, w.reshape(-1, w.dim(2))).reshape(0, w.dim(0), w.dim(1))
    return y + bias if bias else y


@translates("com.microsoft.MoE")
def mixture(
    x: Value,
    logits: Value,
    w1: Value,
    bias1: Value | None,
    w2: Value,
    bias2: Value | None = None,
    w3: Value | None = None,
    bias3: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: int = 0,
) -> Value:
    refuse(use_sparse_mixer=use_sparse_mixer)
    tokens = x.reshape(-1, known_size(w1, 2, "the shape of the weights"))
    hidden, linear = _each_expert(tokens, w1, bias1), w3 and _each_expert(tokens, w3, bias3)
    if activation_type == "swiglu":
        if linear is None and swiglu_fusion == 2:
            hidden, linear = build.split(hidden, 2, [w2.dim(2)] * 2)
        elif linear is None:
            hidden, linear = hidden.slice(2, 0, step=2), hidden.slice(2, 1, step=2)
        gate, linear = ops.Clip(high=swiglu_limit)(hidden), ops.Clip(-swiglu_limit, swiglu_limit)(linear)
        hidden = gate * Unary("sigmoid")(gate * activation_alpha) * (linear + activation_beta)
    else:
        hidden = option("activation_type", activation_type, _ACTIVATIONS)(hidden)
        hidden = hidden * linear if linear else hidden
    shares = _shares(logits, k, normalize_routing_weights)
    second = w2.transpose((1, 0, 2)).reshape(w2.dim(1), -1)
    y = ops.MatMul(transpose_b=True)((hidden * shares.unsqueeze(2)).reshape(0, -1), second)
    return (y + ops.MatMul()(shares, bias2) if bias2 else y).reshape(ops.Shape()(x))


def _weights(packed: Value, scales: Value, zeros: Value | None, bits: int) -> Value:
    """[experts, features, inputs], with a scale for each feature or for each block of its inputs."""
    q = unpacked(packed, bits)
    blocks = scales.dim(2) if scales.rank == 3 else 1
    if zeros is None:
        zeros = Const(U8.type(2 ** (bits - 1)))
    else:
        zeros = unpacked(zeros, bits, scales.dim(-1)).reshape(*q.dims()[:2], blocks)
    scales = scales.reshape(*q.dims()[:2], blocks)
    return dequantize_blocks(q, scales, zeros, axis=2, block_size=q.dim(2) // blocks, bits=bits)


# The shape of the scales says what `block_size` does.
@translates("com.microsoft.QMoE", ignores=("accuracy_level", "block_size"))
@forwarding(mixture)
def quantized_mixture(
    x: Value,
    logits: Value,
    *tensors: Any,
    expert_weight_bits: int = 4,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Value:
    """Weights, scales and a bias for each of two or three layers, then the zero points of each."""
    refuse(quant_type=quant_type != "int", weights_prepacked=weights_prepacked > 0)
    if len(tensors) > 12:
        raise UnsupportedError("router_weights and global scales are not supported")
    given: list[Any] = [*tensors, *[None] * (12 - len(tensors))]
    layers: list[Any] = []
    for i in range(3):
        packed, scales, bias = given[3 * i : 3 * i + 3]
        layers += [packed and _weights(packed, scales, given[9 + i], expert_weight_bits), bias]
    return mixture(x, logits, *layers, **attributes)
