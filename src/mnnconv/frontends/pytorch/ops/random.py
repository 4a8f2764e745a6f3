"""Random numbers. A file has no generator to seed, and `pinning` must draw for each op as its translation does."""

from __future__ import annotations

from typing import Any

from mnnconv.frontends.pytorch.ops.table import Sizes, aten, broadcast_like, cast
from mnnconv.frontends.recipes import random
from mnnconv.ir import F32, I32, Value, build, ops
from mnnconv.ir.ops import Unary

_GENERATOR = ("generator",)
#: The uniform numbers whose logarithms are finite and not zero.
OPEN_RANGE = (2.0**-24, 1 - 2.0**-24)

aten("rand", _GENERATOR)(lambda size: random.uniform(build.vector(*size)))
aten("randn", _GENERATOR)(lambda size: random.normal(build.vector(*size)))
aten("randn_like", _GENERATOR)(lambda x: random.normal(ops.Shape()(x)))


@aten("rand_like uniform", _GENERATOR)
def uniform(x: Value, *, start: float = 0, to: float = 1) -> Value:
    return random.uniform(ops.Shape()(x), start, to)


@aten("normal.default normal_functional", _GENERATOR)
def normal_like(x: Value, *, mean: float = 0, std: float = 1) -> Value:
    return random.normal(ops.Shape()(x), mean, std)


@aten("normal", _GENERATOR)
def normal(mean: Any, *, std: Any = 1, size: Sizes | None = None) -> Value:
    mean, std = cast(mean, F32), cast(std, F32)
    return random.normal(ops.Shape()(mean + std) if size is None else build.vector(*size)) * std + mean


@aten("randint", _GENERATOR)
def integers(first: Any, *, high: Any = None, size: Sizes) -> Value:
    low, high = (0, first) if high is None else (first, high)
    return random.integers(build.vector(*size), cast(low, I32), cast(high, I32))


@aten("randint_like", _GENERATOR)
def integers_like(x: Value, *, low: Any = 0, high: Any) -> Value:
    return integers(low, high=high, size=x.dims())


@aten("bernoulli", _GENERATOR)
def bernoulli(x: Value, *, p: Any = None) -> Value:
    return random.bernoulli(x if p is None else broadcast_like(cast(p, F32), x))


aten("bernoulli.float", _GENERATOR)(lambda x, *, p=0.5: bernoulli(x, p=p))


@aten("exponential", _GENERATOR)
def exponential(x: Value, *, lambd: float = 1) -> Value:
    return Unary("log")(ops.Clip(*OPEN_RANGE)(uniform(x))) * (-1 / lambd)


@aten("randperm", _GENERATOR)
def permutation(count: Any) -> Value:
    return ops.TopK(0).apply(random.uniform(build.vector(count)), count)[1]


@aten("multinomial", _GENERATOR)
def multinomial(weights: Value, *, num_samples: Any, replacement: bool = False) -> Value:
    """Without replacement, the classes race: each arrives after an exponential time, at the rate of its weight."""
    if not replacement and num_samples != 1:
        return ops.TopK(weights.rank - 1).apply(weights / exponential(weights), num_samples)[1]
    if weights.rank == 1:
        return random.categorical(weights.unsqueeze(0), num_samples).squeeze(0)
    return random.categorical(weights, num_samples)
