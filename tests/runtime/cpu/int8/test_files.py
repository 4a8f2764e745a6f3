"""Quantized models as the reader gives them, on the fastest instruction set."""

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.ir import Const, build, ops
from mnnconv.runtime.cpu import CpuBackend
from mnnconv.runtime.executor import Executor
from tests.runtime.cpu.harness import check, trace
from tests.runtime.cpu.int8.graphs import bias, conv, pool, rounded, weights
from tests.support import assert_close, randn
from tests.support.data import manifest, manifest_inputs


@pytest.mark.parametrize("entry", manifest(quantized=True))
def test_real_models_run_their_integer_layers_in_int8(entry, tmp_path):
    path = entry["file"]
    if entry["framework"] != "MNN":
        mnnconv.convert(path, path := tmp_path / "model.mnn")
    layers = [node for node in schema.read(path).graph.nodes if isinstance(node.op, ops.Conv)]
    expected = sum(isinstance(node.inputs[1].op, ops.Dequantize) for node in layers)
    timings = mnnconv.Session(path).profile(manifest_inputs(entry))
    assert sum(t.op in ("Conv", "Dense") and "int8" in t.kernel for t in timings) == expected
    assert [t.op for t in timings if t.kernel == "numpy"] == []


def test_rounding_that_a_file_spells_out_and_a_float_classifier(tmp_path):
    def network(x):
        x = rounded(conv(rounded(x), 8, (1, 1)))
        joined = rounded(build.concat([x, rounded(conv(x, 292, (1, 1)), 0, 2**-4)], 1), -3)
        return conv(ops.Reduce("mean", (2, 3), True)(pool("max", (2, 2), 2)(joined)), 10, (1, 1))

    x = randn(1, 3, 4, 4)
    graph = trace(network, x)
    schema.write(graph, tmp_path / "model.mnn", source="ONNX")
    session = mnnconv.Session(tmp_path / "model.mnn")
    assert_close(*session.run({"x0": x}).values(), *graph.eval([x]), 1e-5)
    kernels = [timing.kernel for timing in session.profile({"x0": x})]
    assert [kernel for kernel in kernels if not kernel.startswith("int8") and kernel != "copy"] == [
        "quantize",
        "dot with int8 weights",
    ]


@pytest.mark.parametrize(("zero", "high", "recognised"), [(3, 255, True), (3.5, 255, False), (3, 200, False)])
def test_only_exact_spellings_are_recognised(zero, high, recognised):
    def network(x):
        q = ops.Clip(0, high)(ops.Unary("round")(x / 0.25) + zero).astype(np.uint8)
        return conv((q.astype(np.float32) - zero) * 0.25, 4, (1, 1))

    assert ("quantize" in check(CpuBackend(), network, 40 * randn(1, 4, 3, 3))) == recognised


def test_a_layer_after_a_numpy_op_still_gets_its_integers():
    def network(x):
        x = rounded(x)
        return ops.CumSum(1)(x * 2), x, ops.Dense()(rounded(ops.CumSum(0)(x)), weights(5, 8), bias(5))

    x, timings = randn(3, 8), []
    graph = trace(network, x)
    for actual, expected in zip(Executor(graph, [CpuBackend()]).run([x], timings), graph.eval([x]), strict=True):
        assert_close(actual, expected, 0)
    assert {"numpy", "int8 gemm to float"} <= {timing.kernel for timing in timings}


def test_so_does_a_layer_whose_shape_depends_on_values():
    def network(x):
        rows = ops.Gather(0)(x, ops.NonZero()(x.slice(1, 0, 1).reshape(-1)).reshape(-1))
        return ops.Dense()(rounded(rows), weights(5, 8), bias(5))

    x, timings = np.maximum(randn(9, 8), 0), []
    graph = trace(network, x)
    assert_close(*Executor(graph, [CpuBackend()]).run([x], timings), *graph.eval([x]), 0)
    assert "int8 gemm to float" in [timing.kernel for timing in timings]


def test_plans_share_packed_weights():
    w, offsets, backend = weights(5, 8), Const(bias(5)), CpuBackend()
    sizes = []
    for rows in (3, 4):
        check(backend, lambda x: ops.Dense()(rounded(x), w, offsets), randn(rows, 8))
        sizes.append(len(backend._weights))
    assert sizes == [2, 2]
