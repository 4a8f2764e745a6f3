"""Graphs whose inputs and results fit float16 are right in stock at low precision, whatever lies between."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnnconv import schema
from mnnconv.ir import F32, I32, Const, branch, build, loop, ops
from tests.schema.cases import graph_of, ints, round_trip
from tests.support import assert_close, check_graph, randn, stock

SQRT, RSQRT, SQUARE, LOG = map(ops.Unary, ("sqrt", "rsqrt", "square", "log"))
GREATER = ops.Binary("gt")
ZERO_ROW = randn(3, 40) * np.array([[1], [0], [1]], F32)


@pytest.fixture
def check(tmp_path):
    """Right on every target, within `limit` in float16, and read back as no more ops than it was, plus `extra`."""

    def check(function, *arrays, limit=4e-3, unknown=False, extra=0):
        arrays = [np.asarray(array) for array in arrays]
        graph, inputs = graph_of(function, *arrays, unknown=unknown), {f"x{i}": x for i, x in enumerate(arrays)}
        check_graph(graph, inputs)
        written = schema.write(graph, path := tmp_path / "m.mnn", source="ONNX")
        for api in ("module",) if written.module_reasons else ("module", "session"):
            results = stock("neoverse-n1", "low").run(path, inputs, api=api)
            for (name, result), expected in zip(results.items(), graph.eval(arrays), strict=True):
                assert_close(result, expected, limit, f"{api}: {name}")
        raised = [str(node.op) for node in schema.read(path).graph.all_nodes()]
        assert extra is None or len(raised) <= len(list(graph.all_nodes())) + extra, raised

    return check


def total(x, axis=-1, kind="sum", keepdims=True):
    return build.reduce(kind, x, [axis], keepdims)


def average(window, strides, pads=((0, 0), (0, 0)), **options):
    return ops.Pool(kind="average", window=window, strides=strides, dilations=(1,) * len(window), pads=pads, **options)


@pytest.mark.parametrize("size", [(9, 8), (56, 56), (128, 128), (67, 71), (67, 60), (1, 3000)], ids=str)
@pytest.mark.parametrize("unknown", [False, True])
def test_the_mean_of_a_large_image(check, size, unknown):
    check(lambda x: build.reduce("mean", x, [2, 3], True), randn(2, 5, *size) + 3, unknown=unknown)
    check(lambda x: build.reduce("mean", x, [2, 3]), randn(1, 3, *size) + 3, unknown=unknown, extra=1)


def test_a_small_mean_is_one_pool_and_a_large_one_stays_packed():
    for size, pools in [(7, 1), (8, 1), (14, 2), (56, 2), (112, 3)]:
        kinds, _ = round_trip(graph_of(lambda x: build.reduce("mean", x, [2, 3], True), randn(1, 2, size, size)))
        assert (kinds["Pooling"], kinds["Reduction"]) == (pools, 0)


@pytest.mark.parametrize(
    "op",
    [
        average((60, 60), (60, 60)),
        average((48, 64), (24, 32)),
        average((61, 59), (7, 5)),
        average((55, 55), (9, 9), ((27, 27), (20, 20))),
        average((55, 55), (9, 9), ((27, 27), (20, 20)), count_pads=True),
        average((55, 55), (9, 9), "same_upper"),
    ],
    ids=str,
)
def test_large_windows(check, op):
    check(op, randn(1, 3, 127, 130) + 3)
    check(op, randn(1, 3, 127, 130) + 3, unknown=True, extra=None)


def test_long_and_deep_windows(check):
    check(average((2000,), (1000,), ((0, 0),)), randn(1, 2, 5000) + 3, extra=2)
    check(average((2, 50, 50), (2, 50, 50), ((0, 0),) * 3), randn(1, 2, 4, 100, 50) + 3, extra=None)


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_resizing_a_wide_image_to_sizes_that_are_inputs(check, mode):
    check(ops.Resize(mode, "half_pixel"), randn(1, 1, 2, 700), np.array([2, 1101], I32), extra=None)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sampling_heeds_align_corners(check, mode, align_corners):
    op, grid = ops.GridSample(mode, "zeros", align_corners), ints(2, 3, 5, 2).astype(F32) / 8 + 1 / 64
    check(op, randn(2, 11, 6, 7), grid, extra=None)
    check(op, randn(2, 11, 6, 7), grid, unknown=(0, 1), extra=None)
    check(lambda x: op(x, grid), randn(2, 11, 6, 7), extra=None)


@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (lambda x: x / 1e5, 1e4),
        (lambda x: x / -3e6, 1e4),
        (lambda x: x / np.array([1e5, 7e5, 2, 1e6], F32) * np.array([1, 1, 1e-4, 1], F32), 1e4),
        (lambda x: x / 1e-6, 1e-2),
        (lambda x: x * 3e-7, 1e4),
        (lambda x: -1e6 * x, 1e-2),
        (lambda x: ops.RELU(x * 2e5), 1e-2),
        (lambda x: 386e3 / (x + 100.0), 1),
    ],
)
def test_factors_beyond_the_range(check, function, scale):
    check(function, randn(9, 4) * scale)


@given(st.floats(2.0**-100, 2.0**100, width=32), st.sampled_from(["mul", "div"]), st.sampled_from([1, -1]))
def test_splitting_a_factor_changes_no_bit_in_float32(tmp_path_factory, factor, kind, sign):
    x, path = randn(16), tmp_path_factory.mktemp("factor") / "m.mnn"
    graph = graph_of(lambda x: ops.Binary(kind)(x, sign * factor), x)
    schema.write(graph, path, source="ONNX")
    for as_written in (True, False):
        read = schema.read(path, as_written=as_written).graph
        np.testing.assert_array_equal(read.eval([x])[0], graph.eval([x])[0])
    assert len(read.nodes) <= 1


@pytest.mark.parametrize("function", [lambda x: x.astype(F32) / 2.0**31, lambda x: x.astype(F32) * 1e-8])
def test_large_integers_that_are_scaled_down(check, function):
    check(function, ints(50, low=-(2**31) + 1, high=2**31 - 1))
    check(lambda x: x.astype(F32) / 16000.0, np.array([-3, -40, 5, 900, -2000, 1], I32))
    check(lambda x: x.astype(F32) / 16000.0, np.array([480_000, -70_000], I32))


@pytest.mark.parametrize(("weight", "scale"), [(1e-6, 1e4), (1e5, 1e-3)])
def test_weights_with_a_large_factor_folded_in(check, weight, scale):
    conv = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))
    x, bias = randn(1, 3, 4, 4) * scale, np.zeros(3, F32)
    check(lambda x: conv(x, randn(3, 3, 2, 2) * weight, bias), x)
    check(lambda x: ops.ChannelAffine(1)(x, randn(3) * weight * 0.5 + weight, bias), x)
    check(lambda x: ops.Dense()(x, randn(3, 4) * weight, bias), x, extra=None)


@pytest.mark.parametrize("epsilon", [1e-8, 1e-12, 1e-30])
@pytest.mark.parametrize(
    "guard", [lambda x, e: x + e, lambda x, e: ops.Clip(e)(x), lambda x, e: ops.Clip(e, 1000.0)(x)], ids=range(3)
)
def test_tiny_epsilons(check, guard, epsilon):
    check(lambda x: x / guard(total(x), epsilon), np.abs(ZERO_ROW))
    check(lambda x: x * ops.Unary("reciprocal")(guard(total(x), epsilon)), np.abs(ZERO_ROW))
    check(lambda x: LOG(guard(x, epsilon)), np.abs(ZERO_ROW))


def test_reciprocals_have_all_their_bits(check):
    check(lambda x: [RSQRT(x), ops.Unary("reciprocal")(x)], np.linspace(1, 4, 193, dtype=F32), limit=4e-4)


NORMS = {
    "norm": lambda x: SQRT(total(x * x, keepdims=False)),
    "columns": lambda x: SQRT(total(SQUARE(x), 0)),
    "torch": lambda x: x / ops.Clip(1e-12)(SQRT(total(SQUARE(x)))),
    "tensorflow": lambda x: x * RSQRT(ops.Clip(1e-12)(total(SQUARE(x)))),
    "caffe": lambda x: x / SQRT(total(x * x) + 1e-10),
    "tiniest epsilon": lambda x: x / SQRT(total(x * x) + 1e-20),
    "deviation": lambda x: SQRT(total(SQUARE(x - total(x, kind="mean")), kind="mean") * 1.025 + 1e-9),
    "distance": lambda x: SQRT(total(ops.Binary("sqdiff")(x, x.slice(0, 0, 1)))),
    "magnitude": lambda x: SQRT(SQUARE(x) + ops.Binary("pow")(x.slice(1, step=-1), 2.0) + 1e-12),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("scale", [3e-4, 1, 3000])
def test_norms(check, name, scale):
    check(NORMS[name], ZERO_ROW * scale, extra=1)
    check(NORMS[name], ZERO_ROW * scale, unknown=True, extra=None if name == "magnitude" else 1)


def test_the_norm_of_very_many_elements(check):
    check(NORMS["norm"], np.sign(randn(1, 100_000)) * 30, extra=1)


def test_a_whole_norm_stays_whole_in_float32(tmp_path):
    x = np.array([[3, 4], [5, 12], [20, 21], [119, 120], [0, 0], [np.inf, 1]], F32)
    schema.write(graph_of(NORMS["norm"], x), tmp_path / "m.mnn", source="ONNX")
    assert stock().run(tmp_path / "m.mnn", {"x0": x})["y0"].tolist() == [5, 13, 29, 169, 0, math.inf]


@pytest.mark.parametrize(
    "op", [ops.LRN(5, 1e-4, 0.75), ops.LRN(5, 2e-5, 0.75, 2), ops.LRN(7, 7, 0.5), ops.LRN(4, 1, 0.5)]
)
@pytest.mark.parametrize("scale", [0.1, 1000])
def test_local_response_normalisation(check, op, scale):
    check(op, randn(1, 9, 3, 3) * scale, limit=6e-3, extra=0 if op.size % 2 else None)


def test_a_row_that_is_masked_whole_is_finite(tmp_path):
    def attention(scores, padding, causal):
        return ops.Softmax(1)(scores + (1.0 - padding) * float(np.finfo(F32).min) + causal)

    arrays = randn(4, 20) * 3 - 40, np.ones((4, 20), F32), np.triu(np.full((4, 20), -1e9, F32), 5)
    arrays[1][0] = 0
    graph = graph_of(attention, *arrays)
    schema.write(graph, tmp_path / "m.mnn", source="ONNX")
    result = stock("neoverse-n1", "low").run(tmp_path / "m.mnn", {f"x{i}": x for i, x in enumerate(arrays)})["y0"]
    assert_close(result[1:], graph.eval(arrays)[0][1:], 2e-2)
    assert_close(result[0].sum(), np.float32(1), 1e-2)
    assert len(round_trip(graph)[1]) == len(graph.nodes)


def test_a_constant_that_a_comparison_and_arithmetic_share(check):
    x, table = np.linspace(-2, 2, 80, dtype=F32), Const(np.linspace(3, -3, 80, dtype=F32))
    check(lambda x: [GREATER(x, 0.5), x * 0.5, GREATER(x, table), x + table], x)


def test_a_tensor_equals_its_own_maximum_and_copies(check):
    def compared(x):
        mean = total(x, 0, "mean")
        pairs = [(x, total(x, kind="max")), (x, x.slice(0, 0, 1)), (mean, total(mean, kind="max"))]
        return [*(ops.Binary("ge")(a, b) for a, b in pairs), ops.TopK(1).apply(x, 3)[1]]

    check(compared, randn(5, 12), extra=None)


def rows(table, index):
    return ops.Gather(0, negative=False)(table, index)


def always(i, then):
    """`then` in a conditional, which makes it a part of its own."""
    return branch(GREATER(i, -1), lambda: [then()], lambda: [-then()])[0]


def compared_in_a_branch(i, a, table):
    shifted = a + 0.4
    return always(i, lambda: shifted + GREATER(shifted, 0.5).astype(F32))


def cast_before_a_branch(i, a, table):
    step = (i + 1).astype(F32)
    return always(i, lambda: a + step)


def index_before_a_branch(i, a, table):
    index = ops.Binary("and")(i, 3)
    return always(i, lambda: a + rows(table, index))


def sum_across_a_branch(i, a, table):
    return total(a) * 0.1 + always(i, lambda: a + 1.0)


def inner_stack(i, a, table):
    return loop(2, True, [a], lambda j, b: (True, [b + rows(table, j)], [b]))[1].slice(0, 1).reshape(3) * 0.9


@pytest.mark.parametrize(
    "step",
    [
        lambda i, a, table: a + rows(table, i),
        lambda i, a, table: ops.Select()(GREATER(i, 2), a * 2.0, a + 1.0),
        compared_in_a_branch,
        cast_before_a_branch,
        index_before_a_branch,
        sum_across_a_branch,
        inner_stack,
    ],
)
def test_every_iteration_of_a_loop_sees_new_values(check, step):
    def run(x, table):
        def body(i, a):
            following = step(i, a, table)
            return True, [following], [a, following, total(following)]

        return loop(6, True, [x], body)

    check(run, randn(3), randn(6, 3), extra=2)
