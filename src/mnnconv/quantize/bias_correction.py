"""How far to move a layer's bias against the mean error that the layers before it have built up.

Only the error that passes the activation counts. Where a layer is mostly silent, its error there can be large and
harmless, and a shift that cancels it ruins the few answers that matter: that cost ResNet-50 12 dB.
"""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, Node, ops
from mnnconv.quantize.placement import Readers

_ONE_SIDED = (ops.Unary("silu"), ops.Unary("hardswish"), ops.Unary("gelu"), ops.Unary("gelu_tanh"))
_OPEN = ops.Clip(-np.inf, np.inf)
# A channel that was active at no more positions than this moves half way.
_FEW = 16


def gate(layer: Node, readers: Readers) -> ops.Clip | None:
    """The part of a layer's result that is passed on; None if that depends on what it is added to."""
    if act := getattr(layer.op, "act", None):
        return act
    for reader in filter(None, readers[layer.output]):
        if reader.op == ops.Binary("add") and any(map(_as_clip, readers[reader.output])):
            return None
        if clip := _as_clip(reader):
            return clip
    return _OPEN


def _as_clip(node: Node | None) -> ops.Clip | None:
    op = node.op if node else None
    if isinstance(op, ops.Clip):
        return op
    return ops.RELU if isinstance(op, ops.LeakyRelu | ops.PRelu) or op in _ONE_SIDED else None


def shift(clip: ops.Clip, exact: np.ndarray, noisy: np.ndarray) -> np.ndarray:
    """One Newton step towards equal means after `clip`, for results of shape [groups, positions, channels]."""
    error = (exact.clip(clip.low, clip.high) - noisy.clip(clip.low, clip.high)).sum(1, dtype=float)
    active = ((noisy > clip.low) & (noisy < clip.high)).sum(1)
    return (error / (active + _FEW)).astype(F32).reshape(-1)
