"""onnxruntime's GroupQueryAttention, with the cache of keys and values that it appends to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.frontends.onnx.ops.attention import HIDDEN, merged_heads, refuse, scores_of, split_heads
from mnnconv.frontends.onnx.ops.normalization import rms_norm
from mnnconv.frontends.onnx.ops.rotary import rotated
from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import F32, I8, I32, U8, Value, build, ops
from mnnconv.ir.ops import Binary, Select, Unary
from mnnconv.ir.types import require


@dataclass(frozen=True)
class _Cache:
    """Each sequence of the batch keeps `kept` past entries and gets `added` new ones. Zeros fill it up to `length`."""

    kept: Value
    added: Value | int
    length: Value | int

    def appended(self, past: Value | None, new: Value) -> Value:
        """One gather of rows from the past entries, the new ones and a row of zeros."""
        entries = build.pad(build.concat([past, new], 2) if past else new, [(0, 0), (0, 0), (0, 1), (0, 0)])
        batch, heads, count, width = entries.dims()
        places, kept = build.arange(self.length), self.kept.unsqueeze(1, 2)
        among_new = Select()(Binary("lt")(places, kept + self.added), places - kept, self.added)
        sources = Select()(Binary("lt")(places, kept), places, among_new + (past.dim(2) if past else 0))
        firsts = (build.arange(batch * heads) * count).reshape(-1, heads, 1)
        return ops.Gather(0, negative=False)(entries.reshape(-1, width), firsts + sources)


def _steps(kind: str, scale: Value | None, heads: int) -> Value | None:
    """The quantization scale of a cache, shaped for it; None if it holds floats."""
    if not option("the quantization", kind, {"NONE": False, "PER_TENSOR": True, "PER_CHANNEL": True}):
        return None
    require(scale, "a quantized cache needs a scale")
    return scale and scale.reshape(1 if kind == "PER_TENSOR" else heads, 1, -1)


def _present(cache: _Cache, past: Value | None, new: Value, steps: Value | None, bits: int) -> tuple[Value, Value]:
    """The cache as it is stored, and as the numbers that it stands for.

    With 4 bits a byte holds two levels, each plus 8, and the first in its low half.
    """
    if steps is None:
        present = cache.appended(past, new)
        return present, present
    levels = ops.Clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)(Unary("round")(new / steps))
    if option("kv_cache_bit_width", bits, {8: True, 4: False}):
        levels = cache.appended(past and past.astype(F32), levels)
        return levels.astype(I8), levels * steps
    pairs = (levels.slice(3, 0, step=2) + 8) + (levels.slice(3, 1, step=2) + 8) * 16
    pairs = cache.appended(past and past.astype(F32), pairs)
    high = Unary("floor")(pairs / 16)
    return pairs.astype(U8), (build.stack([pairs - high * 16, high], 4).reshape(0, 0, 0, -1) - 8) * steps


def _repeated(x: Value, group: int) -> Value:
    """Each head of keys or values once for every head of queries that shares it."""
    if group == 1:
        return x
    batch, heads, length, width = x.dims()
    return ops.Broadcast()(x.unsqueeze(2), build.vector(group, 1, 1)).reshape(batch, heads * group, length, width)


def _with_sink(k: Value, v: Value, mask: Value, sink: Value) -> tuple[Value, Value, Value]:
    """A sink is one more key, whose score is the head's `sink` and whose value is zero."""
    k, v = (build.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    is_sink = Binary("eq")(build.arange(k.dim(2)), k.dim(2) - 1)
    return k, v, Select()(is_sink, sink.reshape(-1, 1, 1), build.pad(mask, [(0, 0)] * 3 + [(0, 1)]))


@translates("com.microsoft.GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_positions: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    score_bias: Value | None = None,
    sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gamma: Value | None = None,
    k_gamma: Value | None = None,
    query_lengths: Value | None = None,
    *,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 8,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, ...]:
    """Each sequence has its own length. A first prompt, in which the queries are all there is, is padded at its end."""
    refuse(sliding_window_cache=sliding_window_cache)
    require(kv_num_heads > 0 and num_heads % kv_num_heads == 0, "the heads do not form groups")
    if k is None or v is None:
        width = known_size(q, 2, "the number of features") // (num_heads + 2 * kv_num_heads)
        q, k, v = build.split(q, 2, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if q_gamma and k_gamma:
        q = rms_norm(q, q_gamma, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        k = rms_norm(k, k_gamma, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]

    lengths, total = last_positions.astype(I32).reshape(-1) + 1, total.astype(I32).reshape()
    is_prompt = Binary("eq")(total, q.dim(2))
    added = query_lengths.astype(I32).reshape(-1) if query_lengths else q.dim(2)
    starts = lengths - added if query_lengths else Select()(is_prompt, 0, lengths - added)
    positions = starts.unsqueeze(1) + build.arange(q.dim(2))
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModelError("rotation needs its tables")
        turns = position_ids or positions
        q, k = (rotated(x, build.take(cos, turns), build.take(sin, turns), rotary_interleaved) for x in (q, k))

    length = Binary("max")(total, past_k.dim(2)) if past_k else total
    cache = _Cache(starts, added.unsqueeze(1, 2) if query_lengths else k.dim(2), length)
    present_k, k = _present(cache, past_k, k, _steps(k_quant_type, k_scale, kv_num_heads), kv_cache_bit_width)
    present_v, v = _present(cache, past_v, v, _steps(v_quant_type, v_scale, kv_num_heads), kv_cache_bit_width)

    keys, queries = build.arange(length), positions.unsqueeze(1, 3)
    visible = Binary("lt")(keys, lengths.unsqueeze(1, 2, 3))
    if causal:
        visible = Binary("and")(visible, Binary("le")(keys, queries))
    if local_window_size >= 0:
        visible = Binary("and")(visible, Binary("gt")(keys, queries - local_window_size))
    bias = build.pad(score_bias, [(0, 0)] * 3 + [(0, length - score_bias.dim(3))]) if score_bias else np.float32(0)
    mask = Select()(visible, bias, HIDDEN)
    if sink or smooth_softmax == 1:
        k, v, mask = _with_sink(k, v, mask, sink or build.full([1], 0))

    scores = scores_of(q, _repeated(k, num_heads // kv_num_heads), scale)
    capped = Unary("tanh")(scores / softcap) * softcap if softcap > 0 else scores
    weights = ops.Softmax(3)(capped + mask)
    y = merged_heads(ops.MatMul()(weights, _repeated(v, num_heads // kv_num_heads)))
    if not option("qk_output", qk_output, {0: False, 1: True, 2: True}):
        return y, present_k, present_v
    shown = weights if qk_output == 2 else Select()(Binary("gt")(mask, HIDDEN), capped + mask, 0.0)
    return y, present_k, present_v, shown.slice(3, 0, total)
