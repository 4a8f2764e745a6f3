"""Attention whose keys and values stock's language-model engine keeps between runs."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.ir import build
from mnnconv.ir.op import Composite
from mnnconv.ir.ops.attention import Attention, Rotary
from mnnconv.ir.types import require
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class CachedAttention(Composite):
    """(q [B,S,N,D], k [B,S,K,D], v [B,S,K,D]) and optionally a mask, gives [B,S,N*D].

    It is causal unless it has a mask that is no scalar. Its meaning here is that of a run from an empty cache.
    """

    layer: int = -1

    data = slice(None)

    def expand(self, q: Value, k: Value, v: Value, *masks: Value) -> Value:
        require(q.rank == k.rank == v.rank == 4, "attention needs inputs of rank 4")
        require(None not in (*q.shape[2:], *k.shape[2:]), "attention needs to know its heads")
        (heads, size), masks = q.dims()[2:], tuple(mask for mask in masks if mask.rank)
        attention = Attention(size**-0.5, heads // k.dim(2), causal=not masks)
        attended = attention(*(x.transpose((0, 2, 1, 3)) for x in (q, k, v)), *masks)
        return attended.transpose((0, 2, 1, 3)).reshape(0, 0, heads * size)


def rotated(x: Value, cos: Value, sin: Value) -> Value:
    """`Rotary` on as many leading elements of the last axis as the angles have."""
    width = cos.dim(-1)
    if width == x.dim(-1):
        return Rotary()(x, cos, sin)
    return build.concat([Rotary()(x.slice(-1, 0, width), cos, sin), x.slice(-1, width)], -1)
