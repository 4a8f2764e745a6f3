"""Layers without weights that combine the elements along some axes."""

from __future__ import annotations

import enum

from mnnconv.frontends.caffe.layers.geometry import check_image
from mnnconv.frontends.caffe.layers.pooling import window
from mnnconv.frontends.caffe.layers.shapes import flatten
from mnnconv.frontends.caffe.layers.table import layer
from mnnconv.ir import F32, Value, build, normal_axis, ops
from mnnconv.ir.types import require


class Region(enum.Enum):
    ACROSS_CHANNELS = 0
    WITHIN_CHANNEL = 1


class Reduction(enum.Enum):
    SUM = 1
    ASUM = 2
    SUMSQ = 3
    MEAN = 4


@layer("Softmax", reads=["softmax"])
def softmax(x: Value, *, axis: int = 1) -> Value:
    return ops.Softmax(normal_axis(axis, x.rank))(x)


@layer("LRN", "CuDNNLRNCrossChannel", reads=["lrn"])
def lrn(
    x: Value,
    *,
    local_size: int = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    k: float = 1.0,
    norm_region: Region = Region.ACROSS_CHANNELS,
) -> Value:
    """Within a channel, Caffe adds 1 whatever `k` is."""
    check_image(x)
    require(local_size % 2 == 1, "local_size must be odd")
    if norm_region is Region.ACROSS_CHANNELS:
        return ops.LRN(local_size, alpha, beta, k)(x)
    scale = 2.0**-6  # applied before the square, which would overflow float16 from 256 on
    squares = window((local_size,) * 2, (1, 1), (local_size // 2,) * 2)(ops.Unary("square")(x * scale))
    return x * ops.Binary("pow")(squares * (alpha / scale**2) + 1.0, -beta)


@layer("MVN", reads=["mvn"])
def mvn(x: Value, *, normalize_variance: bool = True, across_channels: bool = False, eps: float = 1e-9) -> Value:
    """`eps` is added to the deviation, not to the variance. The top has 4 axes."""
    x = x.unsqueeze(*range(x.rank, 4))
    axes = range(1 if across_channels else 2, x.rank)
    y = x - build.reduce("mean", x, axes, keepdims=True)
    return y / (ops.Unary("sqrt")(build.reduce("mean", y * y, axes, keepdims=True)) + eps) if normalize_variance else y


@layer("Reduction", reads=["reduction"])
def reduction(x: Value, *, operation: Reduction = Reduction.SUM, axis: int = 0, coeff: float = 1.0) -> Value:
    if operation in (Reduction.ASUM, Reduction.SUMSQ):
        x = ops.Unary("abs" if operation is Reduction.ASUM else "square")(x)
    y = build.reduce("mean" if operation is Reduction.MEAN else "sum", x, range(normal_axis(axis, x.rank), x.rank))
    return y if coeff == 1 else y * coeff


@layer("ArgMax", reads=["argmax"])
def argmax(x: Value, *, out_max_val: bool = False, top_k: int = 1, axis: int | None = None) -> Value:
    """With an axis, the positions or else the values. Without one, [N, positions and maybe values, top_k, 1...]."""
    require(top_k > 0, "top_k must be positive")
    if axis is not None:
        positions, values = _largest(x, normal_axis(axis, x.rank), top_k)
        return values if out_max_val else positions
    positions, values = _largest(flatten(x), 1, top_k)
    y = build.stack([positions, values] if out_max_val else [positions], 1)
    return y.unsqueeze(*range(3, x.rank))


def _largest(x: Value, axis: int, count: int) -> list[Value]:
    """Positions, as floats, and values. Of equal values Caffe puts the later first, so the axis is read backwards."""
    backwards = x.slice(axis, step=-1)
    if count == 1:
        values, places = build.reduce("max", x, [axis], keepdims=True), ops.ArgReduce(axis, keepdims=True)(backwards)
    else:
        values, places = ops.TopK(axis).apply(backwards, count)
    return [(x.dim(axis) - 1 - places).astype(F32), values]
