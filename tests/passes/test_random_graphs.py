"""Whatever the graph, the passes keep its meaning, its names and its count of transposes."""

import random

import numpy as np
import pytest

from mnnconv import passes
from mnnconv.ir import Graph, ShapeError, Type, build, ops, specialize
from mnnconv.ir.names import scale_of, source_of
from mnnconv.passes import layout
from mnnconv.passes.operands import moves_data
from tests.passes.helpers import arrays_for, assert_same, conv, nhwc_conv, tensor, weights


def some_axes(rng, x):
    return rng.sample(range(x.rank), rng.randint(1, min(x.rank, 2)))


def constant_for(rng, x):
    shape = [n if n and rng.random() < 0.3 else 1 for n in x.shape][rng.randint(0, x.rank) :]
    return rng.choice(
        [weights(*shape), weights(*shape), np.full([1] * rng.randint(0, 5), rng.choice([0, 1, 0.5]), "f")]
    )


def binary(rng, x, other):
    operands = rng.sample([x, rng.choice([other, constant_for(rng, x), constant_for(rng, x)])], 2)
    return ops.Binary(rng.choice(["add", "add", "mul", "mul", "sub", "max", "min"]))(*operands)


def merge_axes(rng, x, other):
    dims, axis = x.dims(), rng.randrange(x.rank)
    count = rng.randint(2, 3)
    return x.reshape(*dims[:axis], rng.choice([-1, build.volume(dims[axis : axis + count])]), *dims[axis + count :])


def split_axis(rng, x, other):
    dims, axis = x.dims(), rng.randrange(x.rank)
    return x.reshape(*dims[:axis], *rng.choice([(2, -1), (-1, 2), (1, -1)]), *dims[axis + 1 :])


def pool(rng, x, other):
    count = x.rank - 2
    return ops.Pool(
        kind=rng.choice(["max", "average"]),
        window=(rng.randint(2, 3),) * count,
        strides=(rng.randint(1, 2),) * count,
        dilations=(1,) * count,
        pads=rng.choice(["same_upper", ((0, 0),) * count, ((1, 0),) * count]),
        ceil=rng.random() < 0.3,
        count_pads=rng.random() < 0.5,
    )(x)


def pad(rng, x, other):
    axes = some_axes(rng, x)
    return build.pad(x, [(rng.randint(0, 1), 1) if axis in axes else (0, 0) for axis in range(x.rank)])


STEPS = [
    *[binary] * 4,
    *[lambda rng, x, other: x.transpose(rng.sample(range(x.rank), x.rank))] * 3,
    *[lambda rng, x, other: nhwc_conv(x, 4, rng.choice([1, 3]))] * 2,
    lambda rng, x, other: conv(x, 4, rng.choice([1, 3]), strides=(rng.randint(1, 2),) * (x.rank - 2)),
    lambda rng, x, other: rng.choice([ops.RELU, ops.Clip(-1, 1), *map(ops.Unary, ["sigmoid", "neg", "abs"])])(x),
    lambda rng, x, other: ops.MatMul()(x, weights(x.shape[-1], 4)),
    lambda rng, x, other: ops.MatMul()(x, other),
    lambda rng, x, other: build.reduce(rng.choice(["mean", "max"]), x, some_axes(rng, x), rng.random() < 0.5),
    lambda rng, x, other: build.concat([x, other], rng.randrange(x.rank)),
    lambda rng, x, other: build.take(x, rng.choice([0, [0, -1], [[0], [-1]]]), rng.randrange(x.rank)),
    lambda rng, x, other: x.slice(rng.randrange(x.rank), 0, rng.choice([1, 2, other.dim(0)])),
    lambda rng, x, other: x.unsqueeze(rng.randint(0, x.rank)),
    lambda rng, x, other: x.squeeze(rng.randrange(x.rank)),
    lambda rng, x, other: ops.Softmax(rng.randrange(x.rank))(x),
    lambda rng, x, other: ops.Reshape()(x, ops.Shape()(other).astype("int64")),
    lambda rng, x, other: ops.Broadcast()(x, ops.Shape()(other)),
    lambda rng, x, other: ops.Tile()(x, [rng.choice([1, 1, 2]) for _ in x.shape]),
    merge_axes,
    split_axis,
    pool,
    pad,
]  # fmt: skip


def random_graph(seed):
    """Each step is kept if it runs at both of the sizes that `assert_same` tries."""
    rng = random.Random(seed)
    x = tensor(*(rng.choice([None, 1, 2, 4, 4]) for _ in range(rng.choice([3, 4, 4]))))
    samples = [{x: arrays_for(Graph([x], {}), size)[0]} for size in (2, 4)]
    values = [x]
    while len(values) < 12:
        try:
            y = rng.choice(STEPS)(rng, rng.choice([*values[-1:] * 6, *values[-3:]]), rng.choice(values[-5:]))
            results = [Graph(known, {"y": y}).eval(list(known.values()))[0] for known in samples]
        except (ShapeError, ValueError, TypeError, IndexError):
            continue
        if 0 < y.rank <= 5 and all(0 < a.size < 3000 and y.type.admits(a.shape) for a in results):
            y.name = y.name or f"t{len(values)}"
            values.append(y)
            for known, array in zip(samples, results, strict=True):
                known[y] = array
    return Graph([x], {"last": values[-1], "other": rng.choice(values)}), samples[0]


def transposes(graph):
    return sum(isinstance(n.op, ops.Transpose) and moves_data(n.inputs[0], n.op.perm) for n in graph.nodes)


@pytest.mark.parametrize("seed", range(200))
def test_random_graph(seed):
    graph, sample = random_graph(seed)
    by_name = {x.name: array for x, array in sample.items()}
    assert transposes(layout.settle(graph)) <= transposes(graph)
    after = passes.optimize(graph, level=int(seed % 4 > 0))
    assert_same(graph, after, (2, 4))
    assert_same(graph, passes.tidy(after), (4,))
    fixed = specialize(after, [Type.of(by_name["x"])])
    assert_same(fixed, passes.tidy(fixed), (2,))

    labelled = Graph(after.inputs, {node.output.name: node.output for node in after.nodes if node.output.name})
    for label, array in zip(labelled.outputs, labelled.eval([by_name["x"]]), strict=True):
        unscaled, exponent = scale_of(label)
        name, perm = source_of(unscaled)
        wanted = by_name[name].transpose(perm or range(array.ndim))
        np.testing.assert_allclose(array * 2.0**exponent, wanted, rtol=1e-3, atol=1e-3)
