"""Activations, and arithmetic between blobs."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence

from mnnconv.frontends.caffe.layers.table import layer
from mnnconv.frontends.recipes import random
from mnnconv.ir import F32, Value, ops
from mnnconv.ir.types import require


def _affine(x: Value, scale: float, shift: float = 0.0) -> Value:
    x = x if scale == 1 else x * scale
    return x if shift == 0 else x + shift


def _log_of(base: float) -> float:
    require(base == -1 or (base > 0 and base != 1), f"{base:g} cannot be a base")
    return 1.0 if base == -1 else math.log(base)


@layer("ReLU", reads=["relu"])
def relu(x: Value, *, negative_slope: float = 0.0) -> Value:
    return ops.LeakyRelu(negative_slope)(x) if negative_slope else ops.RELU(x)


@layer("ReLU6", reads=["relu", "relu6"])
def relu6(x: Value, *, negative_slope: float = 0.0, threshold: float = 6.0) -> Value:
    if negative_slope:
        return ops.Clip(high=threshold)(ops.LeakyRelu(negative_slope)(x))
    return ops.Clip(0.0, threshold)(x)


@layer("Clip", reads=["clip"])
def clip(x: Value, *, min: float, max: float) -> Value:
    return ops.Clip(min, max)(x)


@layer("ELU", reads=["elu"])
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.Elu(alpha)(x)


@layer("Sigmoid", reads=["sigmoid"])
def sigmoid(x: Value) -> Value:
    return ops.Unary("sigmoid")(x)


@layer("TanH", reads=["tanh"])
def tanh(x: Value) -> Value:
    return ops.Unary("tanh")(x)


@layer("AbsVal")
def absval(x: Value) -> Value:
    return ops.Unary("abs")(x)


@layer("BNLL")
def bnll(x: Value) -> Value:
    return ops.Unary("softplus")(x)


@layer("Swish", reads=["swish"])
def swish(x: Value, *, beta: float = 1.0) -> Value:
    return x * sigmoid(_affine(x, beta))


@layer("Threshold", reads=["threshold"])
def step(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.Binary("gt")(x, threshold).astype(F32)


@layer("Power", reads=["power"])
def power_(x: Value, *, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> Value:
    y = _affine(x, scale, shift)
    return y if power == 1 else ops.Binary("pow")(y, power)


@layer("Exp", reads=["exp"])
def exp(x: Value, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Value:
    return ops.Unary("exp")(_affine(x, scale * _log_of(base), shift * _log_of(base)))


@layer("Log", reads=["log"])
def log(x: Value, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Value:
    return _affine(ops.Unary("log")(_affine(x, scale, shift)), 1 / _log_of(base))


@layer("Dropout", reads=["dropout"])
def dropout(
    x: Value, *, training: bool, dropout_ratio: float = 0.5, scale_train: bool = True, sample_weights_test: bool = False
) -> Value:
    """Faster R-CNN's fork can leave the scaling to inference, and Bayesian SegNet's can drop at inference too."""
    if training or sample_weights_test:
        x, _ = random.dropout(x, dropout_ratio)
    return x if scale_train else x * (1 - dropout_ratio)


class Operation(enum.Enum):
    PROD = 0
    SUM = 1
    MAX = 2


@layer("Eltwise", reads=["eltwise"], ignores=["stable_prod_grad"])
def eltwise(first: Value, *rest: Value, operation: Operation = Operation.SUM, coeff: Sequence[float] = ()) -> Value:
    terms = [first, *rest]
    require(all(x.rank == first.rank for x in rest), "its bottoms differ in rank")
    if operation is not Operation.SUM:
        return functools.reduce(ops.Binary("mul" if operation is Operation.PROD else "max"), terms)
    require(len(coeff) in (0, len(terms)), f"it has {len(coeff)} coefficients for {len(terms)} bottoms")
    return functools.reduce(ops.Binary("add"), map(_affine, terms, coeff or [1.0] * len(terms)))


@layer("Axpy")
def axpy(a: Value, x: Value, y: Value) -> Value:
    """SENet's gate and shortcut. `a` has a number for each channel of each sample."""
    return a.unsqueeze(*range(a.rank, x.rank)) * x + y


@layer("SpatialProduct")
def spatial_product(x: Value, mask: Value) -> Value:
    require(x.rank == mask.rank == 4 and mask.shape[1] == 1, "it needs an image and a mask of one channel")
    return x * mask
