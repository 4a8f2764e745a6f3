"""One layer of the decoder as IR."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mnnconv.ir import Value, build, named, ops
from mnnconv.ir.ops.language import rotated
from mnnconv.llm.architecture import Architecture
from mnnconv.llm.rotation import angles
from mnnconv.llm.weights import Layer, Norm

Cache = tuple[Value, Value]


class Steps(Protocol):
    """How a layer's parts are computed: on rows for our runtime, or in the layout of stock's engine for a file."""

    def linear(self, name: str, x: Value) -> Value: ...

    def norm(self, norm: Norm, x: Value) -> Value: ...

    def attend(self, query: Value, key: Value, value: Value) -> Value: ...

    def gated(self, up: Value, gate: Value) -> Value: ...


def forward(steps: Steps, layer: Layer, x: Value) -> Value:
    def added(branch: Value, norm: Norm | None) -> Value:
        return x + (steps.norm(norm, branch) if norm else branch)

    normed = steps.norm(layer.attention_norm, x)
    attended = steps.attend(*(steps.linear(name, normed) for name in ("query", "key", "value")))
    x = added(steps.linear("output", attended), layer.attention_output_norm)
    normed = steps.norm(layer.mlp_norm, x)
    gated = steps.gated(steps.linear("up", normed), steps.linear("gate", normed))
    return added(steps.linear("down", gated), layer.mlp_output_norm)


@dataclass(frozen=True)
class Block:
    output: Value
    #: The residual stream between attention and the MLP.
    middle: Value
    #: What each linear layer reads and gives, by its name in `Layer`.
    inputs: dict[str, Value]
    results: dict[str, Value]
    #: The keys and the values of all positions so far.
    cache: Cache


def block(
    architecture: Architecture, index: int, layer: Layer, x: Value, positions: Value, past: Cache | None = None
) -> Block:
    """Layer `index` on x [B,S,H] at the int32 positions [S], after the keys and values `past` [B,K,T,D]."""
    steps = _OnRows(architecture, index, layer, positions, past)
    output = forward(steps, layer, x)
    assert steps.cache
    return Block(output, output.inputs[0], steps.inputs, steps.results, steps.cache)


def rms_norm(norm: Norm, x: Value) -> Value:
    return ops.LayerNorm(x.rank - 1, norm.epsilon, rms=True)(x, norm.gamma, np.zeros_like(norm.gamma))


def capped(x: Value, cap: float | None) -> Value:
    return ops.Unary("tanh")(x * (1 / cap)) * cap if cap else x


def causal_attention(q: Value, k: Value, v: Value, scale: float, window: int | None, cap: float | None = None) -> Value:
    """Queries [...,N,S,D] are the last S of the T positions of the keys and values [...,K,T,D]."""
    group = q.dim(-3) // k.dim(-3)
    queries, keys = q.dim(-2), k.dim(-2)
    masks = [_outside_window(queries, keys, window)] if window else []
    if cap:  # what the cap takes from each score is one more mask
        grouped = q.reshape(*q.dims()[:-3], k.dim(-3), group * queries, q.dim(-1))
        scores = (ops.MatMul(transpose_b=True)(grouped, k) * scale).reshape(*q.dims()[:-1], keys)
        masks = [sum(masks, capped(scores, cap) - scores)]
    return ops.Attention(scale, group, causal=True)(q, k, v, *masks)


def _outside_window(queries: int | Value, keys: int | Value, window: int) -> Value:
    last_hidden = build.arange(queries).unsqueeze(1) + (keys - queries - window)
    return ops.Select()(ops.Binary("gt")(build.arange(keys), last_hidden), 0.0, -np.inf)


@dataclass
class _OnRows:
    architecture: Architecture
    index: int
    layer: Layer
    positions: Value
    cache: Cache | None
    inputs: dict[str, Value] = field(default_factory=dict)
    results: dict[str, Value] = field(default_factory=dict)

    def linear(self, name: str, x: Value) -> Value:
        with named(f"layers.{self.index}.{name}"):
            self.inputs[name], self.results[name] = x, ops.Dense()(x, *self.layer.linears()[name].operands())
        return self.results[name]

    def norm(self, norm: Norm, x: Value) -> Value:
        return rms_norm(norm, x)

    def gated(self, up: Value, gate: Value) -> Value:
        return up * ops.Unary(self.architecture.activation)(gate)

    def attend(self, query: Value, key: Value, value: Value) -> Value:
        size, kind = self.architecture.head_size, self.architecture.layers[self.index]

        def heads(x: Value, norm: Norm | None = None) -> Value:
            x = x.reshape(0, 0, x.dim(2) // size, size)
            return (rms_norm(norm, x) if norm else x).transpose((0, 2, 1, 3))

        cos, sin = angles(kind.rope, self.positions)
        q = rotated(heads(query, self.layer.query_norm), cos, sin)
        k, v = rotated(heads(key, self.layer.key_norm), cos, sin), heads(value)
        if self.cache:
            k, v = build.concat([self.cache[0], k], 2), build.concat([self.cache[1], v], 2)
        self.cache = k, v
        attended = causal_attention(q, k, v, size**-0.5, kind.window, self.architecture.attention_cap)
        return attended.transpose((0, 2, 1, 3)).reshape(0, 0, query.dim(2))
