"""Seeded random networks, in which fusions, layouts and the reuse of memory meet in ways that no one wrote down."""

import math
import random

import numpy as np
import pytest

from mnnconv.ir import F32, ShapeError, build, ops
from tests.support import randn


def weights(rng, *shape):
    return randn(*shape, seed=rng.randrange(1000)) / F32.type(math.sqrt(math.prod(shape[1:])))


def window(rng):
    pads = rng.choice(["same_upper", "same_upper", "same_lower", ((0, 2), (1, 0))])
    strides = rng.choice([(1, 1), (1, 1), (1, 1), (2, 2), (1, 3)])
    return {"strides": strides, "dilations": rng.choice([(1, 1), (1, 1), (1, 1), (2, 1)]), "pads": pads}


def convolution(rng, x, others):
    channels = x.shape[1]
    groups = rng.choice([1, 1, channels, math.gcd(channels, 2)])
    outputs = rng.choice([channels, channels, groups * rng.choice([1, 2, 5]), groups * (40 // groups + 1)])
    kernel = rng.choice([(1, 1), (1, 1), (3, 3), (3, 3), (1, 5), (2, 3)])
    op = ops.Conv(groups=groups, act=rng.choice([None, None, ops.RELU]), **window(rng))
    return op(x, weights(rng, outputs, channels // groups, *kernel), weights(rng, outputs))


def transposed_convolution(rng, x, others):
    channels, k = x.shape[1], rng.choice([1, 2, 3, 4])
    groups, per_group = rng.choice([(1, 2), (1, channels), (channels, 1)])
    geometry = {"strides": (rng.choice([1, 2]),) * 2, "dilations": (1, 1), "pads": ((k // 2, (k - 1) // 2),) * 2}
    op = ops.ConvTranspose(groups=groups, output_pads=(0, 0), **geometry)
    return op(x, weights(rng, channels, per_group, k, k), weights(rng, groups * per_group))


def dense(rng, x, others):
    outputs = rng.choice([x.shape[3], 6])
    return ops.Dense()(x, weights(rng, outputs, x.shape[3]), weights(rng, outputs))


def product(rng, x, others):
    return ops.MatMul()(ops.Softmax(3)(ops.MatMul(transpose_b=True)(x, x) * 0.1), x)


def pool(rng, x, others):
    return ops.Pool(kind=rng.choice(["max", "average"]), window=(3, 3), **window(rng))(x)


def combination(rng, x, others):
    other = rng.choice([y for y in others if y.shape == x.shape])
    other = rng.choice([other, other, build.reduce("mean", other, rng.choice([[2, 3], [1], [0, 3]]), keepdims=True)])
    return rng.choice([x + other, other + x, x * ops.Unary("tanh")(other)])


def activation(rng, x, others):
    axis = rng.choice([1, 1, 3])
    vector = weights(rng, x.shape[axis])
    per_channel = [ops.PRelu(axis)(x, vector), ops.ChannelAffine(axis)(x, vector, -vector)]
    return rng.choice([ops.RELU6(x), ops.Unary("silu")(x), ops.Softmax(axis)(x), *per_channel])


def normalization(rng, x, others):
    """With a shift, since a constant input would otherwise give nothing but rounding error."""
    columns, channels = weights(rng, x.shape[3]), weights(rng, x.shape[1])
    by_group = ops.ChannelAffine()(ops.GroupNorm(1, 0.1)(x), channels, -channels)
    return rng.choice([by_group, ops.LayerNorm(3, 0.1)(x, columns, -columns)])


def concatenation(rng, x, others):
    axis = rng.choice([0, 1, 1, 1, 2, 3])
    fitting = [y for y in others if np.array_equal(np.delete(y.shape, axis), np.delete(x.shape, axis))]
    return build.concat(rng.sample([x, rng.choice(fitting)], 2), axis)


def movement(rng, x, others):
    axis = rng.randrange(4)
    return rng.choice(
        [
            x.transpose(rng.choice([(0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2)])),
            x.slice(axis, x.shape[axis] // 2, None, rng.choice([1, 1, 2, -1])),
            x.reshape(x.shape[0], x.shape[1], x.shape[3], x.shape[2]),
            build.pad(x, [(0, 0), (0, 1), (1, 0), (0, 0)], "edge"),
            ops.Resize("linear", "half_pixel")(x, [9, 11]),
            ops.Broadcast()(x.slice(axis, 0, 1), list(x.shape)),
        ]
    )


LAYERS = [convolution] * 6 + [combination, activation, concatenation, movement] * 2
LAYERS += [transposed_convolution, dense, product, pool, normalization]


def network(seed, x):
    rng, values = random.Random(seed), [x]
    while len(values) < 12:
        try:
            y = rng.choice(LAYERS)(rng, values[-1] if rng.random() < 0.85 else rng.choice(values), values)
        except ShapeError:  # a window that does not fit
            continue
        if y.type.size < 30_000:
            values.append(y)
    return [values[-1], rng.choice(values)]


@pytest.mark.parametrize("seeds", [range(start, start + 10) for start in range(0, 30, 10)], ids=str)
def test_random_networks(check, seeds):
    for seed in seeds:
        shape = random.Random(seed).choice([(1, 3, 20, 18), (2, 17, 7, 9), (1, 32, 12, 12), (1, 8, 1, 40)])
        check(lambda x, seed=seed: network(seed, x), randn(*shape), tolerance=1e-4)
