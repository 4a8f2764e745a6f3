"""Which models compile, without building them."""

import subprocess

import numpy as np
import pytest

import mnnconv
from mnnconv.ir import BOOL, F32, I8, I32, Const, Graph, ShapeError, Type, Value, build, loop, named, ops
from mnnconv.runtime.cpu import CpuBackend, Machine
from mnnconv.runtime.standalone import sources
from mnnconv.runtime.standalone.graphs import for_kernels
from tests.runtime.cpu.harness import trace
from tests.runtime.standalone.projects import require
from tests.support import assert_close, manifest, randn

INTEGERS = np.int32(randn(3, 7, 5) * 3)
POSITIONS = np.int32([[[6, -1, 0, 2]], [[-7, 3, 3, 1]]])


def check(function, *arrays):
    graph, backend = trace(function, *arrays), CpuBackend()
    assert not all(map(backend.supports, graph.nodes)) or not all(x.size for x in arrays)
    results = backend.compile(for_kernels(graph, backend)).run(arrays)
    for actual, expected in zip(results, graph.eval(arrays), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("dtype", [I32, I8, BOOL])
def test_reductions_of_integers(dtype):
    kinds = ("max", "min") if dtype == BOOL else ("max", "min", "sum", "prod")
    for axes, keepdims in ((1,), False), ((0, 2), True), ((0, 1, 2), False):
        reductions = [ops.Reduce(kind, axes, keepdims) for kind in kinds]
        check(lambda x, each=reductions: [op(x) for op in each], INTEGERS.astype(dtype))
    check(lambda x: [ops.ArgReduce(1, "max")(x), ops.ArgReduce(2, "min", True)(x)], INTEGERS.astype(dtype))


@pytest.mark.parametrize("x", [INTEGERS, randn(2, 8, 1), randn(4, 1, 2)], ids=lambda x: str(x.shape))
def test_running_sums(x):
    both = (False, True)
    check(lambda x: [ops.CumSum(1, exclusive, reverse)(x) for exclusive in both for reverse in both], x)


def test_elements_by_position():
    check(ops.GatherElements(1), randn(3, 7, 5), POSITIONS)
    check(ops.ScatterElements(1), randn(3, 7, 5), POSITIONS, randn(2, 1, 4))


def test_signs_of_integers():
    check(lambda x: [ops.Unary("abs")(x), ops.Unary("sign")(x)], INTEGERS)


MOST, LEAST = 2**31 - 1, -(2**31)


@pytest.mark.parametrize(
    ("op", "fitting", "too_large"),
    [
        (ops.CheckedBinary("add"), [([MOST - 1, LEAST], [1, MOST])], [([0, MOST], [0, 1]), ([LEAST, 0], [-1, 0])]),
        (ops.CheckedBinary("sub"), [([-1, -1], [MOST, LEAST])], [([0, 0], [0, LEAST]), ([-2, 0], [MOST, 0])]),
        (
            ops.CheckedBinary("mul"),
            [([46340, -65536], [46341, 32768])],
            [([0, 65536], [0, 65536]), ([1, LEAST], [1, -1])],
        ),
        (
            ops.CheckedReduce("sum", (0, 1)),
            [([[MOST, MOST, 1], [MOST, LEAST, LEAST]],), ([[LEAST, 0, 1], [-1, 0, 0]],)],
            [([[MOST, 0, 0], [0, 0, 1]],), ([[2**30, 2**30, 2**30], [2**30, 0, 5]],)],
        ),
        (
            ops.CheckedReduce("prod", (0,), keepdims=True),
            [([MOST] * 5 + [0],), ([-2, 32768, 32768, 1, 1, 1],)],
            [([2, 32768, 32768, 1, 1, 1],), ([65536] * 6,)],
        ),
        (
            ops.CheckedCast(I32),
            [([-1.7, LEAST],), ([0, MOST - 127],)],
            [([0, 2**31],), ([np.nan, 0],), ([0, -np.inf],)],
        ),
    ],
    ids=["add", "sub", "mul", "sum", "prod", "cast"],
)
def test_int64_arithmetic_that_overflows_is_reported(op, fitting, too_large):
    def arrays(case):
        return [np.array(x, F32 if isinstance(op, ops.CheckedCast) else I32) for x in case]

    with named("wide"):
        graph, backend = trace(op, *arrays(fitting[0])), CpuBackend()
    program = backend.compile(for_kernels(graph, backend))
    for case in map(arrays, fitting):
        np.testing.assert_array_equal(program.run(case)[0], graph.eval(case)[0], strict=True)
    for case in map(arrays, too_large):
        with pytest.raises(ShapeError, match="does not fit in the 32 bits"):
            graph.eval(case)
        with pytest.raises(ShapeError, match="node 'wide': its int64 result does not fit in the 32 bits"):
            program.run(case)


def test_an_empty_cache():
    check(lambda past, new: [build.concat([past * 2, new], 1), past + 1], randn(2, 0, 3), randn(2, 1, 3))


def test_each_node_that_needs_python_is_named():
    x, steps = Value(Type(F32, (1, 2, 4, 4)), "x"), Value(Type(I32, ()), "steps")
    with named("found"):
        found = ops.NonZero()(x)
    with named("after"):
        found = found + 1
    with named("warp"):
        warped = ops.GridSample()(x, x.reshape(1, 4, 4, 2))
    with named("repeat"):
        repeated = loop(steps, True, [x], lambda i, y: (Const(True), [y * 2], []))[0]
    with pytest.raises(mnnconv.UnsupportedError, match="--outputName") as raised:
        for_kernels(Graph.positional([x, steps], [found, warped, repeated]), CpuBackend())
    assert {problem.node: problem.reason.split(":")[0] for problem in raised.value.problems} == {
        "found": "NonZero gives a shape that depends on values",
        "warp": "GridSample has no C kernel",
        "repeat": "Loop is control flow",
    }


def test_a_model_with_a_cache_is_refused():
    x = Value(Type(F32, (1, 3, 2, 4)), "x")
    with named("layer 0"):
        graph = Graph.positional([x], [ops.CachedAttention()(x, x, x)])
    with pytest.raises(mnnconv.UnsupportedError, match=r"keeps a cache from run to run \(node 'layer 0'\)"):
        for_kernels(graph, CpuBackend())


def test_the_sources_of_each_kernel_define_all_that_it_calls(tmp_path):
    require("cc", "nm")
    root, symbols = sources.ROOT, {}

    def of(path):
        if path not in symbols:
            subprocess.run(
                ["cc", "-c", "-DKERNEL_SET=set", "-D__SANITIZE_ADDRESS__", root / path, "-o", tmp_path / "o"],
                check=True,
            )
            lines = subprocess.check_output(["nm", "--portability", tmp_path / "o"], text=True).splitlines()
            symbols[path] = [line.split()[:2] for line in lines if line.startswith("mnn_")]
        return symbols[path]

    for name, kernel in Machine.typical("portable").kernels.items():
        (kernel_set,) = sources.kernel_sets([kernel], half=False)
        found = [symbol for path in kernel_set.files for symbol in of(path)]
        wanted = {f"mnn_set_{name}_kernel", *(symbol for symbol, kind in found if kind == "U")}
        assert wanted <= {symbol for symbol, kind in found if kind != "U"}


REFUSED = {"tf_mtcnn_full": "Loop", "tf_mnist_lstm_unrolled": "Random"}


@pytest.mark.parametrize("entry", manifest())
def test_real_models(entry, tmp_path):
    model, shapes = entry["file"], {x["name"]: x["shape"] for x in entry["inputs"] if x["shape"]}
    if entry["framework"] != "MNN":
        cut = {"inputs": [x["name"] for x in entry["inputs"]], "outputs": entry["outputs"], "shapes": shapes}
        options = cut if entry["framework"] == "TF" else {"prototxt": entry.get("prototxt")}
        model = mnnconv.convert(model, tmp_path / "model.mnn", **options).path
    if op := REFUSED.get(entry["name"]):
        with pytest.raises(mnnconv.UnsupportedError, match=op):
            mnnconv.compile_model(model, tmp_path / "project", shapes=shapes)
        return
    project = mnnconv.compile_model(model, tmp_path / "project", shapes=shapes, isa="neon_dot")
    assert {x.name: (x.dtype.name, list(x.shape)) for x in project.inputs} == {
        x["name"]: (x["dtype"], x["shape"]) for x in entry["inputs"]
    }
