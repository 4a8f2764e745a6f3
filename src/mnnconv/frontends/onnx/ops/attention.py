"""onnxruntime's attention ops. The standard's `Attention` and `RotaryEmbedding` come from their function bodies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.linear import matmul
from mnnconv.frontends.onnx.ops.quantization import dequantize
from mnnconv.frontends.onnx.ops.table import translates
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import F32, I32, Value, as_value, build, ops
from mnnconv.ir.ops import Binary, Select, Unary

#: Added to the score of a key that a query must not see.
HIDDEN = np.finfo(F32).min


@dataclass(frozen=True)
class Attention:
    """Over tensors [batch, head, position, feature]. `masked` is added to the scores of the keys that a mask hides."""

    scale: float
    causal: bool
    masked: float

    def __call__(self, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None) -> Value:
        """All that hides or biases a key becomes one term, which is the form that our attention kernel takes."""
        keys, term = build.arange(k.dim(2)), bias
        if mask:
            hiding = Select()(_visible(mask.astype(I32), keys, q), 0.0, self.masked)
            term = term + hiding if term else hiding
        if self.causal:
            queries = (build.arange(q.dim(2)) + (k.dim(2) - q.dim(2))).unsqueeze(1)
            term = Select()(Binary("le")(keys, queries), term or 0.0, HIDDEN)
        scores = scores_of(q, k, self.scale)
        return merged_heads(ops.MatMul()(ops.Softmax(3)(scores + term if term else scores), v))


def scores_of(q: Value, k: Value, scale: float) -> Value:
    """A `scale` of 0 stands for the usual one."""
    return ops.MatMul(transpose_b=True)(q, k) * (scale or Unary("rsqrt")(as_value(q.dim(3)).astype(F32)))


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


def split_heads(x: Value, count: int) -> Value:
    return x.reshape(0, 0, count, -1).transpose((0, 2, 1, 3)) if x.rank == 3 else x


def merged_heads(x: Value) -> Value:
    return x.transpose((0, 2, 1, 3)).reshape(0, 0, -1)


def refuse(**settings: object) -> None:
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
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer or past_length)
    sizes = qkv_hidden_sizes or [known_size(w, 1, "the shape of the weights") // 3] * 3
    projected = matmul(x, w) + bias if bias else matmul(x, w)
    q, k, v = (split_heads(part, num_heads) for part in build.split(projected, 2, sizes))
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
    refuse(past_sequence_length=shared_buffer, qk=outputs > 3)
    if k is None:  # packed, as [batch, position, head, 3, feature]
        q, k, v = (build.take(q, i, 3).reshape(0, 0, -1) for i in range(3))
    elif v is None:
        k, v = (build.take(k, i, 3).reshape(0, 0, -1) for i in range(2))
    assert v is not None
    if bias:
        for_q, for_k, for_v = build.split(bias, 0, [q.dim(2), q.dim(2), bias.dim(0) - 2 * q.dim(2)])
        q, k, v = (q + for_q, k + for_k, v + for_v) if k.rank == 3 else (q + for_q, k, v)
    q, k, v = (split_heads(x, num_heads) for x in (q, k, v))
    if past_k and past_v:
        k, v = build.concat([past_k, k], 2), build.concat([past_v, v], 2)
    return Attention(scale, bool(unidirectional), mask_filter_value)(q, k, v, mask, score_bias), k, v
