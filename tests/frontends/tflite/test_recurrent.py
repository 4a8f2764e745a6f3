import itertools

import pytest

from mnnconv.errors import UnsupportedError
from tests.frontends.tflite.nets import RELU, RELU6, TANH, check, kinds, options, single, variable, x
from tests.support import randn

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


@pytest.mark.parametrize("norm", [False, True])
def test_single_step_lstm(norm):
    norms = [randn(UNITS, seed=i) for i in range(4 * norm)]
    tensors = [*lstm_tensors(peepholes=norm), *lstm_states(), *norms]
    check(single("LSTM", x(BATCH, FEATURES), *tensors, opts=options("LSTM", fusedActivationFunction=TANH)))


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
def test_rnn(activation):
    check(single("RNN", x(BATCH, FEATURES), *rnn_tensors(), opts=options("RNN", fusedActivationFunction=activation)))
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


def test_state_that_outlives_a_call_is_mentioned_once(caplog):
    sequence_lstm().load()
    assert caplog.text.count("starts every run from zeros") == 1


def test_updated_state_is_not_mistaken_for_the_initial_one():
    net = sequence_lstm()
    net.graph.outputs.append(net.graph.operators[0].inputs[18])
    with pytest.raises(UnsupportedError, match="after a recurrent op has updated it"):
        net.load()
