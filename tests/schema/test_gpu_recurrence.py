"""The forms of recurrent layers that avoid the faults of stock's GPU backends, pinned as in `test_gpu_forms.py`."""

import pytest

from mnnconv import schema
from mnnconv.ir import build, ops
from mnnconv.schema.blobs import from_blob
from mnnconv.schema.gpu.pieces import MAX_APART
from mnnconv.schema.raising import tensor_types
from tests.schema.cases import check, graph_of, round_trip
from tests.support import randn


def lstm(directions=1, outputs=2, state=0):
    def layer(x):
        weights = randn(directions, 12, 4), randn(directions, 12, 3), randn(directions, 12)
        states = [build.full([directions, x.dim(1), 3], state)] * 2
        return ops.LSTM().apply(x, *weights, *states)[:outputs]

    return layer


@pytest.mark.parametrize("directions", [1, 2])
def test_the_bias_of_an_lstm_is_among_its_weights(written, directions):
    layer, x = lstm(directions, outputs=3, state=0.5), randn(5, 1, 4)
    (op,) = written(layer, x)["LSTM"]
    assert not from_blob(op.sources[3].main).any()
    check(layer, x, unknown=(0,))
    assert round_trip(graph_of(layer, x))[1] == ["LSTM"]


@pytest.mark.parametrize("unknown", [False, (1,), (0, 1)])
@pytest.mark.parametrize("directions", [1, 2])
def test_a_batch_of_sequences_runs_as_one(written, read_back, directions, unknown):
    x = randn(5, 3, 4) * 10
    (op,) = written(lstm(directions), x, unknown=unknown)["LSTM"]
    assert from_blob(op.sources[4].main).shape == (directions, 1, 3)
    check(lstm(directions), x, unknown=unknown)
    assert not {ops.Pad, ops.Transpose} & set(map(type, read_back(lstm(directions, 1), x, unknown=unknown)))


def stateful(op, steps, batch, directions=1, size=3):
    """A layer that takes and gives its states, and its inputs."""
    rows = op.gates * size
    weights = randn(directions, rows, 4), randn(directions, rows, size) / size, randn(directions, rows)
    states = [randn(directions, batch, size, seed=i) for i in range(op.states)]
    return lambda x, *states: op.apply(x, *weights, *states), randn(steps, batch, 4), *states


LOOPED = pytest.mark.parametrize("op", [ops.LSTM(), ops.RNN()], ids=lambda op: type(op).__name__)


@LOOPED
@pytest.mark.parametrize("size", [3, 130])
def test_the_recurrent_weights_fit_no_image(tmp_path, op, size):
    layer, *arrays = stateful(op, 5, 1, size=size)
    graph = graph_of(layer, *arrays, unknown=(1,))
    schema.write(graph, path := tmp_path / "model.mnn", source="ONNX")
    net = schema.load(path)
    (written,) = [each for each in net.oplists if each.type == type(op).__name__]
    images, channels, lines = tensor_types(net)[""][written.inputIndexes[2]].shape
    assert (images * lines > 65536, channels, lines) == (True, 1, size)
    assert path.stat().st_size < 4 * op.gates * size * (size + 8) + 2000
    check(layer, *arrays, unknown=(1,))
    assert round_trip(graph)[1] == [type(op).__name__]


@LOOPED
def test_each_sample_with_a_state_has_its_own_op_and_shares_the_weights(written, read_back, op):
    layer, *arrays = stateful(op, 5, 3)
    layers = written(layer, *arrays)[type(op).__name__]
    assert len(layers) == 3
    assert len({tuple(each.inputIndexes[1:4]) for each in layers}) == 1
    check(layer, *arrays, unknown=(1,))
    assert set(read_back(layer, *arrays)) == {op}


def test_a_large_batch_stays_one_op(written):
    assert len(written(*stateful(ops.LSTM(), 2, MAX_APART + 1))["LSTM"]) == 1


@pytest.mark.parametrize("layer", [lstm(outputs=3), lstm(2, state=0.5)], ids=["last cell", "initial state"])
def test_a_batch_whose_states_matter_is_not_joined(written, layer):
    x = randn(5, 3, 4)
    assert len(written(layer, x)["LSTM"]) == 3
    check(layer, x, unknown=(1,))


@LOOPED
@pytest.mark.parametrize("directions", [1, 2])
def test_one_step_of_a_batch_is_no_loop(written, op, directions):
    layer, *arrays = stateful(op, 1, 3, directions)
    assert not {"LSTM", "RNN"} & set(written(layer, *arrays, unknown=(1,)))
    check(layer, *arrays, unknown=(1,))


@pytest.mark.parametrize("batch", [1, 2])
def test_each_direction_of_an_rnn_runs_forward(written, batch):
    layer, *arrays = stateful(ops.RNN(), 5, batch, directions=2)
    layers = written(layer, *arrays)["RNN"]
    assert [from_blob(each.sources[3].main).shape for each in layers] == [(1, 3)] * 2 * batch
    check(layer, *arrays)
