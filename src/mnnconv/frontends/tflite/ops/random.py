"""Random ops. Their seeds are ignored: MNN's generator is another, and takes none."""

from __future__ import annotations

from mnnconv.frontends.recipes import random
from mnnconv.frontends.tflite.table import translates
from mnnconv.ir import Value, ops

_SEEDS = ("seed", "seed2")


@translates("RANDOM_UNIFORM", ignores=_SEEDS)
def uniform(shape: Value) -> Value:
    return random.uniform(shape)


@translates("RANDOM_STANDARD_NORMAL", ignores=_SEEDS)
def normal(shape: Value) -> Value:
    return random.normal(shape)


@translates("MULTINOMIAL", ignores=_SEEDS)
def multinomial(logits: Value, samples: Value) -> Value:
    return random.categorical(ops.Softmax(1)(logits), samples.reshape())
