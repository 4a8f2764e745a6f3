"""Seeded random networks whose sizes are open, and a check of one on a stream of shapes."""

import random

import numpy as np
import pytest

from mnnconv.ir import F32, I32, Graph, ShapeError, Type, Value, build, ops
from mnnconv.runtime.executor import Executor
from tests.runtime.cpu import test_random_networks as fixed
from tests.runtime.cpu.int8 import test_random_networks as fixed_int8
from tests.runtime.cpu.int8.graphs import dequantize, pool, quantize
from tests.support import assert_close, randn


def dynamic(function, *shapes, dtype=F32):
    inputs = [Value(Type(np.dtype(dtype), shape), f"x{i}") for i, shape in enumerate(shapes)]
    results = function(*inputs)
    return Graph.positional(inputs, [results] if isinstance(results, Value) else results)


def check_stream(graph, backends, feeds, tolerance=1e-5):
    """Each run gives what NumPy gives for those shapes, or fails as it does. Returns the executor."""
    executor, reference = Executor(graph, backends), Executor(graph, [])
    for arrays in feeds:
        try:
            expected = reference.run(arrays)
        except ShapeError:
            with pytest.raises(ShapeError):
                executor.run(arrays)
            continue
        for actual, wanted in zip(executor.run(arrays), expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            assert_close(actual, wanted, tolerance)
    assert executor.binds_late
    return executor


def image_shapes(seed, channels, count, largest=40):
    """Mostly ordinary sizes, with some of 0, 1 and 2, and some equal to each other or to the channels."""
    rng = random.Random(seed)

    def size():
        return rng.choice([0, 1, 1, 2, channels]) if rng.random() < 0.1 else rng.randint(3, largest)

    for _ in range(count):
        height = size()
        yield rng.choice([1, 1, 1, 2, 2, 3, 0]), channels, height, height if rng.random() < 0.2 else size()


def residual(rng, x, others):
    channels = x.shape[1]
    groups = rng.choice([1, channels])
    op = ops.Conv(groups=groups, strides=(1, 1), dilations=(1, 1), pads="same_upper")
    kernel = rng.choice([(1, 1), (3, 3)])
    return op(x, fixed.weights(rng, channels, channels // groups, *kernel), fixed.weights(rng, channels)) + x


def gate(rng, x, others):
    return x * ops.Unary("tanh")(build.reduce(rng.choice(["mean", "max"]), x, rng.choice([[2, 3], [1], [3]]), True))


def channels_last(rng, x, others):
    """A layer on rows, as in a transformer."""
    n, c, h, w = x.dims()
    rows = x.reshape(n, c, h * w).transpose((0, 2, 1))
    vector = fixed.weights(rng, c)
    projections = [ops.Dense()(rows, fixed.weights(rng, c, c), vector) for _ in range(3)]
    attention = ops.Attention(0.2, causal=rng.random() < 0.5)(*projections)
    rows = rng.choice([projections[0], ops.LayerNorm(2, 0.1)(rows, vector, -vector), attention])
    return rows.transpose((0, 2, 1)).reshape(n, c, h, w)


def along_lines(rng, x, others):
    shift = fixed.weights(rng, x.shape[1])
    by_group = ops.ChannelAffine()(ops.GroupNorm(1, 0.1)(x), shift, shift)
    return rng.choice([ops.Softmax(rng.randrange(4))(x), fixed.product(rng, x, others), by_group, ops.CumSum(3)(x)])


def joined(rng, x, others):
    resized = ops.Resize("nearest", "asymmetric")(rng.choice(others), build.vector(x.dim(2), x.dim(3)))
    return rng.choice([build.concat([x, resized], 1), build.concat([ops.RELU(x), x], rng.choice([1, 2, 3]))])


def rearranged(rng, x, others):
    axis = rng.choice([2, 3])
    size = x.dim(axis)
    to_multiple = [(0, 0)] * axis + [(rng.choice([0, 1]), -size % 4)] + [(0, 0)] * (3 - axis)
    return rng.choice(
        [
            x.transpose((0, 1, 3, 2)),
            x.slice(axis, size // 2, None, rng.choice([1, 2, -1])),
            x.slice(axis, rng.choice([1, -5]), rng.choice([-1, 9])),
            x.reshape(x.dim(0), x.dim(1), x.dim(3), x.dim(2)),
            build.pad(x, to_multiple, rng.choice(["constant", "constant", "edge", "reflect"])),
            ops.Broadcast()(x.slice(axis, 0, 1), build.vector(*x.dims())),
        ]
    )


def from_sizes(rng, x, others):
    """Tensors and sizes that are computed from shapes."""
    width = x.dim(3)
    scaled = ops.Unary("ceil")(build.vector(x.dim(2), width).astype(F32) * 0.7).astype(I32)
    return rng.choice(
        [
            x + ops.Unary("sin")(build.arange(width, F32)),
            x * ops.Unary("rsqrt")(width.astype(F32)) if isinstance(width, Value) else x * 2,
            x + ops.Slice((0,), (1,))(randn(400), [0], build.vector(width)),
            build.take(x, width - 1 - build.arange(width), 3),
            ops.Tile()(x, build.vector(1, 1, 1, x.dim(2) % 2 + 1)),
            ops.Resize("linear", "half_pixel")(x, scaled),
            ops.Resize(rng.choice(["nearest", "cubic"]), "half_pixel")(x, [rng.choice([0.6, 2.0]), 1.5]),
        ]
    )


LAYERS = [fixed.convolution] * 4 + [residual, joined, rearranged, from_sizes] * 2
LAYERS += [fixed.transposed_convolution, fixed.pool, gate, channels_last, along_lines]


def network(seed, x):
    rng, values = random.Random(seed), [x]
    while len(values) < 6:
        y = rng.choice(LAYERS)(rng, values[-1], values)
        if y.shape[1] is not None:
            values.append(y)
    return [values[-1], rng.choice(values)]


def int8_network(seed, q):
    """All its arithmetic is exact."""

    def requantized(y):
        zero = rng.choice([0, -128, 7])
        return dequantize(quantize(y, zero), zero)

    rng, x = random.Random(seed), dequantize(q)
    for _ in range(5):
        others = [x + requantized(x * 2), pool("max", (3, 2), rng.choice([1, 2]))(x), rearranged(rng, x, [])]
        x = requantized(rng.choice([fixed_int8.convolution(rng, x, [])] * 4 + others))
    return quantize(x)
