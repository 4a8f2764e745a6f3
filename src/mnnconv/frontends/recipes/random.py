"""Distributions, from the two that the IR has. A shape is an integer vector.

In float16 a uniform number may round up to 1, so nothing here counts on its being less.
"""

from __future__ import annotations

from numpy.typing import DTypeLike

from mnnconv.ir import F32, I32, Operand, Value, as_value, build, ops

#: How many normal numbers are drawn for a truncated one. All of them miss 4 times in a million.
TRIES = 4
TRUNCATION = 2.0


def uniform(shape: Value, low: float = 0, high: float = 1) -> Value:
    return _scaled(ops.Random("uniform")(shape), high - low, low)


def normal(shape: Value, mean: float = 0, deviation: float = 1) -> Value:
    return _scaled(ops.Random("normal")(shape), deviation, mean)


def _scaled(x: Value, scale: float, shift: float) -> Value:
    y = x if scale == 1 else x * float(scale)
    return y + float(shift) if shift else y


def truncated_normal(shape: Value) -> Value:
    """Standard normal within two deviations: the last of several tries that lies there, or else the first, clipped."""
    tries = normal(build.vector(TRIES, shape))
    y = ops.Clip(-TRUNCATION, TRUNCATION)(build.take(tries, 0))
    for i in range(1, TRIES):
        x = build.take(tries, i)
        y = ops.Select()(ops.Binary("lt")(ops.Unary("abs")(x), TRUNCATION), x, y)
    return y


def integers(shape: Value, low: Operand, high: Operand, dtype: DTypeLike = I32) -> Value:
    """From `low` up to but not including `high`."""
    count = (as_value(high) - low).astype(I32)
    drawn = ops.Binary("min")((uniform(shape) * count.astype(F32)).astype(I32), count - 1)
    return drawn.astype(dtype) + as_value(low).astype(dtype)


def bernoulli(probability: Value) -> Value:
    """True with the probability that each element gives."""
    threshold = ops.Select()(ops.Binary("lt")(probability, 1.0), probability, 2.0)
    return ops.Binary("lt")(uniform(ops.Shape()(probability)), threshold)


def categorical(weights: Value, samples: int | Value) -> Value:
    """[batch, samples] int32 classes, drawn with replacement in proportion to `weights`, [batch, classes].

    A class is the number of running sums that a uniform share of the total has reached.
    """
    sums = ops.CumSum(1)(weights).unsqueeze(1)
    total = sums.slice(2, -1)
    shares = uniform(build.vector(weights.dim(0), samples)).unsqueeze(2) * total
    passed = ops.Binary("and")(ops.Binary("le")(sums, shares), ops.Binary("lt")(sums, total))
    return build.reduce("sum", passed.astype(I32), [2])


def dropout(x: Value, rate: Operand) -> tuple[Value, Value]:
    """`x` with a share `rate` of its elements zeroed and the others scaled up, and the mask of those others."""
    mask = ops.Binary("ge")(uniform(ops.Shape()(x)), rate)
    return ops.Select()(mask, x / (1.0 - as_value(rate)), 0.0), mask
