"""The translation of each op. Every module here enters its ops in the one table, `translates`."""

from mnnconv.frontends.onnx.ops import (  # noqa: F401
    activations,
    attention,
    control,
    elementwise,
    experts,
    fused,
    grouped_attention,
    indexing,
    linear,
    linear_attention,
    normalization,
    qlinear,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    retired,
    rotary,
    sampling,
    sequences,
    shape,
    signal,
    windows,
)
from mnnconv.frontends.onnx.ops.table import translates

__all__ = ["translates"]
