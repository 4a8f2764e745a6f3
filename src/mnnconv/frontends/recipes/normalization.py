"""Parts of normalisations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.ir import F32, Const, Value, build, ops
from mnnconv.ir.ops import Unary


def affine(x: Value, scale: Value, bias: Value) -> Value:
    if x.rank > 1 and scale.rank == 1 and scale.fixed and bias.fixed:
        return ops.ChannelAffine()(x, scale, bias)
    return x * scale.unsqueeze(*range(scale.rank, x.rank - 1)) + bias.unsqueeze(*range(bias.rank, x.rank - 1))


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = build.reduce("mean", x, axes, keepdims=True)
    return mean, build.reduce("mean", Unary("square")(x - mean), axes, keepdims=True)


def normalize(x: Value, gamma: Value, beta: Value | None, op: ops.LayerNorm) -> Value:
    """Gamma and beta may have any shape that broadcasts."""
    sizes = x.shape[op.axis :]
    spans = gamma.rank == len(sizes) and all(
        n == m or (m is None and n != 1) for n, m in zip(gamma.shape, sizes, strict=True)
    )
    if spans and isinstance(gamma, Const) and (beta is None or (isinstance(beta, Const) and beta.shape == gamma.shape)):
        return op(x, gamma, beta or np.zeros(gamma.type.sizes, F32))
    return op(x) * gamma if beta is None else op(x) * gamma + beta
