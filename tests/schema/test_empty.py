"""Ops after a selection, in a run in which it finds something and in one in which it finds nothing."""

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import F32, I32, Const, build, ops
from tests.schema.cases import graph_of, ints, round_trip
from tests.support import check_graph, randn

SMALLER = ops.Binary("min")


def masked(x):
    """The rows that start with a positive number."""
    firsts = build.take(x.reshape(x.dim(0), -1), 0, axis=1)
    return ops.GatherND()(x, ops.NonZero()(ops.Binary("gt")(firsts, 0)))


def counted(x):
    """As many rows as start with a positive number."""
    firsts = build.take(x.reshape(x.dim(0), -1), 0, axis=1)
    return x.slice(0, 0, build.reduce("sum", ops.Binary("gt")(firsts, 0).astype(I32)))


def scatter(combine):
    def scattered(x):
        cells = ops.Unary("abs")(x.reshape(-1)).astype(I32)
        return ops.ScatterElements(0, combine)(Const(np.ones(10, x.dtype)), cells, x.reshape(-1))

    return scattered


FOLLOWERS = {
    "itself": lambda x: x,
    "transpose": lambda x: x.transpose(range(x.rank)[::-1]),
    "every other": lambda x: x.slice(0, step=2),
    "every other backwards": lambda x: x.slice(0, step=-2),
    "max": ops.Reduce("max", (0,)),
    "min of all": lambda x: build.reduce("min", x),
    "min of small numbers": lambda x: build.reduce("min", ops.Binary("max")(SMALLER(x, 5), -5), [0]),
    "mean": lambda x: build.reduce("mean", x.astype(F32), [0]),
    "sum of all": lambda x: build.reduce("sum", x),
    "product": ops.Reduce("prod", (0,)),
    "any": lambda x: build.reduce("max", ops.Binary("gt")(x, 3)),
    "softmax": lambda x: ops.Softmax(0)(x.astype(F32)),
    "top 3": lambda x: ops.TopK(0).apply(x, SMALLER(x.dim(0), 3)),
    "running sum": ops.CumSum(0),
    "padded to 6": lambda x: build.pad(x, [(0, 6 - x.dim(0))], fill=-1),
    "padded all round": lambda x: build.pad(x, [(1, 2)] * x.rank, fill=7),
    "joined": lambda x: build.concat([x, build.full([2, *x.dims()[1:]], 1, x.dtype)], 0),
    "scatter max": scatter("max"),
    "scatter add": scatter("add"),
}


def check_both(function, x):
    nothing = -np.abs(x)
    x.reshape(len(x), -1)[:2, 0] = 3, 4
    check_graph(graph_of(function, x), [{"x0": x}, {"x0": nothing}, {"x0": x}])


@pytest.mark.parametrize(("shape", "dtype"), [((5,), F32), ((5,), I32), ((4, 5), I32), ((3, 4, 2, 2), F32)], ids=str)
@pytest.mark.parametrize("follower", FOLLOWERS.values(), ids=FOLLOWERS)
def test_after_a_mask(follower, shape, dtype):
    check_both(lambda x: follower(masked(x)), ints(*shape).astype(dtype))


@pytest.mark.parametrize("name", ["max", "mean", "padded to 6"])
def test_after_a_slice_whose_end_is_computed(name):
    check_both(lambda x: FOLLOWERS[name](counted(x)), ints(4, 5).astype(F32))


def test_a_dense_layer_on_no_tokens():
    check_both(lambda x: ops.Dense()(masked(x).transpose((1, 0, 2)), randn(6, 4), randn(6)), randn(3, 2, 4))


def test_a_scatter_into_nothing():
    def scattered(x):
        columns = masked(x).transpose((1, 0))
        return ops.ScatterND("max")(columns, [[0], [0]], columns.slice(0, 1, 3))

    check_both(scattered, randn(3, 4))


@pytest.mark.parametrize("axes", [2, 3])
def test_layers_of_no_images(axes):
    geometry = {"strides": (2,) * axes, "dilations": (1,) * axes, "pads": ((1, 1),) * axes}
    weights = randn(4, 4, *[3] * axes), randn(4)

    def layers(x):
        return [
            ops.Conv(**geometry)(x, *weights),
            ops.ConvTranspose(output_pads=(0,) * axes, **geometry)(x, *weights),
            ops.Pool(kind="max", window=(3,) * axes, **geometry)(x),
        ]

    check_both(lambda x: layers(masked(x)), randn(3, 4, *[5] * axes))


@pytest.mark.parametrize("name", ["max", "mean", "padded to 6"])
def test_the_sizes_of_an_input_cost_no_copy(name):
    assert round_trip(graph_of(FOLLOWERS[name], randn(4, 5), unknown=(0,)))[0]["BroadcastTo"] == 0


def test_our_reader_drops_the_neutral_entry(tmp_path):
    schema.write(graph_of(lambda x: FOLLOWERS["max"](masked(x)), randn(4, 5)), tmp_path / "model.mnn", source="ONNX")
    (y,) = schema.read(tmp_path / "model.mnn").graph.outputs.values()
    assert (y.op, y.inputs[0].op) == (ops.Reduce("max", (0,)), ops.GatherND())
