"""Rounding a layer's weights so that its results change little, on the grids that suit its inputs best.

Each column's rounding error is made up for by the columns not yet rounded, as far as their inputs are correlated with
its own (GPTQ). A row is rounded on several grids, and keeps the one that leaves the least error once its scale is
fitted to the integers by least squares. `block_rounding` does the same for blocks that have offsets.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mnnconv.ir import F32, I8
from mnnconv.ir.packed import PackedWeights
from mnnconv.quantize import rounding
from mnnconv.quantize.block_rounding import compensated_blocks, most_inset
from mnnconv.quantize.layer_inputs import LayerInputs, from_spans, in_spans
from mnnconv.schema.weights import Int8Weights

# What the best of several grids gains falls with the root of a row's length. So this many weights are tried for each
# row, and this many for a layer, over all grids.
_TRIED_IN_A_ROW, _TRIED_IN_A_LAYER, _MOST_GRIDS = 1 << 12, 1 << 22, 32
# Slightly coarser grids are tried too, as a short row may happen to lie near one.
_COARSEST = 1.04
# Up to this many levels, clipping a row's largest weights always pays.
_FEW_LEVELS = 64
_MOST_REFIT = 0.25


def to_int8(weights: np.ndarray, inputs: LayerInputs, limit: int) -> Int8Weights:
    """`weights` are [groups, outputs, k]."""
    scale = rounding.scales(weights.reshape(-1, weights.shape[-1]), limit)
    steps = in_spans(weights / scale.reshape(len(weights), -1, 1), inputs.span)
    integers, stretch = _on_best_grids(steps, len(weights), inputs, -limit, limit)
    rows = from_spans(integers, len(weights), weights.shape[-1]).reshape(len(scale), -1)
    return Int8Weights(rows, scale * stretch.ravel(), np.zeros(len(scale), I8))


def improved(nearest: PackedWeights, weights: np.ndarray, inputs: LayerInputs) -> PackedWeights:
    """`weights` [groups, outputs, k] in the format of `nearest`, which holds them rounded to the nearest.

    With symmetric blocks, each block must be a span of `inputs`.
    """
    (groups, outputs, count), block = weights.shape, math.prod(nearest.block)
    if block < count and block < inputs.span:
        return _in_blocks(nearest, weights[0], inputs)
    scale, offset = (array.reshape(groups, outputs, -1, 1) for array in (nearest.scale, nearest.offset))
    steps = (weights.reshape(groups, outputs, -1, block) - offset) / np.where(scale > 0, scale, 1)
    top = (1 << (nearest.bits - 1)) - 1
    low = -top if nearest.symmetric else -top - 1
    grids = groups * count // block
    integers, stretch = _on_best_grids(in_spans(steps.reshape(weights.shape), inputs.span), grids, inputs, low, top)
    stretch = stretch.reshape(groups, -1, outputs).mT.reshape(nearest.scale.shape)
    integers = from_spans(integers, groups, count).reshape(nearest.shape)
    return replace(nearest, integers=integers, scale=nearest.scale * stretch)


def _on_best_grids(
    steps: np.ndarray, grids: int, inputs: LayerInputs, low: int, high: int
) -> tuple[np.ndarray, np.ndarray]:
    """Integers for `steps` [spans, outputs, span], and the factors [grids, outputs] that their scales need.

    The spans of an output lie on that many `grids`, an equal run of them on each.
    """
    spans, outputs, span = steps.shape
    factors = inputs.factors()
    order = np.arange(spans)[:, None], factors.order
    stretches = _stretches(spans * span // grids, steps.size, high - low + 1)
    tried = (steps.mT[order][:, :, None] / stretches[:, None]).reshape(spans, span, -1)
    whole, errors = rounding.round_in_turn(np.ascontiguousarray(tried), factors.lower, low, high)
    del tried
    # Errors e cost |metric @ e|^2. Fit errors = refit * whole.
    metric = (factors.lower * np.sqrt(factors.pivots / factors.pivots.max())[:, None]).mT
    x, y = metric @ whole, metric @ errors
    xx, xy, yy = (
        np.einsum("sij,sij->sj", a, b).reshape(grids, -1, len(stretches), outputs).sum(1, dtype=float)
        for a, b in ((x, x), (x, y), (y, y))
    )
    refit = np.divide(xy, xx, out=np.zeros_like(xy), where=xx > 0).clip(-_MOST_REFIT, _MOST_REFIT)
    best = ((yy - 2 * refit * xy + refit**2 * xx) * stretches[:, None] ** 2).argmin(1, keepdims=True)
    columns = np.repeat(best * outputs + np.arange(outputs), spans // grids, 0)
    integers = np.empty((spans, span, outputs), I8)
    integers[order] = np.take_along_axis(whole, columns, 2)
    return integers.mT, np.take_along_axis(stretches[:, None] * (1 + refit), best, 1)[:, 0].astype(F32)


def _stretches(length: int, size: int, levels: int) -> np.ndarray:
    """The steps to try, over that of the grid which just spans a row of this `length`, in a layer of this `size`."""
    count = min(_TRIED_IN_A_ROW // length, _TRIED_IN_A_LAYER // size, _MOST_GRIDS)
    finest = 1 - 2 * most_inset(length, levels) / levels
    if count > 2:
        return np.linspace(finest, _COARSEST, count, dtype=F32)
    return np.array([(1 + finest) / 2 if levels <= _FEW_LEVELS else 1], F32)


def _in_blocks(nearest: PackedWeights, weights: np.ndarray, inputs: LayerInputs) -> PackedWeights:
    """`compensated_blocks` works in the range of float16, so each row is brought near 1 by a power of two."""
    block, count = math.prod(nearest.block), weights.shape[1]
    factors, ones = inputs.factors(block), np.ones(inputs.span, F32)
    unit = np.ldexp(F32.type(0.5), np.frexp(np.abs(weights).max(1, keepdims=True))[1])
    spans = in_spans((weights / unit)[None], inputs.span)
    parts = [compensated_blocks(rows, factors.of_group(i), nearest.bits, ones) for i, rows in enumerate(spans)]
    integers = np.concatenate([part.integers for part in parts], 1)[:, :count]
    scale, offset = (
        (np.concatenate(arrays, 1)[:, : count // block] * unit).reshape(nearest.scale.shape)
        for arrays in zip(*((part.scale, part.offset) for part in parts), strict=True)
    )
    return replace(nearest, integers=integers.reshape(nearest.shape), scale=scale, offset=offset)
