"""Rules that recognise spelled-out layer, RMS, instance and group normalisation."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from mnnconv.ir import Node, Value, inverse, ops, sizes
from mnnconv.ir.types import product
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES
from mnnconv.passes.polynomials import (
    ONE,
    Monomial,
    Polynomial,
    arithmetic_sources,
    equals,
    expand,
    monomial,
    multiple,
    scaled,
)

#: The power to which the root must be raised in order to divide by the standard deviation.
_ROOTS = {ops.Unary("rsqrt"): 1, ops.Unary("sqrt"): -1}


@dataclass(frozen=True)
class _Variance:
    """The variance of `x` over `axes`, plus `epsilon`. Without a `mean` it is the mean square."""

    x: Value
    mean: Value | None
    axes: tuple[int, ...]
    epsilon: float


@rule(ops.Binary)
def find_normalisation(node: Node) -> Value | None:
    """a * (x - mean) / sqrt(variance + epsilon) + b, in any arrangement."""
    y = node.output
    for root in arithmetic_sources(y, 5):
        if isinstance(root.op, ops.Unary) and root.op in _ROOTS and (variance := _variance(root.inputs[0])):
            x, mean, divided = variance.x, variance.mean, {(root, _ROOTS[root.op])}
            pattern: dict[Monomial, float] = {monomial(x) | divided: 1}
            if mean:
                pattern[monomial(mean) | divided] = -1
            if fit := multiple(_expand(y, x, root, means=[mean] if mean else []), pattern):
                return scaled(_standardized(variance), *fit, like=y)
    return None


def _times_mean(y: Value) -> int | None:
    """`y` divided by the mean over its axes: 1 for a mean, the number of terms for a sum, else None."""
    match y.op:
        case ops.Reduce("mean", _, True):
            return 1
        case ops.Reduce("sum", axes, True):
            return product(y.inputs[0].shape[axis] for axis in axes)
    return None


def _expand(y: Value, *variables: Value, means: list[Value]) -> Polynomial | None:
    return expand(y, *variables, *means, units={mean: float(_times_mean(mean) or 1) for mean in means})


def _variance(y: Value) -> _Variance | None:
    for outer in filter(_times_mean, arithmetic_sources(y, 4)):
        assert isinstance(outer.op, ops.Reduce)
        squares, axes = outer.inputs[0], outer.op.axes
        nearby = (*arithmetic_sources(y, 4), *arithmetic_sources(squares, 3))
        means = [m for m in nearby if m is not outer and _times_mean(m) and _axes(m) == axes]
        centred = ((m.inputs[0], m) for m in means)
        uncentred = ((x, None) for x in arithmetic_sources(squares, 1))
        for x, mean in itertools.chain(centred, uncentred):
            if x.shape == squares.shape and (epsilon := _epsilon(y, outer, x, mean)) is not None:
                return _Variance(x, mean, axes, epsilon)
    return None


def _axes(y: Value) -> tuple[int, ...]:
    return y.op.axes if isinstance(y.op, ops.Reduce) else ()


def _epsilon(y: Value, outer: Value, x: Value, mean: Value | None) -> float | None:
    """What `y` adds to mean((x - m)²), to mean(x²) - m², or, without the mean m, to mean(x²)."""
    means = [mean] if mean else []
    total, squares = _expand(y, means=[outer, *means]), _expand(outer.inputs[0], x, means=means)
    # For each formula, the terms with the mean inside the outer reduction and those outside it.
    forms: list[tuple[dict[Monomial, float], dict[Monomial, float]]] = [({}, {})]
    if mean:
        forms = [({monomial(x, mean): -2, monomial(mean, mean): 1}, {}), ({}, {monomial(mean, mean): -1})]
    if total is None or (ONE in total and total[ONE].size != 1):
        return None
    epsilon = total[ONE].item() if ONE in total else 0.0
    for inside, outside in forms:
        wanted_squares, wanted_total = {monomial(x, x): 1} | inside, {monomial(outer): 1, ONE: epsilon} | outside
        if equals(squares, wanted_squares) and equals(total, wanted_total):
            return epsilon
    return None


def _standardized(variance: _Variance) -> Value:
    x, axes = variance.x, variance.axes
    kept = [axis for axis in range(x.rank) if axis not in axes]
    channels = x.shape[kept[1]] if len(kept) == 2 and kept[0] == 0 else None
    if variance.mean and channels and axes != (x.rank - 1,):
        perm = (0, *range(kept[1], x.rank), *range(1, kept[1]))
        return ops.GroupNorm(channels, variance.epsilon)(x.transpose(perm)).transpose(inverse(perm))
    perm = (*kept, *axes)
    norm = ops.LayerNorm(len(kept), variance.epsilon, rms=variance.mean is None)
    return norm(x.transpose(perm)).transpose(inverse(perm))


@rule(ops.GroupNorm)
def ungroup_channels(node: Node) -> Value | None:
    """Instance normalisation of an image reshaped to [N, groups, ...] is group normalisation of the image."""
    match node.op, node.inputs[0]:
        case ops.GroupNorm(groups), Value(op=reshape, inputs=[x, *shape]) as grouped if isinstance(reshape, RESHAPES):
            channels = x.shape[1] if x.rank > 2 and sizes.dims(x)[0] == sizes.dims(grouped)[0] else None
            if channels and channels % groups == 0 and grouped.shape[1] == groups:
                return reshape(node.op(x), *shape)
    return None
