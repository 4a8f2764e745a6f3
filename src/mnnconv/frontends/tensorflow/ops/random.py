"""Random ops. Their seeds are ignored: MNN's generator is another, and takes none."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.frontends.recipes import random
from mnnconv.frontends.registry import Registry
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.table import RESTATED, Symbolic, translates
from mnnconv.ir import Value, ops

_IGNORED = ("seed", "seed2", "dtype")  # every float is float32

translates("RandomUniform", ignores=_IGNORED)(random.uniform)
translates("RandomStandardNormal", ignores=_IGNORED)(random.normal)
translates("TruncatedNormal", ignores=_IGNORED)(random.truncated_normal)


@translates("RandomUniformInt", ignores=_IGNORED)
def integers(shape: Value, low: Value, high: Value) -> Value:
    return random.integers(shape, low, high, low.dtype)


@translates("Multinomial", ignores=_IGNORED)
def multinomial(logits: Value, samples: Value, *, output_dtype: str = "int64") -> Value:
    return random.categorical(ops.Softmax(1)(logits), samples).astype(dtype_of(output_dtype))


on_seeded = Registry(ignores=RESTATED)


@dataclass(frozen=True)
class Seeded(Symbolic):
    """The numbers of a stateless op are a function of its seed, and a model may count on that. A dropout does not."""

    ops = on_seeded
    what = "the numbers that a stateless random op computes from its seed"

    numbers: Value


@translates("StatelessRandomUniform", "StatelessRandomUniformV2", ignores=["Tseed", "dtype"])
def stateless_uniform(shape: Value, *seeds: None) -> Seeded:
    return Seeded(random.uniform(shape))


def _numbers(x: Seeded | Value) -> Value:
    return x.numbers if isinstance(x, Seeded) else x


@on_seeded("Mul")
def scale(a: Seeded | Value, b: Seeded | Value) -> Seeded:
    return Seeded(_numbers(a) * _numbers(b))


@on_seeded("Add", "AddV2")
def shift(a: Seeded | Value, b: Seeded | Value) -> Seeded:
    return Seeded(_numbers(a) + _numbers(b))


@on_seeded("GreaterEqual")
def mask(a: Seeded | Value, b: Seeded | Value) -> Value:
    return ops.Binary("ge")(_numbers(a), _numbers(b))
