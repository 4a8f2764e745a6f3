"""onnxruntime's attention ops. The standard's `Attention` and `RotaryEmbedding` come from their function bodies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.linear import matmul
from mnnconv.frontends.onnx.ops.quantization import dequantize
from mnnconv.frontends.onnx.ops.table import known_size, translates
from mnnconv.ir import F32, I32, Value, as_value, build, ops
from mnnconv.ir.ops import Binary, Select, Unary


@dataclass(frozen=True)
class Attention:
    """Over tensors [batch, head, position, feature]. `masked` is added to the scores of the keys that a mask hides."""

    scale: float
    causal: bool
    masked: float

    def __call__(self, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None) -> Value:
        scale = self.scale or Unary("rsqrt")(as_value(q.dim(3)).astype(F32))
        scores = ops.MatMul(transpose_b=True)(q, k) * scale
        keys = build.arange(k.dim(2))
        if mask:
            scores = scores + Select()(_visible(mask.astype(I32), keys, q), 0.0, self.masked)
        if bias:
            scores = scores + bias
        if self.causal:
            queries = (build.arange(q.dim(2)) + (k.dim(2) - q.dim(2))).unsqueeze(1)
            scores = Select()(Binary("le")(keys, queries), scores, np.finfo(F32).min)
        return _merged(ops.MatMul()(ops.Softmax(3)(scores), v))


def _visible(mask: Value, keys: Value, q: Value) -> Value:
    """A mask holds ones for the keys that count; or, as a vector, where they end and then perhaps where they start."""
    if mask.rank in (2, 3):
        return Binary("gt")(mask, 0).unsqueeze(*range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    batch = q.dim(0)
    bounds = build.pad(mask, [(0, batch)]).unsqueeze(1, 2, 3)
    ends, starts = bounds.slice(0, 0, batch), bounds.slice(0, batch, 2 * batch)
    return Binary("and")(Binary("lt")(keys, ends), Binary("ge")(keys, starts))


def _heads(x: Value, count: int) -> Value:
    return x.reshape(0, 0, count, -1).transpose((0, 2, 1, 3)) if x.rank == 3 else x


def _merged(x: Value) -> Value:
    return x.transpose((0, 2, 1, 3)).reshape(0, 0, -1)


def _refuse(**settings: object) -> None:
    for name, value in settings.items():
        if value:
            raise UnsupportedError(f"{name} is not supported")


@translates("com.microsoft.Attention")
def packed_attention(
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer or past_length)
    sizes = qkv_hidden_sizes or [known_size(w, 1, "the shape of the weights") // 3] * 3
    projected = matmul(x, w) + bias if bias else matmul(x, w)
    q, k, v = (_heads(part, num_heads) for part in build.split(projected, 2, sizes))
    if past:
        k, v = (build.concat([build.take(past, i), new], 2) for i, new in enumerate((k, v)))
    y = Attention(scale, bool(unidirectional), mask_filter_value)(q, k, v, mask, score_bias)
    return y, build.stack([k, v if sizes[1] == sizes[2] else k], 0)


@translates("com.microsoft.QAttention")
def quantized_attention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    x, w = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero)
    return packed_attention(
        x,
        w,
        bias,
        mask,
        past,
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )


@translates("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *shared_buffer: Value | None,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Value, Value, Value]:
    _refuse(past_sequence_length=shared_buffer, qk=outputs > 3)
    if k is None or v is None:
        raise UnsupportedError("packed queries, keys and values are not supported")
    if bias:
        for_q, for_k, for_v = build.split(bias, 0, [q.dim(2), q.dim(2), bias.dim(0) - 2 * q.dim(2)])
        q, k, v = (q + for_q, k + for_k, v + for_v) if k.rank == 3 else (q + for_q, k, v)
    q, k, v = (_heads(x, num_heads) for x in (q, k, v))
    if past_k and past_v:
        k, v = build.concat([past_k, k], 2), build.concat([past_v, v], 2)
    return Attention(scale, bool(unidirectional), mask_filter_value)(q, k, v, mask, score_bias), k, v


@translates("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Turns pairs of each head's first features. A single position is that of the first token."""
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    half = rotary_embedding_dim // 2 or cos.dim(1)
    y = _heads(x, num_heads or known_size(x, -1, "the number of features") // (2 * half))
    if positions.rank < 2:
        positions = (positions + build.arange(y.dim(2))).unsqueeze(0)
    cos, sin = (build.take(table.slice(1, 0, half), positions).unsqueeze(1) for table in (cos, sin))
    a, b = (y.slice(3, i, 2 * half, 2) for i in (0, 1)) if interleaved else build.split(y, 3, [half] * 2)
    turned = build.stack([a * cos - b * sin, a * sin + b * cos], 4 if interleaved else 3).reshape(0, 0, 0, -1)
    y = build.concat([turned, y.slice(3, 2 * half)], 3)
    return _merged(y) if x.rank == 3 else y
