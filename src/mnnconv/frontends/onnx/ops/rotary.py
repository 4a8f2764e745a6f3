"""onnxruntime's rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.frontends.onnx.ops.attention import merged_heads, refuse, split_heads
from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import Value, build, ops
from mnnconv.ir.types import require


def rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turns pairs of the first features of `x` [batch, head, position, feature] by angles [batch, position, pair]."""
    half = cos.dim(2)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if interleaved:
        a, b = (x.slice(3, i, 2 * half, 2) for i in (0, 1))
        turned = build.stack([a * cos - b * sin, a * sin + b * cos], 4).reshape(0, 0, 0, -1)
    else:
        turned = ops.Rotary().expand(x.slice(3, 0, 2 * half), build.concat([cos, cos], 3), build.concat([sin, sin], 3))
    return build.concat([turned, x.slice(3, 2 * half)], 3)


def _embedded(x: Value, cos: Value, sin: Value, interleaved: int, heads: int) -> Value:
    count = heads or known_size(x, -1, "the number of features") // (2 * cos.dim(2))
    y = rotated(split_heads(x, count), cos, sin, interleaved)
    return merged_heads(y) if x.rank == 3 else y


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
    """A single position is that of the first token."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    half = rotary_embedding_dim // 2 or cos.dim(1)
    if positions.rank < 2:
        positions = (positions + build.arange(x.dim(x.rank - 2))).unsqueeze(0)
    cos, sin = (build.take(table.slice(1, 0, half), positions) for table in (cos, sin))
    return _embedded(x, cos, sin, interleaved, num_heads)


@translates("com.microsoft.MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    mrope_section: Sequence[int],
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a position in time, in height and in width. Each pair of features turns by one of the three."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    half = rotary_embedding_dim // 2 or known_size(cos, 1, "the width of the tables")
    require(len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == half, "bad sections")
    pairs, sections = np.arange(half), np.array(mrope_section)
    alternating = np.where(pairs < 3 * sections[pairs % 3], pairs % 3, 0)
    streams = option("mrope_layout", mrope_layout, {0: np.repeat(range(3), sections), 1: alternating})
    chosen = (streams == np.arange(3).reshape(3, 1, 1, 1)).astype(np.float32)
    cos, sin = (build.reduce("sum", build.take(t.slice(1, 0, half), positions) * chosen, [0]) for t in (cos, sin))
    return _embedded(x, cos, sin, interleaved, num_heads)
