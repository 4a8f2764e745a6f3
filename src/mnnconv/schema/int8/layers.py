"""Convolutions and dense layers, in the form that stock's int8 kernels compute rightly on every core."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mnnconv.ir import I8, I32, Const, Value, build, constant, named, ops
from mnnconv.schema import tables as t
from mnnconv.schema.int8 import accumulator
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.markers import ENTER, LEAVE, RESULT, marked
from mnnconv.schema.reshapes import with_leading_axes
from mnnconv.schema.selections import Selections
from mnnconv.schema.weights import Int8Weights

# The i8mm kernel takes output channels in blocks of 8 and positions in pairs. From MNN 3.2.0 at the latest it stores
# the wrong register where a last position without a partner meets a last block of at most 4 channels.
_BLOCK = 8


def int8_layer(
    op: ops.Conv | ops.Dense, x: Value, w: Value, bias: Value, before: Grid, after: Grid, *, zero_points: bool
) -> Value | None:
    """The layer from `x` on the grid `before` to a result on `after`, or None if it must be computed in float.

    `zero_points` says whether the target's kernel takes weights that have one. The depthwise kernel never does.
    """
    groups = op.groups if isinstance(op, ops.Conv) else 1
    depthwise = groups > 1 and w.dim(1) == 1
    weights, offsets = Int8Weights.of(w, w.dim(0)), np.asarray(constant(bias))
    shape = w.type.sizes
    if weights is None:
        return None
    if weights.zero.any() and (depthwise or not zero_points):
        if groups > 1 or (symmetric := _without_zero_points(weights, shape[1])) is None:
            return None
        weights, channels = symmetric
        x = _gathered(x, channels, x.rank - 1 if isinstance(op, ops.Dense) else 1, before)
        shape = (shape[0], len(channels), *shape[2:])
    if (fit := _fit_accumulator(x, weights, offsets, before, after)) is None:
        return None
    x, weights, before = fit
    if isinstance(op, ops.Dense):
        return _dense(op, x, weights, offsets, after)
    if depthwise:
        if groups < shape[0]:  # a depth multiplier
            x = _gathered(x, np.arange(shape[0], dtype=I32) // (shape[0] // groups), 1, before)
            op = replace(op, groups=shape[0])
        offsets = accumulator.bias_to_write(offsets, weights.scale, before, after)
        return marked(RESULT, op(x, weights.value(shape), offsets), after)
    # The kernel knows no groups.
    parts = build.split(x, 1, [shape[1]] * groups) if groups > 1 else [x]
    results = []
    for part, rows in zip(parts, np.split(np.arange(shape[0]), groups), strict=True):
        results.append(_convolution(replace(op, groups=1), part, _rows(weights, rows), shape[1:], offsets[rows], after))
    return build.concat(results, 1)


def _gathered(x: Value, channels: np.ndarray, axis: int, grid: Grid) -> Value:
    """Stock gathers in float. It may crash on a resize if it does so inside an island, so a dynamic shape leaves it."""
    gather = ops.Gather(axis, negative=False)
    return gather(x, channels) if x.type.static else marked(ENTER, gather(marked(LEAVE, x, grid), channels), grid)


def _fit_accumulator(
    x: Value, weights: Int8Weights, bias: np.ndarray, before: Grid, after: Grid
) -> tuple[Value, Int8Weights, Grid] | None:
    """The input, the weights and the input's grid. Weights that matter, but have a scale too small for the kernel,
    take a power of two from the input: its integers stay the same, and its scale shrinks."""
    for factor in (1, 2**4, 2**8, 2**12):
        grid = replace(before, scale=before.scale / factor)
        if fitted := accumulator.fitted(replace(weights, scale=weights.scale * factor), bias, grid, after):
            return x if factor == 1 else marked(ENTER, marked(LEAVE, x, before) * (1 / factor), grid), fitted, grid
    return None


def _without_zero_points(weights: Int8Weights, inputs: int) -> tuple[Int8Weights, np.ndarray] | None:
    """Symmetric weights that give the same sums, and the input channel that each of their columns is to read.

    A weight's distance from the zero point can take 9 bits. Its excess over 8 goes in a second column for that channel.
    """
    steps = (weights.integers - weights.zero[:, None].astype(I32)).reshape(len(weights.scale), inputs, -1)
    within = steps.clip(-128, 127)
    excess = steps - within
    if excess.max() > 127:
        return None
    repeated = np.flatnonzero(excess.any((0, 2)))
    integers = np.concatenate([within, excess[:, repeated]], 1).astype(I8).reshape(len(steps), -1)
    channels = np.concatenate([np.arange(inputs), repeated]).astype(I32)
    return Int8Weights(integers, weights.scale, np.zeros_like(weights.zero)), channels


def _dense(op: ops.Dense, x: Value, weights: Int8Weights, bias: np.ndarray, after: Grid) -> Value:
    outputs, inputs = weights.integers.shape
    if not _meets_i8mm_fault(x.shape[:-1], outputs):
        return marked(RESULT, op(x, weights.value((outputs, inputs)), bias), after)
    conv = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)), act=op.act)
    y = _convolution(conv, x.reshape(-1, inputs, 1, 1), weights, (inputs, 1, 1), bias, after)
    leading = x.shape[:-1]
    if leading.count(None) > 1:
        return with_leading_axes(y, x, outputs, Selections())
    return y.reshape(*(-1 if n is None else n for n in leading), outputs)


def _convolution(
    op: ops.Conv, x: Value, weights: Int8Weights, filter_shape: tuple[int, ...], bias: np.ndarray, after: Grid
) -> Value:
    """Where the i8mm kernel would go wrong, channels of zeros fill its last block and are then cut off."""
    outputs = len(bias)
    y = op(x, weights.value((outputs, *filter_shape)), bias)
    if not _meets_i8mm_fault((y.shape[0], *y.shape[2:]), outputs):
        return marked(RESULT, y, after)
    extra = (0, -outputs % _BLOCK)
    padded = Int8Weights(
        np.pad(weights.integers, (extra, (0, 0))), np.pad(weights.scale, extra, "edge"), np.pad(weights.zero, extra)
    )
    y = op(x, padded.value((len(padded.scale), *filter_shape)), np.pad(bias, extra))
    return marked(RESULT, y, after).slice(1, 0, outputs)


def _meets_i8mm_fault(positions: tuple[int | None, ...], outputs: int) -> bool:
    may_be_odd = all(n is None or n % 2 for n in positions)
    return may_be_odd and 1 <= outputs % _BLOCK <= _BLOCK // 2


def may_ignore_range(y: Value) -> bool:
    """Whether `y` is the result of a layer whose integers stock may keep only within -128 and 127.

    On Arm cores without sdot, positions go in tiles of 4, and a last tile of 2 is stored without its clamp.
    """
    if not isinstance(y.op, ops.Conv | ops.Dense) or (getattr(y.op, "groups", 1) > 1 and y.inputs[1].shape[1] == 1):
        return False
    positions = y.shape[:-1] if isinstance(y.op, ops.Dense) else (y.shape[0], *y.shape[2:])
    remainder = math.prod(n or 1 for n in positions) % 4
    return remainder != 0 if None in positions else remainder == 2


def _rows(weights: Int8Weights, rows: np.ndarray | slice) -> Int8Weights:
    return Int8Weights(weights.integers[rows], weights.scale[rows], weights.zero[rows])


def without_padding(y: Value) -> Value | None:
    """Given a raised slice that cuts off the channels that `_convolution` adds, the layer without them."""
    if y.op != ops.Slice((1,), (1,)) or y.inputs[1].items != (0,) or (outputs := y.shape[1]) is None:
        return None
    whole = y.inputs[0]
    dense = isinstance(whole.op, ops.Reshape) and whole.shape[2:] == (1, 1)
    rounded = whole.inputs[0] if dense else whole
    if rounded.op != ops.Dequantize() or rounded.inputs[0].op != ops.Quantize():
        return None
    layer, *parameters = rounded.inputs[0].inputs
    if layer.node is None or not isinstance(layer.op, ops.Dense if dense else ops.Conv):
        return None
    x, w, bias = layer.inputs
    if getattr(layer.op, "groups", 1) > 1 or w.shape[0] != whole.shape[1] or not isinstance(bias, Const):
        return None
    weights = Int8Weights.of(w, w.dim(0))
    if weights is None or not outputs or weights.integers[outputs:].any():
        return None
    with named(layer.node.name):
        kept = _rows(weights, slice(outputs)).value((outputs, *w.type.sizes[1:]))
        result = ops.Quantize()(layer.op(x, kept, bias.array[:outputs]), *parameters)
        result = ops.Dequantize()(result, *rounded.inputs[1:])
        return result.reshape(-1, outputs, 1, 1) if dense else result


def describe(table: t.Convolution2D, before: Grid, after: Grid) -> None:
    """Repeat the annotations in a layer's own table, where older releases need them.

    Up to 3.2.3 a layer without `symmetricQuan` crashes, and up to 3.2.2 so does one with external weights and no
    `scaleIn`.
    """
    table.symmetricQuan = t.QuantizedFloatParam(
        zeroPoint=before.zero, outputZeroPoint=after.zero, clampMin=after.low, clampMax=after.high
    )
    assert table.quanParameter
    table.quanParameter.scaleIn, table.quanParameter.scaleOut = before.scale, after.scale
