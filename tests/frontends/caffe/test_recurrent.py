"""OpenCV's Caffe reader has no recurrent layers, so these follow Caffe's definitions in NumPy."""

import numpy as np
import pytest

import mnnconv
from mnnconv.frontends.caffe import load, oracle
from mnnconv.frontends.selection import Selection
from mnnconv.ir import ops
from tests.support import assert_close, check_file, commands, randn
from tests.support.caffe import check, layer, write

T, N, H = 4, 2, 3
MARKERS = {
    "one sequence": [[0, 0], [1, 1], [1, 1], [1, 1]],
    "continued": [[1, 0], [1, 1], [1, 1], [1, 1]],
    "restarted": [[1, 0], [1, 1], [0, 1], [1, 0]],
}


def lstm_unit(c, gates, cont):
    i, f, o, _ = np.split(1 / (1 + np.exp(-gates)), 4, -1)
    c = cont[..., None] * f * c + i * np.tanh(gates[..., -H:])
    return c, o * np.tanh(c)


def recurrence(kind, inputs, w, b, *rest):
    h, c = (inputs.get(name, np.zeros((1, N, H))) for name in ("h0", "c0"))
    if "static" in inputs:
        b, rest = b + inputs["static"] @ rest[0].T, rest[1:]
    ys = []
    for x, cont in zip(inputs["x"], inputs["cont"], strict=True):
        gates = x.reshape(N, -1) @ w.T + b + (cont[:, None] * h) @ rest[0].T
        c, h = lstm_unit(c, gates, cont) if kind == "LSTM" else (c, np.tanh(gates))
        ys.append(h if kind == "LSTM" else np.tanh(h @ rest[1].T + rest[2]))
    return np.concatenate(ys), h, c


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("full", [False, True], ids=["plain", "static input and exposed states"])
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_recurrent_layer(tmp_path, kind, full, markers):
    inputs = {"x": randn(T, N, 2, 3), "cont": np.float32(MARKERS[markers])}
    outputs = ["y"]
    if full:
        inputs |= {"static": randn(N, 5), "h0": randn(1, N, H)} | ({"c0": -randn(1, N, H)} if kind == "LSTM" else {})
        outputs += ["y_h", "y_state"][: len(inputs) - 3]
    parameters = f"recurrent_param {{ num_output: {H} expose_hidden: {full} }}"
    text = layer(kind, parameters, " ".join(inputs), " ".join(outputs))
    check(tmp_path, text, inputs, lambda *a: recurrence(kind, inputs, *a[len(inputs) :])[: len(outputs)], outputs)


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_one_step_a_call_carries_its_state(tmp_path, kind):
    """Calls that feed the state back give what Caffe gives for the whole sequence."""
    sequence = {"x": randn(T, N, 5), "cont": np.float32(MARKERS["restarted"])}
    calls = [{name: x[t : t + 1] for name, x in sequence.items()} for t in range(T)]
    model, weights = write(tmp_path, layer(kind, f"recurrent_param {{ num_output: {H} }}", "x cont"), calls[0])
    path = mnnconv.convert(model, tmp_path / "m.mnn").path
    session = mnnconv.Session(path)
    states = {name: np.zeros((1, N, H), np.float32) for name in (["y/h", "y/c"] if kind == "LSTM" else ["y/h"])}
    assert list(session.inputs) == ["x", "cont", *states]
    for feeds, expected in zip(calls, recurrence(kind, sequence, *weights["y"])[0], strict=True):
        results = session.run(feeds | states)
        assert_close(results["y"][0], expected)
        check_file(path, feeds | states, oracle.run(model, feeds | states, list(results), Selection()))
        states = {name: results[f"{name}/next"] for name in states}
    assert commands.mnnconv("verify", path, "--against", model).code == 0


def test_the_oracle_runs_a_sequence(tmp_path):
    inputs = {"x": randn(T, N, 5), "cont": np.float32(MARKERS["restarted"]), "static": randn(N, 2)}
    model, weights = write(tmp_path, layer("LSTM", f"recurrent_param {{ num_output: {H} }}", "x cont static"), inputs)
    assert_close(oracle.run(model, inputs, ["y"], Selection())["y"], recurrence("LSTM", inputs, *weights["y"])[0])


def test_known_markers_leave_the_native_op_alone(tmp_path):
    indicator = f"continuation_indicator_param {{ time_step: {T} batch_size: {N} }}"
    text = layer("ContinuationIndicator", indicator, "", "cont")
    text += layer("LSTM", f"recurrent_param {{ num_output: {H} }}", "x cont")
    inputs = {"x": randn(T, N, 5)}
    cont = np.float32(MARKERS["one sequence"])
    check(tmp_path, text, inputs, lambda x, *blobs: recurrence("LSTM", {"x": x, "cont": cont}, *blobs)[0])
    graph = load(write(tmp_path, text, inputs)[0], Selection())
    assert [type(node.op) for node in graph.nodes] == [ops.LSTM, ops.Squeeze]


def test_lstm_unit(tmp_path):
    inputs = {"c0": randn(1, N, H), "gates": randn(1, N, 4 * H), "cont": np.float32([[0, 1]])}
    check(tmp_path, layer("LSTMUnit", "", "c0 gates cont", "c h"), inputs, lstm_unit, ["c", "h"])
