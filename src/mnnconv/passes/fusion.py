"""Rules that fold per-channel arithmetic and clips into the layer before them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import F32, Const, Node, Value, constant, named, ops, sizes
from mnnconv.ir.packed import MIN_PACKED_SIZE, PackedWeights, fits_float16, is_blocked
from mnnconv.passes.algebra import clip_of_clip
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES, varying_axes, with_constant

LAYERS = (ops.Conv, ops.ConvTranspose, ops.Dense)


@dataclass(frozen=True)
class Affine:
    """x * scale + bias, with float64 parameters of the rank of `x` that do not enlarge it."""

    x: Value
    scale: np.ndarray
    bias: np.ndarray

    @property
    def axes(self) -> list[int]:
        return varying_axes(self.scale, self.x.rank)

    def vectors(self, axis: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The scale and the bias of each channel, if they vary along no other axis."""
        count = self.x.shape[axis]
        if count is None or self.axes not in ([], [axis]):
            return None
        return np.broadcast_to(self.scale.ravel(), count), np.broadcast_to(self.bias.ravel(), count)


def affine_of(y: Value) -> Affine | None:
    """`y` as an affine function with finite constant parameters."""
    found = _parameters(y) if y.dtype == F32 else None
    if found is None or found[0].shape != y.shape:
        return None
    x, *parameters = found
    scale, bias = (p.reshape((1,) * (x.rank - p.ndim) + p.shape) for p in np.broadcast_arrays(*parameters))
    return Affine(x, scale, bias) if np.isfinite(scale).all() and np.isfinite(bias).all() else None


def _parameters(y: Value) -> tuple[Value, np.ndarray | float, np.ndarray | float] | None:
    match y.op, y.inputs:
        case ops.ChannelAffine() as op, [x, Const(scale), Const(bias)]:
            return x, op.along(scale, x.rank).astype(float), op.along(bias, x.rank).astype(float)
        case ops.Unary("neg"), [x]:
            return x, -1.0, 0.0
        case ops.Binary("sub"), [Const(c), x]:
            return x, -1.0, c.astype(float)
    match y.op, with_constant(y):
        case ops.Binary("add"), (x, c):
            return x, 1.0, c.astype(float)
        case ops.Binary("sub"), (x, c):
            return x, 1.0, -c.astype(float)
        case ops.Binary("mul"), (x, c):
            return x, c.astype(float), 0.0
        case ops.Binary("div"), (x, c) if c.all():
            return x, 1 / c.astype(float), 0.0
    return None


@rule(ops.Binary, ops.Unary, ops.ChannelAffine)
def fold_affine(node: Node) -> Value | None:
    return _fold(node, keep_float16=False)


@rule(ops.Binary, ops.Unary, ops.ChannelAffine)
def fold_affine_keeping_float16(node: Node) -> Value | None:
    """A scale stays out of float16 weights, which it would turn into float32 ones of twice the size."""
    return _fold(node, keep_float16=True)


def _fold(node: Node, *, keep_float16: bool) -> Value | None:
    affine = affine_of(node.output)
    if affine is None:
        return None
    folded = _folded(affine, keep_float16)
    if folded is None and isinstance(node.op, ops.Binary) and affine.x.rank == 4 and affine.axes == [1]:
        return ops.ChannelAffine(1)(affine.x, affine.scale.ravel(), affine.bias.ravel())
    return folded


def _folded(affine: Affine, keep_float16: bool) -> Value | None:
    """`affine` as part of the op that computes its input."""
    x = affine.x
    if x.uses > 1 or x.node is None or x.fixed:
        return None
    with named(x.node.name):
        match x.op:
            case ops.Conv(act=None) | ops.ConvTranspose(act=None) | ops.Dense(act=None) as layer:
                return _into_layer(layer, affine, keep_float16)
            case ops.LayerNorm() as norm:
                return _into_layer_norm(norm, affine)
            case ops.Reshape() | ops.Squeeze() | ops.Unsqueeze() as reshape:
                ahead = _ahead_of_reshape(affine, keep_float16)
                return ahead and reshape(ahead, *x.inputs[1:])
    return _into_affine(affine, keep_float16)


def _into_layer(layer: ops.Conv | ops.ConvTranspose | ops.Dense, affine: Affine, keep_float16: bool) -> Value | None:
    """layer(x, w, b) * s + t == layer(x, w * s, b * s + t)"""
    vectors = affine.vectors(affine.x.rank - 1 if isinstance(layer, ops.Dense) else 1)
    x, w, b = affine.x.inputs
    bias = constant(b)
    if vectors is None or bias is None:
        return None
    scale, shift = vectors
    weights = w if (scale == 1).all() else _scaled(layer, w, scale.astype(F32))
    if weights is None or (keep_float16 and _is_float16(w) and not _is_float16(weights)):
        return None
    return layer(x, weights, bias * scale + shift)


def _is_float16(w: Value) -> bool:
    return isinstance(w, Const) and w.array.size >= MIN_PACKED_SIZE and fits_float16(w.array)


def _scaled(layer: ops.Conv | ops.ConvTranspose | ops.Dense, w: Value, scale: np.ndarray) -> Value | None:
    match w, layer:
        case Const(array), ops.ConvTranspose(groups=groups):
            factors = np.repeat(scale.reshape(groups, -1), len(array) // groups, axis=0)
            return Const(array * factors.reshape(*factors.shape, *[1] * (w.rank - 2)))
        case Const(array), _:
            return Const(array * scale.reshape(-1, *[1] * (w.rank - 1)))
        case Value(op=ops.Dequantize(None | 0, bits), inputs=[q, Const(steps), Const(zero)]), ops.Conv() | ops.Dense():
            if (scale > 0).all():
                return ops.Dequantize(0, bits)(q, steps * scale, np.broadcast_to(zero, scale.shape).copy())
        case _, ops.Conv() | ops.Dense() if is_blocked(w) and (packed := PackedWeights.of(w)):
            return packed.scaled(scale).value()
    return None


def _into_layer_norm(norm: ops.LayerNorm, affine: Affine) -> Value | None:
    x, *parameters = affine.x.inputs
    arrays = [p.array for p in parameters if isinstance(p, Const)]
    shape = tuple(n for n in x.shape[norm.axis :] if n is not None)
    if len(arrays) < len(parameters) or len(shape) < x.rank - norm.axis or min(affine.axes, default=x.rank) < norm.axis:
        return None
    gamma, beta = arrays or (np.ones(shape), np.zeros(shape))
    scale, bias = (p.reshape(p.shape[norm.axis :]) for p in (affine.scale, affine.bias))
    return norm(x, gamma * scale, beta * scale + bias)


def _into_affine(outer: Affine, keep_float16: bool) -> Value | None:
    """(x * a + b) * s + t == x * (a * s) + (b * s + t), where that is per channel."""
    inner = affine_of(outer.x)
    if inner is None or len(axes := {*inner.axes, *outer.axes}) != 1:
        return None
    merged = Affine(inner.x, inner.scale * outer.scale, inner.bias * outer.scale + outer.bias)
    return _folded(merged, keep_float16) or ops.ChannelAffine(*axes)(inner.x, merged.scale.ravel(), merged.bias.ravel())


def _ahead_of_reshape(affine: Affine, keep_float16: bool) -> Value | None:
    """`affine` on the input of the reshape before it, where it folds there, or its axes are one axis there."""
    source, shape = affine.x.inputs[0], sizes.dims(affine.x)
    if isinstance(source.op, RESHAPES):
        return None
    if not affine.axes:
        scale, bias = (p.reshape([1] * source.rank) for p in (affine.scale, affine.bias))
        return _folded(Affine(source, scale, bias), keep_float16)
    for before, after in sizes.runs(sizes.dims(source), shape):
        if len(before) == 1 and set(affine.axes) <= set(after) and all(isinstance(shape[i], int) for i in after):
            spread = [affine.x.shape[axis] or 1 if axis in after else 1 for axis in range(len(shape))]
            along = [-1 if axis in before else 1 for axis in range(source.rank)]
            moved = Affine(source, *(np.broadcast_to(p, spread).reshape(along) for p in (affine.scale, affine.bias)))
            if (folded := _folded(moved, keep_float16)) or not isinstance(source.op, ops.GroupNorm):
                return folded
            return ops.ChannelAffine(*before)(source, moved.scale.ravel(), moved.bias.ravel())
    return None


@rule(ops.Binary)
def fold_quantized_bias(node: Node) -> Value | None:
    """A bias under a Dequantize takes the place of a layer's zero bias, and keeps its integers."""
    for y, bias in (node.inputs, node.inputs[::-1]):
        match y.op, y.inputs:
            case ops.Conv(act=None) | ops.ConvTranspose(act=None) | ops.Dense(act=None) as layer, [x, w, Const(old)]:
                if node.op != ops.Binary("add") or not bias.fixed or old.any() or y.uses > 1 or not y.node:
                    continue
                channels = (len(old), *[1] * (0 if isinstance(layer, ops.Dense) else y.rank - 2))
                if bias.rank <= y.rank and bias.shape[-len(channels) :] == channels and bias.type.size == len(old):
                    with named(y.node.name):
                        return layer(x, w, bias.reshape(-1))
    return None


@rule(ops.Clip)
def fold_clip(node: Node) -> Value | None:
    x = node.inputs[0]
    reshape = x if isinstance(x.op, RESHAPES) and x.uses == 1 else None
    match node.op, x.inputs[0] if reshape else x:
        case ops.Clip() as clip, Value(op=layer, uses=1, node=Node(name=name, inputs=inputs)):
            if isinstance(layer, LAYERS):
                with named(name):
                    y = replace(layer, act=clip_of_clip(layer.act, clip))(*inputs)
                return x.op(y, *x.inputs[1:]) if reshape and x.op else y
    return None


RULES = (fold_affine, fold_quantized_bias, fold_clip)
RULES_KEEPING_FLOAT16 = (fold_affine_keeping_float16, fold_quantized_bias, fold_clip)
