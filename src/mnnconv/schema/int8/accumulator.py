"""Weights and biases that stock's integer accumulator gets right.

The depthwise kernel, and up to MNN 3.1.3 every int8 kernel, computes a channel as

    units = sum(w * (x - input zero)) + trunc(bias / unit) + trunc(output zero * output scale / unit)
    result = round(units * unit / output scale)

with `units` in int32. `unit` is the input scale times the weight scale: the real value of a 1 in that sum.
"""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, I8
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.weights import Int8Weights

# The kernel puts 1e-6 in place of any smaller weight scale.
_LEAST_SCALE = 1.001e-6
# Half of int32's range is left for the sum of products.
_MAX_BIAS_UNITS = 2.0**30
# With this many units to an output step, truncating to whole units hardly ever changes a result.
_UNITS_PER_STEP = 1024
# How many output steps the coarser weights of a channel may move its result, for inputs of `_INPUT_STEPS` at random.
_TOLERATED_STEPS, _INPUT_STEPS = 0.25, 128


def fitted(weights: Int8Weights, bias: np.ndarray, before: Grid, after: Grid) -> Int8Weights | None:
    """`weights` with a scale for each channel that the accumulator can work in, or None if that would change results.

    A scale becomes finer where the integers have room to double, which is exact. It becomes coarser where the kernel
    would replace it, or the bias would overflow: that is in dead channels, whose weights are all but zero.
    """
    weights = _refined(weights, wanted=after.scale / before.scale / _UNITS_PER_STEP)
    largest_bias = np.abs(bias) + abs(after.zero) * after.scale
    least = np.maximum(largest_bias / before.scale / _MAX_BIAS_UNITS, _LEAST_SCALE)
    if (np.abs(weights.scale) >= least).all():
        return weights
    scale = np.where(np.abs(weights.scale) >= least, weights.scale, least).astype(F32)
    ratio = weights.scale / scale
    zero = np.rint(weights.zero * ratio)
    steps = np.rint((weights.integers - weights.zero[:, None].astype(F32)) * ratio[:, None])
    coarser = Int8Weights(np.clip(steps + zero[:, None], -128, 127).astype(I8), scale, zero.astype(I8))
    error = np.linalg.norm(coarser.floats() - weights.floats(), axis=1) * _INPUT_STEPS * before.scale
    return coarser if error.max() <= _TOLERATED_STEPS * after.scale else None


def _refined(weights: Int8Weights, wanted: float) -> Int8Weights:
    """The same weights, with each scale halved until it reaches `wanted` or the integers fill their range."""
    ends = np.stack([weights.integers.min(1), weights.integers.max(1), weights.zero]).astype(float)
    with np.errstate(divide="ignore"):
        room = np.floor(np.log2(127 / np.abs(ends).max(0)))
        need = np.ceil(np.log2(np.abs(weights.scale) / wanted))
        allowed = np.floor(np.log2(np.abs(weights.scale) / _LEAST_SCALE))
    factor = np.exp2(np.minimum.reduce([room, need, allowed]).clip(min=0))
    if (factor == 1).all():
        return weights
    integers, zero = weights.integers * factor[:, None], weights.zero * factor
    return Int8Weights(integers.astype(I8), (weights.scale / factor).astype(F32), zero.astype(I8))


def bias_to_write(bias: np.ndarray, weight_scale: np.ndarray, before: Grid, after: Grid) -> np.ndarray:
    """The bias with which the kernel's two truncations add up to one rounding to the nearest unit."""
    unit, lost = _unit_and_lost_zero(weight_scale, before, after)
    units = bias / unit + lost
    return ((units + np.sign(units) / 2) * unit).astype(F32)


def bias_as_read(bias: np.ndarray, weight_scale: np.ndarray, before: Grid, after: Grid) -> np.ndarray:
    """The inverse of `bias_to_write`. Of any other bias, it is what the truncations leave on average."""
    unit, lost = _unit_and_lost_zero(weight_scale, before, after)
    units = bias / unit
    return ((np.sign(units) * np.maximum(np.abs(units) - 0.5, 0) - lost) * unit).astype(F32)


def _unit_and_lost_zero(weight_scale: np.ndarray, before: Grid, after: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's unit, and the fraction of one that truncation takes from the zero point, in stock's float32."""
    scale = np.where(np.abs(weight_scale) < 1e-6, 1e-6, weight_scale).astype(F32)
    zero_units = np.float32(after.zero) / (scale * (np.float32(before.scale) / np.float32(after.scale)))
    return scale.astype(float) * before.scale, zero_units - np.trunc(zero_units)
