import itertools

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import mnnconv
from mnnconv.errors import UnsupportedError
from tests.frontends.tflite.nets import (
    RELU,
    RELU6,
    TANH,
    Net,
    T,
    check,
    fed,
    integers,
    kinds,
    litert,
    options,
    single,
    variable,
    x,
)
from tests.support import assert_close, check_file, commands, randn, stock

BATCH, FEATURES, UNITS = 2, 3, 4


def lstm_tensors(seed=0, coupled=False, peepholes=False, projection=None, diagonal=False):
    """Inputs 1 to 17 of an LSTM op."""
    seeds = itertools.count(100 * seed)

    def draw(count, *shape, present=True, first=True):
        arrays = [randn(*shape, seed=next(seeds)) if present else None for _ in range(count)]
        return arrays if first else [None, *arrays[1:]]

    return [
        *draw(4, UNITS, FEATURES, first=not coupled),
        *draw(4, *((UNITS,) if diagonal else (UNITS, projection or UNITS)), first=not coupled),
        *draw(3, UNITS, present=peepholes, first=not coupled),
        *draw(4, UNITS, first=not coupled),
        *draw(1, projection, UNITS, present=projection),
        *draw(1, projection, present=projection),
    ]


def lstm_states(projection=None):
    return [variable(BATCH, projection or UNITS), variable(BATCH, UNITS)]


def sequence(steps=5, time_major=False, features=FEATURES, **fields):
    return x(*((steps, BATCH) if time_major else (BATCH, steps)), features, **fields)


def sequence_lstm(source=None, norm=False, activation=TANH, cell=None, **fields):
    cell = cell or {}
    norms = [randn(UNITS, seed=i) if norm else None for i in range(4)]
    source = source or sequence(time_major=fields.get("timeMajor"))
    opts = options("UnidirectionalSequenceLSTM", fusedActivationFunction=activation, **fields)
    states = lstm_states(cell.get("projection"))
    return single("UNIDIRECTIONAL_SEQUENCE_LSTM", source, *lstm_tensors(**cell), *states, *norms, opts=opts)


@pytest.mark.parametrize(
    ("settings", "native"),
    [
        ({}, True),
        ({"timeMajor": True}, True),
        ({"cellClip": 10.0}, True),
        ({"cell": {"coupled": True}, "cellClip": 1.0}, True),
        ({"cellClip": 0.4}, False),
        ({"activation": RELU6}, False),
        ({"cell": {"peepholes": True}}, False),
        ({"cell": {"peepholes": True, "coupled": True}, "timeMajor": True}, False),
        ({"cell": {"projection": 2}, "projClip": 0.7}, False),
        ({"cell": {"diagonal": True}, "diagonalRecurrentTensors": True}, False),
    ],
)
def test_sequence_lstm_is_native_where_that_is_exact(settings, native):
    net = sequence_lstm(**settings)
    assert kinds(net.load()).count("LSTM") == native
    check(net)


@pytest.mark.parametrize("clip", [0.0, 0.5])
def test_sequence_of_any_length(clip):
    net = sequence_lstm(sequence(signature=(BATCH, -1, FEATURES)), cellClip=clip)
    assert ("Loop" in kinds(net.load())) == bool(clip)
    check(net, {"t0": randn(BATCH, 9, FEATURES)})


# LiteRT's batch-major LSTM gives different answers from run to run for a "backward" input, so that is left out.
BIDIRECTIONAL = [(True, True, None), (False, False, None), (True, False, "weighted"), (True, False, "backward")]


@pytest.mark.parametrize("clip", [0.0, 0.5])
@pytest.mark.parametrize(("time_major", "merge", "auxiliary"), BIDIRECTIONAL)
def test_bidirectional_lstm(time_major, merge, auxiliary, clip):
    weights = [randn(UNITS, FEATURES, seed=50 + i) if auxiliary == "weighted" else None for i in range(8)]
    fields = {"timeMajor": time_major, "mergeOutputs": merge, "cellClip": clip}
    net = single(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        sequence(time_major=time_major),
        *lstm_tensors(1),
        *lstm_tensors(2),
        *lstm_states(),
        *lstm_states(),
        sequence(time_major=time_major, seed=1) if auxiliary else None,
        *weights,
        opts=options("BidirectionalSequenceLSTM", fusedActivationFunction=TANH, **fields),
        out=["float32"] * (1 if merge else 2),
    )
    assert kinds(net.load()).count("LSTM") == (0 if clip else 2 if auxiliary == "backward" else 1)
    check(net)


def rnn_tensors(seed=0):
    shapes = [(UNITS, FEATURES), (UNITS, UNITS), (UNITS,)]
    return [*(randn(*shape, seed=seed) for shape in shapes), variable(BATCH, UNITS)]


@pytest.mark.parametrize("activation", [TANH, RELU])
def test_rnn(activation, tmp_path):
    opts = options("RNN", fusedActivationFunction=activation)
    check_stream(single("RNN", x(BATCH, FEATURES), *rnn_tensors(), opts=opts), tmp_path)
    opts = options("SequenceRNN", fusedActivationFunction=activation)
    net = single("UNIDIRECTIONAL_SEQUENCE_RNN", sequence(), *rnn_tensors(), opts=opts)
    assert ("RNN" in kinds(net.load())) == (activation == TANH)
    check(net)


@pytest.mark.parametrize(("time_major", "merge", "auxiliary"), [*BIDIRECTIONAL, (False, True, "backward")])
def test_bidirectional_rnn(time_major, merge, auxiliary):
    net = single(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        sequence(time_major=time_major),
        *rnn_tensors(1),
        *rnn_tensors(2),
        sequence(time_major=time_major, seed=1) if auxiliary else None,
        *(randn(UNITS, FEATURES, seed=50 + i) if auxiliary == "weighted" else None for i in range(2)),
        opts=options(
            "BidirectionalSequenceRNN", timeMajor=time_major, mergeOutputs=merge, fusedActivationFunction=TANH
        ),
        out=["float32"] * (1 if merge else 2),
    )
    check(net)


def test_whole_sequences_start_from_zeros_with_one_notice(caplog):
    assert len(sequence_lstm().load().inputs) == 1
    assert caplog.text.count("starts its sequences from zero states") == 1


def test_a_state_is_read_as_the_op_leaves_it():
    net = sequence_lstm()
    net.graph.outputs.append(net.graph.operators[0].inputs[19])
    check(net)


def test_a_state_inside_a_subgraph_is_refused():
    net = Net()
    body = Net(net)
    opts = options("RNN", fusedActivationFunction=TANH)
    body.gives(body.op("RNN", x(BATCH, FEATURES), *rnn_tensors(), opts=opts))
    branches = options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    net.gives(net.op("IF", fed(True), x(BATCH, FEATURES), opts=branches))
    with pytest.raises(UnsupportedError, match="state that is kept inside"):
        net.load()


def check_stream(net, folder, tolerance=1e-4, **settings):
    """Over several calls, feeding the states back gives what one LiteRT interpreter does. `verify` agrees."""
    source = net.save(folder)
    path = mnnconv.convert(source, folder / "m.mnn", **settings).path
    session, interpreter = mnnconv.Session(path), Interpreter(model_path=str(source))
    interpreter.allocate_tensors()
    states = {name: np.zeros(info.shape, np.float32) for name, info in session.inputs.items() if name not in net.feeds}
    assert states
    for call in range(4):
        feeds = {name: np.roll(array, call) for name, array in net.feeds.items()}
        for detail in interpreter.get_input_details():
            interpreter.set_tensor(detail["index"], feeds[detail["name"]])
        interpreter.invoke()
        results = session.run(feeds | states)
        for detail in interpreter.get_output_details():
            assert_close(results[detail["name"]], interpreter.get_tensor(detail["index"]), tolerance)
        check_file(path, feeds | states, results, tolerance)
        states = {name: results[f"{name}/next"] for name in states}
    ran = commands.mnnconv("verify", path, "--against", source)
    assert ran.code == 0, ran
    assert all(f"{name}/next" in ran.out for name in states)


@pytest.mark.parametrize("norm", [False, True])
def test_lstm_of_one_step_carries_its_state(norm, tmp_path):
    norms = [randn(UNITS, seed=i) for i in range(4)] if norm else []
    tensors = [*lstm_tensors(peepholes=norm), *lstm_states(), *norms]
    opts = options("LSTM", fusedActivationFunction=TANH)
    check_stream(single("LSTM", x(BATCH, FEATURES), *tensors, opts=opts), tmp_path)


def test_a_sequence_of_one_step_carries_its_state(tmp_path):
    check_stream(sequence_lstm(sequence(steps=1), cell={"projection": 2}, cellClip=1.0), tmp_path)


def test_a_sequence_of_any_length_is_verified_at_one_step(tmp_path):
    source = sequence_lstm(sequence(signature=(BATCH, -1, FEATURES))).save(tmp_path)
    path = mnnconv.convert(source, tmp_path / "m.mnn").path
    ran = commands.mnnconv("verify", path, "--against", source, "--inputShape", f"t0:{BATCH},1,{FEATURES}")
    assert ran.code == 0, ran


def test_two_ops_may_share_a_state(tmp_path):
    net, opts = Net(), options("RNN", fusedActivationFunction=TANH)
    *weights, h = map(net.add, rnn_tensors())
    _, y = (net.op("RNN", x(BATCH, FEATURES, seed=seed), *weights, h, opts=opts) for seed in (0, 1))
    check_stream(net.gives(y), tmp_path)


@pytest.mark.parametrize("activation", [TANH, RELU])
def test_naming_a_state_continues_longer_sequences(activation, tmp_path):
    opts = options("BidirectionalSequenceRNN", mergeOutputs=True, fusedActivationFunction=activation)
    net = single(
        "BIDIRECTIONAL_SEQUENCE_RNN", sequence(), *rnn_tensors(1), *rnn_tensors(2), None, None, None, opts=opts
    )
    check_stream(net, tmp_path, inputs=["t4"])


def int8_lstm(hidden_zero, projection, steps=5, **fields):
    """The sums of its gates pass the ±8 that int16 holds, and its hidden tensor saturates."""
    seeds, width = itertools.count(), projection or UNITS
    hidden = {"scale": 1 / 200, "zero": hidden_zero}
    output = {"scale": 1 / 100, "zero": 7} if projection else hidden

    def weights(*shape, scale=0.02):
        return T(integers(*shape, low=-127, high=127, dtype=np.int8, seed=next(seeds)), scale=scale)

    def bias(size, scale):
        return T(integers(size, low=-900, high=900, seed=next(seeds)), scale=scale)

    net = single(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        fed(integers(BATCH, steps, FEATURES, low=-128, high=127, dtype=np.int8), scale=0.03, zero=-5),
        *(weights(UNITS, FEATURES) for _ in range(4)),
        *(weights(UNITS, width) for _ in range(4)),
        *[None] * 3,
        *(bias(UNITS, 0.03 * 0.02) for _ in range(4)),
        *([weights(width, UNITS, scale=0.005), bias(width, 0.005 / 200)] if projection else [None, None]),
        T(type="int8", shape=(BATCH, width), extra={"isVariable": True}, **output),
        T(type="int16", shape=(BATCH, UNITS), extra={"isVariable": True}, scale=2.0**-11),
        *[None] * 4,
        opts=options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, **fields),
        out=T(type="int8", **output),
    )
    net.graph.operators[0].intermediates = [*(net.add(T()) for _ in range(4)), net.add(T(type="int8", **hidden))]
    return net


@pytest.mark.parametrize("hidden_zero", [-128, -40, 0, 90])
@pytest.mark.parametrize(("projection", "clip"), [(None, 0.0), (3, 0.0), (3, 0.2)])
def test_int8_lstm_saturates_as_litert_does(hidden_zero, projection, clip, tmp_path):
    net = int8_lstm(hidden_zero, projection, projClip=clip)
    (expected,) = litert(net, net.feeds).values()
    path = mnnconv.convert(net.save(tmp_path), tmp_path / "m.mnn").path
    for results in (mnnconv.Session(path).run(net.feeds), stock().run(path, net.feeds)):
        (actual,) = results.values()
        assert np.abs(actual.astype(int) - expected).max() <= 1


def test_int8_lstm_of_one_step_carries_real_numbers(tmp_path):
    check_stream(int8_lstm(-40, 3, steps=1), tmp_path, tolerance=0.02)
