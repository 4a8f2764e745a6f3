"""Normalisations, each as the IR's one op."""

from __future__ import annotations

import numpy as np

from mnnconv.frontends.pytorch.ops.table import Sizes, aten, refuse_training
from mnnconv.frontends.pytorch.program import Meta
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.frontends.recipes.normalization import affine, moments, normalize
from mnnconv.ir import F32, Const, Value, build, ops
from mnnconv.ir.ops import Unary

_TRAINING = "a norm uses the batch's statistics and changes its own"
_CUDNN = ("cudnn_enable", "cudnn_enabled")


def _scaled(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is None and bias is None:
        return x
    return affine(x, weight or build.full([x.dim(1)], 1), bias or build.full([x.dim(1)], 0))


@aten(
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training _batch_norm_no_update",
    ignores=("momentum", *_CUDNN),
)
def batch_norm(
    x: Value,
    *,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = False,
    eps: float,
) -> Value:
    """A layer that keeps no statistics uses the batch's in evaluation too."""
    if running_mean and running_var:
        if training:
            refuse_training(_TRAINING)
    elif x.shape[0] == 1 and x.shape[1] and x.rank > 2:  # what instance normalisation decomposes to
        return _scaled(ops.GroupNorm(x.shape[1], eps)(x), weight, bias)
    else:
        running_mean, running_var = (moment.reshape(-1) for moment in moments(x, [0, *range(2, x.rank)]))
    scale = (weight or Const(1.0)) / Unary("sqrt")(running_var + eps)
    return affine(x, scale, (bias or Const(0.0)) - running_mean * scale)


@aten("instance_norm", ignores=("momentum", *_CUDNN))
def instance_norm(
    x: Value,
    *,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    eps: float,
) -> Value:
    if running_mean:
        statistics = {"running_mean": running_mean, "running_var": running_var}
        return batch_norm(x, weight=weight, bias=bias, training=use_input_stats, eps=eps, **statistics)
    return group_norm(x, num_groups=known_size(x, 1, "the number of channels"), weight=weight, bias=bias, eps=eps)


@aten("group_norm", ignores=_CUDNN)
def group_norm(
    x: Value, *, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    return _scaled(ops.GroupNorm(num_groups, eps)(x), weight, bias)


@aten("native_group_norm", ignores=("N", "C", "HxW"))
def native_group_norm(
    x: Value, *, weight: Value | None, bias: Value | None, group: int, eps: float
) -> tuple[Value, ...]:
    """The ignored attributes repeat the input's sizes."""
    mean, variance = (moment.squeeze(2) for moment in moments(x.reshape(0, group, -1), [2]))
    return group_norm(x, num_groups=group, weight=weight, bias=bias, eps=eps), mean, Unary("rsqrt")(variance + eps)


@aten("layer_norm native_layer_norm", ignores=_CUDNN)
def layer_norm(
    x: Value, *, normalized_shape: Sizes, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> tuple[Value, ...]:
    op = ops.LayerNorm(x.rank - len(normalized_shape), eps)
    mean, variance = moments(x, range(op.axis, x.rank))
    y = normalize(x, weight, bias, op) if weight else op(x) + bias if bias else op(x)
    return y, mean, Unary("rsqrt")(variance + eps)


@aten("rms_norm _fused_rms_norm")
def rms_norm(
    x: Value, *, normalized_shape: Sizes, weight: Value | None = None, eps: float | None = None, meta: Meta
) -> Value:
    """By default epsilon is that of the type that PyTorch computes in."""
    default = np.finfo(np.float64 if meta.dtype == "float64" else F32).eps
    op = ops.LayerNorm(x.rank - len(normalized_shape), float(default if eps is None else eps), rms=True)
    return normalize(x, weight, None, op) if weight else op(x)
