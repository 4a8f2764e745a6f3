"""The ops of stock's language-model engine.

There a sequence of S tokens is a batch of "columns": [S,C,1,1] in NC4HW4, so that linear layers are 1x1 convolutions
with no change of layout between them. Only MNN 3.6.1 and later have the other ops in that layout, so no general op is
lowered to them: a model is built from the functions here. They are raised to general ops on rows [S,C].
"""

from __future__ import annotations

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, Type, Value, ops
from mnnconv.ir.ops.language import rotated
from mnnconv.ir.types import require
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import unreshaped
from mnnconv.schema.rules import PACKED, Layout, Native, Rules, Site, Target
from mnnconv.schema.weights import store_weights

rules = Rules()

_WIDEST_PACK = 16


def columns(x: Value, channels: int) -> Value:
    return x.reshape(-1, channels, 1, 1)


def rows(x: Value, channels: int) -> Value:
    """`x` as [S, channels], without the reshapes that made it."""
    chain = unreshaped(x)
    matrices = (v for v in reversed(chain) if v.rank == 2 and v.shape[1] == channels)
    return next(matrices, None) or chain[-1].reshape(-1, channels)


def linear_table(weights: Value, bias: Value) -> t.Convolution2D:
    outputs, inputs = weights.type.sizes
    common = t.Convolution2DCommon(inputCount=inputs, outputCount=outputs)
    return store_weights(common, weights.unsqueeze(2, 3), bias, transposed=False)


def linear(table: t.Convolution2D, x: Value) -> Value:
    assert table.common
    return Native("Convolution", table, (Type(F32, (None, table.common.outputCount, 1, 1)),), PACKED)(x)


def rms_table(gamma: np.ndarray, epsilon: float) -> t.LayerNorm:
    """Stock ignores gamma unless there is a beta too."""
    return t.LayerNorm(axis=(-1,), epsilon=epsilon, gamma=gamma, beta=np.zeros_like(gamma), useRMSNorm=True)


def norm(table: t.LayerNorm, x: Value) -> Value:
    return Native("LayerNorm", table, (x.type,), PACKED)(x)


def swiglu(up: Value, gate: Value) -> Value:
    return Native("BinaryOp", t.BinaryOp(opType="MUL_SILU", T="DT_FLOAT"), (up.type,), PACKED * 2)(up, gate)


def raise_packed_norm(table: t.LayerNorm, x: Value, addend: Value | None) -> list[Value]:
    """Over the channels. With an `addend` it gives the sum, and the norm of that."""
    if x.shape[2:] != (1, 1) or (channels := x.shape[1]) is None or table.group > 1:
        raise UnsupportedError("a packed layer normalisation of anything but a language model's tokens")
    total = rows(x, channels) + rows(addend, channels) if addend else rows(x, channels)
    normed = _normed(table, total)
    return [columns(y, channels) for y in ([total, normed] if addend else [normed])]


def _normed(table: t.LayerNorm | None, x: Value) -> Value:
    if table is None:
        return x
    op = ops.LayerNorm(x.rank - 1, table.epsilon, table.useRMSNorm)
    if table.gamma is None:
        return op(x)
    return op(x, table.gamma, np.zeros_like(table.gamma) if table.beta is None else table.beta)


def rope(table: t.RoPEParam, q: Value, k: Value, cos: Value, sin: Value) -> tuple[Value, ...]:
    """From columns to [1,S,heads,D]."""
    results = tuple(Type(F32, (1, None, heads, table.head_dim)) for heads in (table.num_head, table.kv_num_head))
    return Native("RoPE", table, results, PACKED * 2, gives="NHWC").apply(q, k, cos, sin)


@rules.raises("RoPE")
def raise_rope(site: Site, q: Value, k: Value, cos: Value, sin: Value) -> list[Value]:
    table = site.table(t.RoPEParam)
    size = table.head_dim
    require(min(size, table.num_head, table.kv_num_head) > 0, "it has no heads")
    width = (table.rope_cut_head_dim if 0 < table.rope_cut_head_dim < size else size) // 2 * 2
    cos, sin = (rows(angle, width).unsqueeze(1) for angle in (cos, sin))
    site.gives = "NHWC"

    def turned(x: Value, heads: int, norm: t.LayerNorm | None) -> Value:
        x = rows(x, heads * size).reshape(-1, heads, size)
        return rotated(_normed(norm if norm and norm.gamma is not None else None, x), cos, sin).unsqueeze(0)

    return [turned(q, table.num_head, table.q_norm), turned(k, table.kv_num_head, table.k_norm)]


def attention(layer: int, q: Value, k: Value, v: Value, mask: Value) -> Value:
    """From the results of `rope` and the values as columns, to columns.

    Stock's packed output leaves the spare lanes of its last pack unwritten, and a layer of packed weights would take
    their garbage into its input's range. So a width that has spare lanes is packed by a conversion.
    """
    width = q.dim(2) * q.dim(3)
    table = t.AttentionParam(kv_cache=True, layer_index=layer, output_c4=width % _WIDEST_PACK == 0)
    result = Type(F32, (None, width, 1, 1) if table.output_c4 else (1, None, width))
    layout: Layout = "NC4HW4" if table.output_c4 else "NHWC"
    attended = Native("Attention", table, (result,), ("NHWC", "NHWC", "NC4HW4"), gives=layout)(q, k, v, mask)
    return attended if table.output_c4 else columns(attended, width)


@rules.lowers(ops.CachedAttention)
def lower_attention(op: ops.CachedAttention, out: Target, *inputs: Value) -> Value:
    return out("Attention", t.AttentionParam(kv_cache=True, layer_index=op.layer), *inputs)


@rules.raises("Attention")
def raise_attention(site: Site, q: Value, k: Value, v: Value, *masks: Value) -> Value:
    """As on stock's CPU backend, `attnScale` has no effect: the engine's configuration holds the scale."""
    table = site.table(t.AttentionParam)
    if table.kv_shared_layer or table.kv_shared_layer_index >= 0:
        raise UnsupportedError("attention that shares another layer's cache")
    if len(masks) > 1:
        raise UnsupportedError("attention with sinks")
    if table.mhq_quant or any(mask.dtype != F32 for mask in masks):
        raise UnsupportedError("attention that is quantized, or has a mask of integers")
    require(q.rank == k.rank == 4 and None not in (*q.shape[2:], *k.shape[2:]), "its heads are not known")
    if site.tags[2] == "NC4HW4":
        v = rows(v, k.dim(2) * k.dim(3)).reshape(1, -1, *k.dims()[2:])
    op = ops.CachedAttention(table.layer_index)
    y = op(q, k, v, *masks) if table.kv_cache else op.expand(q, k, v, *masks)
    if not table.output_c4:
        return y
    site.gives = "NC4HW4"
    return columns(y.reshape(-1, y.dim(2)), y.dim(2))
