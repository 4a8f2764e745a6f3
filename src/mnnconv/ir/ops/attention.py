"""Scaled dot-product attention and rotary position embedding. A file holds them as the ops that they expand to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.ir import build
from mnnconv.ir.op import Composite
from mnnconv.ir.ops.elementwise import Binary, Select
from mnnconv.ir.ops.linear import MatMul
from mnnconv.ir.ops.reduction import Softmax
from mnnconv.ir.ops.shape import Broadcast
from mnnconv.ir.types import F32, Dims, Type, agree, broadcast, require, with_dim
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class Attention(Composite):
    """(q [...,Q,D], k [...,K,D], v [...,K,W]) and optionally a mask: softmax(q @ kT * scale + mask) @ v.

    The leading axes broadcast, and the mask broadcasts to [...,Q,K]. With grouped heads, the last leading axis counts
    heads, and `group` consecutive heads of q share one head of k and v.

    With `causal`, the queries are the last Q of the K positions, and each sees no later one. With `zero_nans`,
    weights that are NaN become zeros, as PyTorch makes them for a query whose keys are all masked.
    """

    scale: float = 1.0
    group: int = 1
    causal: bool = False
    zero_nans: bool = False

    data = slice(None)

    def infer(self, q: Value, k: Value, v: Value, *masks: Value) -> Type:
        least_rank = 3 if self.group > 1 else 2
        require(q.dtype == F32 and len(masks) <= 1 and self.group > 0, "bad inputs of attention")
        require(min(q.rank, k.rank, v.rank) >= least_rank, "attention needs inputs of rank {} or more", least_rank)
        agree("the depths of queries and keys", q.shape[-1], k.shape[-1])
        keys = agree("the counts of keys and values", k.shape[-2], v.shape[-2])
        if self.group > 1:
            agree("the counts of heads", q.shape[-3], self._leading(k)[-1], self._leading(v)[-1])
        leading = broadcast(q.shape[:-2], self._leading(k), self._leading(v))
        scores = (*leading, q.shape[-2], keys)
        for mask in masks:
            fits = Type(F32, scores).admits(broadcast(scores, mask.shape))
            require(fits, "a mask of {} does not fit scores of {}", mask.shape, scores)
        return Type(F32, (*leading, q.shape[-2], v.shape[-1]))

    def _leading(self, x: Value) -> Dims:
        """The leading axes of keys or values, once their heads are repeated."""
        leading = x.shape[:-2]
        if self.group == 1 or leading[-1] is None:
            return leading
        return with_dim(leading, len(leading) - 1, leading[-1] * self.group)

    def eval(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, *masks: np.ndarray) -> np.ndarray:
        if self.group > 1:
            k, v = k.repeat(self.group, -3), v.repeat(self.group, -3)
        scores = q @ k.mT * F32.type(self.scale)
        for mask in masks:
            scores = scores + mask
        if self.causal:
            scores = np.where(self.visible(*scores.shape[-2:]), scores, F32.type(-np.inf))
        weights = Softmax(scores.ndim - 1).eval(scores)
        if self.zero_nans:
            weights = np.where(np.isnan(weights), F32.type(0), weights)
        return weights @ v

    @staticmethod
    def visible(queries: int, keys: int) -> np.ndarray:
        """Which keys each query sees under a causal mask."""
        return np.tri(queries, keys, keys - queries, bool)

    def expand(self, q: Value, k: Value, v: Value, *masks: Value) -> Value:
        scores = MatMul(transpose_b=True)(q, self._repeated(k)) * self.scale
        for mask in masks:
            scores = scores + mask
        if self.causal:
            queries, keys = q.dim(-2), k.dim(-2)
            last_seen = build.arange(queries).unsqueeze(1) + (keys - queries)
            scores = Select()(Binary("le")(build.arange(keys), last_seen), scores, -np.inf)
        weights = Softmax(scores.rank - 1)(scores)
        if self.zero_nans:
            weights = Select()(Binary("ne")(weights, weights), 0.0, weights)
        return MatMul()(weights, self._repeated(v))

    def _repeated(self, x: Value) -> Value:
        if self.group == 1:
            return x
        *batch, heads, positions, width = x.dims()
        members = Broadcast()(x.unsqueeze(-3), build.vector(self.group, 1, 1))
        return members.reshape(*batch, heads * self.group, positions, width)


@dataclass(frozen=True)
class Rotary(Composite):
    """(x, cos, sin): x * cos + concat(-second half, first half) * sin, where the halves are those of x's last axis.

    `cos` and `sin` broadcast to the shape of x. With `interleaved`, the halves are the even and the odd elements.
    """

    interleaved: bool = False

    data = slice(None)

    def infer(self, x: Value, cos: Value, sin: Value) -> Type:
        require(x.dtype == F32 and x.rank and (x.shape[-1] or 0) % 2 == 0, "rotation needs an even number of floats")
        require(x.type.admits(broadcast(x.shape, cos.shape, sin.shape)), "the angles do not fit {}", x.shape)
        return x.type

    def eval(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        if self.interleaved:
            return x * cos + np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin
        first, second = np.split(x, 2, -1)
        return x * cos + np.concatenate([-second, first], -1) * sin

    def expand(self, x: Value, cos: Value, sin: Value) -> Value:
        if self.interleaved:
            pairs = build.stack([-x.slice(-1, 1, None, 2), x.slice(-1, 0, None, 2)], x.rank)
            return x * cos + pairs.reshape(*x.dims()) * sin
        half = x.dim(-1) // 2
        return x * cos + build.concat([-x.slice(-1, half, None), x.slice(-1, 0, half)], -1) * sin
