import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import F32, I32, Graph, loop, named, ops
from mnnconv.metrics.comparison import FLOAT16_REL_L2, Tolerance, compare
from mnnconv.runtime.session import Session
from mnnconv.verification.float16.diagnosis import simulate
from mnnconv.verification.float16.simulator import Simulator
from tests.support import placeholders, randn, stock

X = {"x": randn(16, 32)}


def dense(name, x, gain=1.0, size=32):
    with named(name):
        weights = randn(size, x.shape[-1], seed=len(name)) * F32.type(gain / x.shape[-1] ** 0.5)
        return ops.Dense()(x, weights, np.zeros(size, F32))


def harmless(x):
    return dense("last", ops.RELU(dense("wide", x, size=512)))


def masked(x):
    return ops.Softmax(1)(dense("first", x) + np.where(np.arange(32) < 20, 0, -1e9).astype(F32))


def sentinel(x):
    lowest = np.finfo(F32).min
    kept = ops.Select()(ops.Binary("gt")(x, 0), x, lowest)
    return ops.Binary("gt")(ops.TopK(1).apply(kept, 32)[0], lowest).astype(I32)


def long_sum(x):
    cells = ops.Unary("abs")(ops.Tile()(x, [1, 4000]))
    return ops.Reduce("sum", (1,))(cells)  # a running sum in float16 would stop near 4,096, and this is 1e5


def large_sum(x):
    cells = ops.Unary("abs")(x) * 5000
    with named("culprit"):
        return ops.Reduce("sum", (0, 1))(cells)


def overflow(x):
    return dense("last", ops.RELU(dense("culprit", ops.RELU(dense("first", x, 300)), 300)), 1e-2)


def underflow(x):
    tiny = dense("culprit", ops.Unary("sin")(dense("first", x, 1e-3)), 1e-4)
    return ops.Unary("sign")(tiny)


def phase(x):
    return dense("last", ops.Unary("sin")(dense("culprit", x, 2000)))


def overflow_in_a_loop(x):
    def body(_, state):
        return True, [ops.Unary("abs")(dense("culprit", state, 20))], []

    (last,) = loop(6, True, [x], body)
    return last * 1e-3


CASES = {
    harmless: None,
    masked: None,
    sentinel: None,
    long_sum: None,
    overflow: "overflow",
    large_sum: "overflow",
    underflow: "underflow",
    phase: "drift",
    overflow_in_a_loop: "overflow",
}


def saved(build, folder, inputs=X):
    (x,) = placeholders(inputs)
    schema.write(Graph([x], {"y": build(x)}), folder / "net.mnn", source="ONNX")
    return folder / "net.mnn"


@pytest.mark.parametrize("build", CASES)
def test_the_layer_that_spoils_the_outputs_is_named(build, tmp_path):
    found = simulate(saved(build, tmp_path), X)
    if CASES[build] is None:
        assert (found.passed, found.culprit) == (True, None)
    else:
        assert not found.passed
        assert (found.culprit.layer.partition("#")[0], found.culprit.cause) == ("culprit", CASES[build])


@pytest.mark.parametrize("build", CASES)
def test_stock_on_arm_has_the_same_verdict(build, tmp_path):
    path = saved(build, tmp_path)
    actual, expected = stock("neoverse-n1", "low").run(path, X)["y"], Session(path).run(X)["y"]
    assert compare("y", actual, expected, Tolerance(FLOAT16_REL_L2)).passed == (CASES[build] is None)


def test_a_long_product_drifts_about_as_much_as_on_arm(tmp_path):
    inputs = {"x": randn(16, 2048)}
    path = saved(lambda x: dense("long", x), tmp_path, inputs)
    actual, expected = stock("neoverse-n1", "low").run(path, inputs)["y"], Session(path).run(inputs)["y"]
    on_arm = compare("y", actual, expected, Tolerance()).rel_l2
    assert on_arm / 2 < simulate(path, inputs).outputs[0].rel_l2 < on_arm * 2


def test_inputs_saturate_and_products_overflow(tmp_path):
    inputs = {"x": np.float32([1e6, -1e6, 3e4, 1 + 2**-12])}
    for factor, expected in (0.5, [32752, -32752, 15000, 0.5]), (4, [np.inf, -np.inf, np.inf, 4]):
        simulator = Simulator(saved(lambda x, factor=factor: x * factor, tmp_path, inputs), inputs)
        assert simulator.run(simulator.candidates)["y"].tolist() == expected


def test_rounding_that_adds_up_is_told_from_one_layers(tmp_path):
    def deep(x):
        for depth in range(16):
            x = dense("d" * (depth + 1), x)
        return x

    found = simulate(saved(deep, tmp_path), X, limit=2e-3)
    assert "the layers before it" in found.culprit.explanation
    assert 2 < len(found.culprit.layer.partition("#")[0]) < 16


def test_the_largest_value_is_reported(tmp_path):
    peak = simulate(saved(lambda x: ops.Unary("tanh")(dense("large", x, 1000)), tmp_path), X).peak
    assert peak.layer.startswith("large")
    assert 2000 < peak.value < 6000


@pytest.mark.parametrize("op", [ops.LSTM(), ops.GRU(linear_before_reset=True)])
def test_recurrent_layers_run_in_both_directions(op, tmp_path):
    def layer(x):
        w, r, bias = (randn(2, op.gates * 8, *last) / 4 for last in ([32], [8], []))
        return op.apply(x.unsqueeze(1), w, r, *[bias] * op.biases, *[np.zeros((2, 1, 8), F32)] * op.states)[0]

    assert 1e-4 < simulate(saved(layer, tmp_path), X).outputs[0].rel_l2 < 1e-2
