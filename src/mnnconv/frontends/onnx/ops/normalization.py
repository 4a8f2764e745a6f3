"""Normalisations. `stash_type` asks for statistics in at least float32, which is all that we compute in."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.frontends.recipes.normalization import affine, moments, normalize
from mnnconv.ir import Value, build, normal_axis, ops
from mnnconv.ir.ops import Binary, Select, Unary


# With `spatial` = 0 the parameters have more axes, which their shapes say too.
@translates("BatchNormalization", ignores=("spatial",))
def batch_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    opset: int,
    outputs: int,
) -> tuple[Value, ...]:
    if opset < 14 and outputs > 1:
        raise UnsupportedError("the training outputs of opsets before 14 are not supported")
    running: list[Value] = []
    if training_mode:
        current = [moment.reshape(-1) for moment in moments(x, [0, *range(2, x.rank)])]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), current, strict=True)]
        mean, variance = current
    scale = gamma / Unary("sqrt")(variance + epsilon)
    return affine(x, scale, beta - mean * scale), *running


@translates("InstanceNormalization")
def instance_norm(x: Value, gamma: Value, beta: Value, *, epsilon: float = 1e-5) -> Value:
    channels = x.shape[1] or known_size(gamma, 0, "the number of channels")
    return affine(ops.GroupNorm(channels, epsilon)(x), gamma, beta)


@translates("GroupNormalization", ignores=("stash_type",))
def group_norm(x: Value, gamma: Value, beta: Value, *, epsilon: float = 1e-5, num_groups: int, opset: int) -> Value:
    if opset < 21 and gamma.shape == (num_groups,):
        groups = build.arange(x.dim(1)) // (x.dim(1) // num_groups)
        gamma, beta = build.take(gamma, groups), build.take(beta, groups)
    return affine(ops.GroupNorm(num_groups, epsilon)(x), gamma, beta)


@translates("LayerNormalization", ignores=("stash_type",))
def layer_norm(
    x: Value, gamma: Value, beta: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, outputs: int = 1
) -> tuple[Value, ...]:
    axis = normal_axis(axis, x.rank)
    y = normalize(x, gamma, beta, ops.LayerNorm(axis, epsilon))
    if outputs == 1:
        return (y,)
    mean, variance = moments(x, range(axis, x.rank))
    return y, mean, Unary("rsqrt")(variance + epsilon)


@translates("RMSNormalization", "SimplifiedLayerNormalization", ignores=("stash_type",))
def rms_norm(x: Value, gamma: Value, *, axis: int = -1, epsilon: float = 1e-5) -> tuple[Value, Value]:
    axis = normal_axis(axis, x.rank)
    power = build.reduce("mean", Unary("square")(x), range(axis, x.rank), keepdims=True)
    return normalize(x, gamma, None, ops.LayerNorm(axis, epsilon, rms=True)), Unary("rsqrt")(power + epsilon)


@translates("MeanVarianceNormalization")
def mean_variance_norm(
    x: Value,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
    opset: int,
) -> Value:
    if opset < 9:
        axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    mean, variance = moments(x, axes or range(x.rank))
    return (x - mean) / (Unary("sqrt")(variance) + epsilon) if normalize_variance else x - mean


@translates("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    kinds: dict[int, ops.UnaryKind] = {1: "abs", 2: "square"}
    total = build.reduce("sum", Unary(option("p", p, kinds))(x), [axis], keepdims=True)
    norm = total if p == 1 else Unary("sqrt")(total)
    return x / Select()(Binary("eq")(norm, 0), 1, norm)


@translates("LRN")
def lrn(x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int) -> Value:
    return ops.LRN(size, alpha, beta, bias)(x)
