"""Stock merges neighbouring copies and keeps state between sizes, so ops are also tested in random company."""

import os

import numpy as np
import pytest

from mnnconv.ir import F32, Graph, Type, Value, build, ops
from tests.schema.cases import round_trip
from tests.support import check_graph, randn


def step(rng, x):
    """A random op on `x`, valid whatever its unknown sizes are."""
    axis, other = rng.integers(x.rank, size=2).tolist()
    image, channels = x.rank == 4, x.shape[1] if x.rank > 1 else None
    unit = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}
    start, stride = int(rng.integers(2)) if (x.shape[axis] or 0) > 1 else 0, int(rng.choice([1, 1, 2, 3, -1]))
    factors = [n for n in (2, 3) if (x.shape[axis] or 1) % n == 0]
    steps = [
        lambda: x.transpose(rng.permutation(x.rank).tolist()),
        lambda: x.transpose(rng.permutation(x.rank).tolist()),
        lambda: x.slice(axis, start if stride > 0 else None, None, stride),
        lambda: x.slice(axis, 0, -1 if (x.shape[axis] or 0) > 1 else 2),
        lambda: x.reshape(*x.dims()[:axis], -1, *x.dims()[axis + 2 :]),
        lambda: x.reshape(*x.dims()[:axis], factors[0], -1, *x.dims()[axis + 1 :]) if factors and x.rank < 6 else x,
        lambda: x.unsqueeze(axis) if x.rank < 5 else x,
        lambda: build.concat([x, x.slice(axis, 0, 1), -x][:: rng.choice([1, -1])], axis),
        lambda: build.pad(
            x, [*[(0, 0)] * axis, (start, 1)], rng.choice(["constant", "edge", "symmetric"]), float(start)
        ),
        lambda: ops.Tile()(x, [1 + (i == axis) for i in range(x.rank)]),
        lambda: ops.Broadcast()(x.slice(axis, 0, 1), ops.Shape()(x)),
        lambda: build.take(x, -1 if start and x.rank > 1 else [0, -1], axis),
        lambda: x - x.slice(axis, 0, 1) * 0.5,
        lambda: x.slice(axis, 0, 1) + x.slice(other, -1) * 0.7,
        lambda: ops.Select()(ops.Binary("lt")(x.slice(axis, 0, 1), 0.123), x, x.slice(other, 0, 1)),
        lambda: build.reduce(rng.choice(["mean", "max", "sum"]), x, {axis, other}, keepdims=True) + x,
        lambda: ops.Softmax(axis)(x),
        lambda: ops.CumSum(axis)(x),
        lambda: ops.Dense()(x, randn(3, x.shape[-1]), randn(3)) if x.shape[-1] else x,
        lambda: ops.MatMul(False, True)(x, x.slice(0, 0, 1)) if x.rank > 1 else x,
        lambda: ops.Conv(**unit)(x, randn(5, channels, 3, 3) / 3, randn(5)) if image and channels else x,
        lambda: ops.Pool(kind="max", window=(2, 2), **unit)(x) if image else x,
        lambda: ops.ChannelAffine()(x, randn(channels), randn(channels)) if channels else x,
        lambda: ops.Resize("linear", "half_pixel")(x, [2.0, 1.0]) if image else x,
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(int(os.environ.get("MNNCONV_CHAINS", "40"))))
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 4, 6, 8], rng.choice([2, 3, 4, 4, 4])).tolist()
    unknown = rng.random(len(shape)) < rng.choice([0, 0.5])
    y = x = Value(Type(F32, tuple(None if free else n for n, free in zip(shape, unknown, strict=True))), "x")
    for _ in range(8):
        y = step(rng, y)
    sizes = [
        shape,
        *(np.where(unknown, rng.integers(1, 5, len(shape)), shape).tolist() for _ in range(2 * unknown.any())),
    ]
    feeds = [{"x": randn(*size)} for size in sizes]
    check_graph(Graph([x], {"y": y}), feeds, tolerance=1e-3, source="TF" if seed % 3 == 0 else "ONNX")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_reversal_of_a_tensor_that_shrinks(axis):
    x = Value(Type(F32, (6, None, 4)), "x")
    graph = Graph([x], {"y": x.slice(axis, step=-1)})
    check_graph(graph, [{"x": randn(6, length, 4)} for length in (3, 4, 3, 2)], source="TF")
    assert round_trip(graph)[1] == ["Slice"]
