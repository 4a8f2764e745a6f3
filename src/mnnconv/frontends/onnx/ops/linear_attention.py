"""onnxruntime's ops for language models that keep a state of fixed size in place of a cache."""

from __future__ import annotations

from collections.abc import Callable

from mnnconv.frontends.onnx.ops.attention import refuse
from mnnconv.frontends.onnx.ops.normalization import rms_norm
from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.onnx.ops.windows import conv
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import Value, build, loop, ops
from mnnconv.ir.ops import Unary
from mnnconv.ir.types import require

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "silu": Unary("silu"),
    "swish": Unary("silu"),
    "sigmoid": Unary("sigmoid"),
}
#: Whether each rule decays the state, and whether it corrects it by the delta rule.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@translates("com.microsoft.CausalConvWithState")
def causal_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
) -> tuple[Value, Value]:
    """A depthwise convolution of [batch, channel, position], whose state is the positions that it still needs."""
    refuse(ndim=ndim != 1)
    channels, reach = known_size(w, 0, "the shape of the weights"), (w.dim(2) - 1) * dilation
    whole = build.concat([past, x], 2) if past else build.pad(x, [(0, 0), (0, 0), (reach, 0)])
    y = conv(whole, w, bias, group=channels, dilations=(dilation,))
    return option("activation", activation, _ACTIVATIONS)(y), whole.slice(2, x.dim(2))


# `chunk_size` only tunes the GPU's kernel.
@translates("com.microsoft.LinearAttention", ignores=("chunk_size",))
def linear_attention(
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value]:
    """A loop over the tokens, on a state [batch, head, key feature, value feature]."""
    decays, corrects = option("update_rule", update_rule, _RULES)
    depth = known_size(q, 2, "the number of features") // q_num_heads
    refuse(
        kv_num_heads=q_num_heads % kv_num_heads or known_size(k, 2, "the number of features") != kv_num_heads * depth
    )
    require((decay or not decays) and (rate or not corrects), "the update rule lacks an input")
    width = known_size(v, 2, "the number of features") // kv_num_heads

    def step(token: Value, state: Value) -> tuple[bool, list[Value], list[Value]]:
        def at(x: Value, *dims: int) -> Value:
            return ops.Gather(1, negative=False)(x, token).reshape(0, *dims)

        key, value = at(k, kv_num_heads, 1, depth), at(v, kv_num_heads, 1, width)
        if decays and decay:
            state = state * Unary("exp")(at(decay, kv_num_heads, -1, 1))
        if corrects and rate:
            value = (value - ops.MatMul()(key, state)) * at(rate, -1, 1, 1)
        state = state + key.transpose((0, 1, 3, 2)) * value
        y = ops.MatMul()(at(q, kv_num_heads, -1, depth), state) * (scale or depth**-0.5)
        return True, [state], [y.reshape(0, q_num_heads * width)]

    present, y = loop(q.dim(1), True, [past or build.full([q.dim(0), kv_num_heads, depth, width], 0)], step)
    return y.transpose((1, 0, 2)), present


@translates("com.microsoft.GatedRMSNorm")
def gated_rms_norm(x: Value, gamma: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    """Over each run of features as long as `gamma`."""
    y = rms_norm(x.reshape(-1, gamma.dim(0)), gamma, epsilon=epsilon)[0].reshape(ops.Shape()(x))
    return y * option("activation", activation, _ACTIVATIONS)(gate)
