"""The table of translations, and what they share.

A translation takes the op's inputs as real numbers, None for one left out, and its options by their names in the
schema. It may also ask for `count` (of outputs), `dtype` (of the first), `custom` (a custom op's encoded options),
`integer` (an LSTM's integer arithmetic, or None), `memory` (an SVDF's state tensor) and `translator`.
"""

from __future__ import annotations

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.registry import Registry
from mnnconv.ir import F32, Value, limits, ops

# These choose among LiteRT's integer kernels, all of which approximate the same real result.
translates = Registry(ignores=("asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type"))

NO_ACTIVATION, TANH = 0, 4
_CLIPS = {NO_ACTIVATION: ops.Clip(), 1: ops.RELU, 2: ops.Clip(-1.0, 1.0), 3: ops.RELU6}


def activate(x: Value, activation: int) -> Value:
    """A fused activation. Outside recurrent cells LiteRT computes only those that clamp."""
    if activation not in _CLIPS:
        raise UnsupportedError(f"fused activation {activation} is not supported")
    return clamp(x, _CLIPS[activation])


def clamp(x: Value, clip: ops.Clip) -> Value:
    if x.dtype == F32:
        return clip(x)
    if clip.low != ops.Clip.low:
        x = ops.Binary("max")(x, int(clip.low))
    return x if clip.high == ops.Clip.high else ops.Binary("min")(x, int(clip.high))


def linear(x: Value, w: Value, bias: Value | None = None) -> Value:
    """x @ w.T + bias"""
    if w.fixed and (bias is None or bias.fixed):
        return ops.Dense()(x, w, np.zeros(w.dim(0), F32) if bias is None else bias.reshape(-1))
    product = ops.MatMul(transpose_b=True)
    y = product(x.unsqueeze(0), w).squeeze(0) if x.rank == 1 else product(x, w)
    return y if bias is None else y + bias


def known(x: Value, what: str) -> tuple[int, ...]:
    """The elements of a parameter that must be settled at conversion."""
    items = x.items if (x.type.size or 0) <= limits.MAX_LISTED else (None,)
    if None in items:
        raise UnsupportedError(f"{what} known only at run time")
    return items


def axis_of(x: Value) -> int:
    (axis,) = known(x, "an axis that is")
    return axis
