"""Seeded random networks, in which the rewrites, the fusions and the reuse of memory meet. All arithmetic is exact."""

import math
import random

import numpy as np

from mnnconv.ir import ShapeError, build, ops
from tests.runtime.cpu.int8.graphs import STEP, bias, conv, dequantize, pool, quantize, random_bytes, weights


def convolution(rng, x, others):
    channels = x.shape[1]
    groups = rng.choice([1, 1, channels, math.gcd(channels, 2)])
    outputs = rng.choice([channels, channels, groups * rng.choice([1, 5]), groups * (40 // groups + 1)])
    kernel = rng.choice([(1, 1), (1, 1), (3, 3), (3, 3), (5, 5), (2, 3)])
    options = {"stride": rng.choice([1, 1, 2]), "act": rng.choice([None, ops.RELU]), "zero": rng.choice([0, 0, 9])}
    return conv(x, outputs, kernel, groups=groups, **options)


def dense(rng, x, others):
    outputs = rng.choice([x.shape[3], 6])
    return ops.Dense()(x, weights(outputs, x.shape[3]), bias(outputs))


def combination(rng, x, others):
    other = rng.choice([y for y in others if y.shape == x.shape])
    other = rng.choice([other, other, other.slice(rng.randrange(4), 0, 1)])
    return rng.choice([x + other, ops.RELU(other + x), x - other, x * other, ops.RELU6(x), x * 2 + 1])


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
            build.pad(x, [(0, 0), (0, 1), (1, 0), (0, 0)]),
            ops.Broadcast()(x.slice(axis, 0, 1), list(x.shape)),
            pool("max", (3, 2), rng.choice([1, 2]))(x),
        ]
    )


def requantized(rng, x):
    """Sometimes the bytes are moved, or read with another scale."""
    zero, dtype = rng.choice([0, 0, -128, 7]), rng.choice([np.int8, np.int8, np.uint8])
    q = quantize(x, zero, rng.choice([STEP, STEP, 2 * STEP]), dtype)
    q = rng.choice([q, q, q, q.transpose((0, 1, 3, 2)), q.slice(rng.randrange(4), None, None, -1)])
    return dequantize(q, zero, rng.choice([STEP, STEP, STEP / 2]))


def network(seed, q):
    rng, values = random.Random(seed), [dequantize(q)]
    while len(values) < 10:
        layer = rng.choice([convolution] * 4 + [combination, movement] * 2 + [concatenation, dense])
        try:
            y = layer(rng, values[-1] if rng.random() < 0.85 else rng.choice(values), values)
        except ShapeError:  # an empty slice
            continue
        if 0 < y.type.size < 20_000:
            picks = layer in (movement, concatenation) and rng.random() < 0.7
            values.append(y if picks else requantized(rng, y))
    return [quantize(values[-1]), rng.choice(values)]


def test_random_networks(check):
    for seed in range(12):
        shape = random.Random(seed).choice([(1, 3, 12, 14), (2, 17, 7, 5), (1, 64, 6, 6), (1, 8, 1, 30)])
        check(lambda q, seed=seed: network(seed, q), random_bytes(*shape), tolerance=0)
