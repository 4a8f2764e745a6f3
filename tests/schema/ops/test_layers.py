import numpy as np
import pytest

from mnnconv.ir import BOOL, F32, I32, I64, U8, Const, branch, build, loop, ops
from tests.schema.cases import check, graph_of, ints, round_trip
from tests.support import randn


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (2, 1, 3, 5)], ids=str)
def test_dense(shape):
    def layers(x):
        hidden = ops.Unary("gelu")(ops.Dense()(x, randn(7, 5), randn(7)))
        return ops.Dense(ops.RELU)(hidden, randn(3, 7), randn(3))

    check(layers, randn(*shape))
    check(ops.Dense(ops.Clip(-1, 1)), randn(*shape), randn(4, 5), randn(4), unknown=False)
    for unknown in (False, range(len(shape) - 1)):
        kinds, raised = round_trip(graph_of(layers, randn(*shape), unknown=unknown))
        assert (kinds["Convolution"], kinds["ConvertTensor"], raised) == (2, 2, ["Dense", "Unary", "Dense"])
    if len(shape) > 2:
        assert round_trip(graph_of(lambda x: ops.Dense()(x, randn(3, 5), randn(3)), randn(*shape), unknown=True))[
            1
        ] == ["Dense"]


@pytest.mark.parametrize(
    ("a", "b"),
    [((), ()), ((2,), ()), ((), (3,)), ((2, 1), (1, 3)), ((2, 3), (3,)), ((2, 1, 2), (3, 1)), ((1,), (1, 1))],
    ids=str,
)
def test_matmul(a, b):
    def products(x, y):
        xt, yt = (v.transpose((*range(v.rank - 2), v.rank - 1, v.rank - 2)) for v in (x, y))
        return [
            ops.MatMul()(x, y),
            ops.MatMul(True)(xt, y),
            ops.MatMul(False, True)(x, yt),
            ops.MatMul(True, True)(xt, yt),
        ]

    check(products, randn(*a, 4, 5), randn(*b, 5, 3))
    check(products, randn(*a, 1, 5), randn(*b, 5, 1), unknown=False)


@pytest.mark.parametrize("dtype", [F32, I64, U8, BOOL], ids=str)
def test_reductions(dtype):
    kinds = ["max", "min"] if dtype == BOOL else ["sum", "mean", "prod", "max", "min"]
    choices = [((0,), True), ((3,), False), ((2, 3), False), ((2, 3), True), ((0, 2), False)]
    x = (
        randn(2, 3, 2, 5)
        if dtype == F32
        else ints(2, 3, 2, 5, low=0 if dtype in (U8, BOOL) else -4, high=4).astype(dtype)
    )
    check(lambda x: [*(ops.Reduce(kind, *c)(x) for kind in kinds for c in choices), build.reduce("max", x)], x)


def test_reductions_of_extreme_and_no_values():
    x = np.array([[-np.inf, -np.inf], [-1e30, -3e38], [np.inf, 1]], F32)
    check(
        lambda x: [
            build.reduce("max", x, [1]),
            build.reduce("min", -x, [1]),
            build.reduce("max", x.slice(0, 0, 2), [0]),
        ],
        x,
    )
    check(lambda x: [build.reduce("max", x), build.reduce("sum", x)], np.array([2**24 + 1, 2**24, 2], I32))

    def of_nothing(x, count):
        return [build.reduce(kind, x.slice(1, 0, count), axes) for kind in ("sum", "prod") for axes in ([1], [1, 2])]

    check(of_nothing, randn(2, 4, 3), 0)


@pytest.mark.parametrize("dtype", [F32, I64], ids=str)
def test_rankings_put_the_first_of_equals_first(dtype):
    x = (ints(3, 40, 4, low=-3, high=3) + (2**25 if dtype == I64 else 0)).astype(dtype)
    check(lambda x: [ops.ArgReduce(axis, kind, axis == 1)(x) for axis in range(3) for kind in ("max", "min")], x)
    check(lambda x: ops.ArgReduce(0)(x), x[0, 0])
    for axis, k in [(0, 2), (1, 1), (1, 7), (1, 40), (2, 3)]:
        check(
            lambda x, axis=axis, k=k: [*ops.TopK(axis).apply(x, k), *ops.TopK(axis, False).apply(x, k)],
            x,
            unknown=False,
        )
    check(lambda x, k: ops.TopK(0).apply(x, k), x[0, :, 0], np.int64(3))
    for unknown in (False, True):
        assert round_trip(graph_of(lambda x: ops.TopK(1).apply(x, 7)[1], x.astype(F32), unknown=unknown))[1] == ["TopK"]


@pytest.mark.parametrize("shape", [(7,), (3, 20), (2, 3, 4), (2, 9, 3, 2), (2, 1, 3, 2, 2)], ids=str)
def test_softmax(shape):
    check(lambda x: [ops.Softmax(axis)(x * scale) for axis in range(x.rank) for scale in (1.0, 300.0)], randn(*shape))


@pytest.mark.parametrize("dtype", [F32, I32], ids=str)
def test_running_sums(dtype):
    sums = [
        ops.CumSum(axis, exclusive, reverse)
        for axis in range(3)
        for exclusive in (False, True)
        for reverse in (False, True)
    ]
    check(lambda x: [op(x) for op in sums], (randn(3, 1, 4) * 9).astype(dtype))


@pytest.mark.parametrize("shape", [(3, 6), (2, 6, 5), (2, 6, 3, 4), (2, 6, 2, 3, 2)], ids=str)
def test_normalisations(shape):
    def norms(x, gamma):
        layers = [ops.LayerNorm(axis, 1e-5, rms) for axis in range(x.rank) for rms in (False, True)]
        return [
            *(op(x) for op in layers),
            *(op(x, randn(*shape[op.axis :]), randn(*shape[op.axis :], seed=1)) for op in layers),
            layers[-2](x, gamma, gamma),
            *(ops.GroupNorm(groups, 1e-3)(x) for groups in (1, 2, 6)),
            *(ops.LRN(size, 0.3, 0.75, 2.0)(x) for size in (3, 4, 5)),
        ]

    check(norms, randn(*shape) + 3, randn(shape[-1]), unknown=(0, 2, 3))


@pytest.mark.parametrize("op", [ops.RNN(), ops.LSTM(), ops.GRU(), ops.GRU(True)], ids=str)
@pytest.mark.parametrize(("directions", "steps", "batch"), [(1, 4, 1), (1, 1, 3), (2, 3, 2), (2, 1, 1)])
def test_recurrence(op, directions, steps, batch):
    rows = op.gates * 5
    weights = [
        randn(directions, rows, 3),
        randn(directions, rows, 5) / 2,
        *(randn(directions, rows, seed=i) for i in range(op.biases)),
    ]
    x, states = randn(steps, batch, 3), [randn(directions, batch, 5, seed=i) for i in range(op.states)]
    check(lambda x, *states: op.apply(x, *weights, *states), x, *states, unknown=(1,))
    check(op.apply, x, *weights, *states, unknown=False)
    check(lambda x: op.apply(x, *weights, *states)[1], x, unknown=(0,))


@pytest.mark.parametrize("op", [ops.RNN(), ops.LSTM(), ops.GRU(), ops.GRU(True)], ids=str)
@pytest.mark.parametrize("directions", [1, 2])
def test_recurrence_of_one_unit(op, directions):
    biases = [randn(directions, op.gates, seed=i) for i in range(op.biases)]
    weights = [randn(directions, op.gates, 3), randn(directions, op.gates, 1), *biases]
    states = [randn(directions, 2, 1, seed=i) for i in range(op.states)]
    check(lambda x, *states: op.apply(x, *weights, *states), randn(3, 2, 3), *states, unknown=(1,))


@pytest.mark.parametrize(("batch", "classes", "least"), [(1, 1, 0.0), (2, 3, 0.0), (1, 2, 9.0), (1, 1, 9.0)])
def test_non_max_suppression(batch, classes, least):
    def kept(boxes, scores):
        rows = ops.NonMaxSuppression()(boxes, scores, np.int64(2**63 - 1), 0.2, least)
        return rows, build.take(build.take(boxes, 0), build.take(rows, 2, axis=1))

    assert check(kept, randn(batch, 12, 4), randn(batch, classes, 12), unknown=(1,)).module_reasons


@pytest.mark.parametrize("flag", [True, False])
def test_branches(flag):
    def choose(flag, x, unused):
        def inner():
            return branch(ops.Binary("gt")(build.reduce("sum", x), 0.0), lambda: [x * 2.0, x], lambda: [-x, x])

        return [
            *branch(flag, inner, lambda: [x.slice(0, 1), Const(randn(2, 2))]),
            *branch(flag, lambda: [Const(1.0)], lambda: [Const(2.0)]),
        ]

    assert check(choose, np.bool_(flag), randn(3, 2), randn(1)).module_reasons


@pytest.mark.parametrize("trips", [0, 1, 4, 9])
def test_loops(trips):
    def run(trips, x, w):
        def body(i, state, grown, count):
            state = ops.Unary("tanh")(ops.Dense()(state, randn(3, 3), randn(3)) + w)
            return ops.Binary("lt")(count, 5), [state, build.concat([grown, state], 0), count + 1], [state, i, w]

        return loop(trips, True, [x, x, Const(0)], body)

    assert check(run, np.int64(trips), randn(2, 3), randn(3), unknown=False).module_reasons


def test_nested_loops_that_swap_their_variables():
    def run(a, b):
        def outer(i, a, b):
            return True, loop(i + 1, True, [a, b], lambda j, a, b: (True, [b, a + j.astype(F32)], [])), [a]

        return loop(3, True, [a, b], outer)

    check(run, randn(2), randn(2, seed=1))


def test_a_dense_layer_after_a_reshape_to_unknown_sizes_comes_back_whole():
    def layer(x):
        return ops.Dense()(x.reshape(x.dim(0), x.dim(1), -1), randn(2, 12), randn(2))

    check(layer, randn(2, 5, 3, 4), unknown=(0, 1))
    raised = round_trip(graph_of(layer, randn(2, 5, 3, 4), unknown=(0, 1)))[1]
    assert raised[-2:] == ["Reshape", "Dense"]
