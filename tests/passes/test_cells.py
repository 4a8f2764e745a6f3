import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import F32, Const, Graph, build, loop, ops
from tests.passes.helpers import kinds, optimized, tensor, weights
from tests.support import check_file

sigmoid, tanh, matmul = ops.Unary("sigmoid"), ops.Unary("tanh"), ops.MatMul()
H = 4


def tf1_lstm(inputs):
    k, b = weights(inputs + H, 4 * H), weights(4 * H)

    def cell(x, h, c):
        i, j, f, o = build.split(matmul(build.concat([x, h], 1), k) + b, 1, [H] * 4)
        c = c * sigmoid(f + 1.0) + sigmoid(i) * tanh(j)
        return tanh(c) * sigmoid(o), c

    return cell, 2


def keras_lstm(inputs, gate=sigmoid):
    w, u, b = weights(inputs, 4 * H), weights(H, 4 * H), weights(4 * H)

    def cell(x, h, c):
        i, f, g, o = build.split(matmul(x, w) + matmul(h, u) + b, 1, [H] * 4)
        c = gate(f) * c + gate(i) * tanh(g)
        return gate(o) * tanh(c), c

    return cell, 2


def tf1_gru(inputs):
    k, b, k2, b2 = weights(inputs + H, 2 * H), weights(2 * H), weights(inputs + H, H), weights(H)

    def cell(x, h):
        r, u = build.split(sigmoid(matmul(build.concat([x, h], 1), k) + b), 1, [H, H])
        return (u * h + (1 - u) * tanh(matmul(build.concat([x, r * h], 1), k2) + b2),)

    return cell, 1


def keras_gru(inputs, blend=lambda z, h, n: z * h + (1 - z) * n):
    w, u, b, b2 = weights(inputs, 3 * H), weights(H, 3 * H), weights(3 * H), weights(3 * H)

    def cell(x, h):
        (xz, xr, xn), (hz, hr, hn) = (build.split(y, 1, [H] * 3) for y in (matmul(x, w) + b, matmul(h, u) + b2))
        return (blend(sigmoid(xz + hz), h, tanh(xn + sigmoid(xr + hr) * hn)),)

    return cell, 1


def torch_gru(inputs):
    return keras_gru(inputs, lambda z, h, n: (h - n) * z + n)


def exchanged_gru(inputs):
    return keras_gru(inputs, lambda z, h, n: h + z * (n - h))


CELLS = [tf1_lstm, keras_lstm, tf1_gru, keras_gru, torch_gru, exchanged_gru]


def zeros(x, count):
    return [build.full([x.dim(0), H], 0.0)] * count


def unrolled(x, cell, count, order=range):
    states, outputs = zeros(x, count), []
    for t in order(x.shape[1]):
        states = cell(build.take(x, t, 1), *states)
        outputs.append(states[0])
    return build.stack(outputs, 1), *states


def looped(x, cell, count, backwards=False):
    steps, length = x.transpose((1, 0, 2)), x.dim(1)

    def body(i, *states):
        states = cell(build.take(steps, length - 1 - i if backwards else i), *states)
        return True, states, states[:1]

    *states, stack = loop(length, True, zeros(x, count), body)
    return stack.transpose((1, 0, 2)), *states


def recurrent(graph):
    """The length of the sequence of each native op."""
    return [node.inputs[0].shape[0] for node in graph.nodes if isinstance(node.op, ops.Recurrent)]


def assert_merged(graph, *lengths):
    assert recurrent(graph) == list(lengths)
    assert not {"Loop", "Dense", "tanh", "sigmoid"} & set(kinds(graph))
    assert len(graph.nodes) < 18 * len(lengths)


@pytest.mark.parametrize("make", CELLS)
@pytest.mark.parametrize(("batch", "inputs"), [(None, 3), (1, H), (3, 3), (None, H)])
def test_unrolled_cells_become_one_op(make, batch, inputs):
    x = tensor(batch, 6, inputs)
    assert_merged(optimized(x, *unrolled(x, *make(inputs))), 6)


@pytest.mark.parametrize("make", CELLS)
@pytest.mark.parametrize(("batch", "length", "backwards"), [(None, None, False), (1, 5, False), (2, None, True)])
def test_a_loop_becomes_one_op(make, batch, length, backwards):
    x = tensor(batch, length, H)
    assert_merged(optimized(x, *looped(x, *make(H), backwards)), length)


def test_both_directions():
    x = tensor(None, 6, 3)
    forward, backward = unrolled(x, *keras_gru(3)), unrolled(x, *keras_gru(3), order=lambda n: range(n)[::-1])
    assert_merged(optimized(x, build.concat([forward[0], backward[0].slice(1, step=-1)], 2)), 6, 6)


@pytest.mark.parametrize("arrange", [unrolled, looped])
def test_stacked_cells_become_one_op_each(arrange):
    x, (lower, _), (upper, _) = tensor(None, 6, 3), tf1_lstm(3), tf1_gru(H)

    def cell(x, top, h, c):
        h, c = lower(x, h, c)
        return *upper(h, top), h, c

    assert_merged(optimized(x, *arrange(x, cell, 3)), 6, 6)


def test_a_streaming_cell_keeps_its_states_as_inputs():
    inputs = [tensor(1, n, name=name) for name, n in zip("xhc", (3, H, H), strict=True)]
    assert_merged(optimized(inputs, *keras_lstm(3)[0](*inputs)), 1)


def test_a_learnt_initial_state_is_expanded_to_the_batch():
    x, (cell, _) = tensor(None, 3), keras_lstm(3)
    assert_merged(optimized(x, *cell(x, Const(weights(1, H)), Const(weights(1, H)))), 1)


@pytest.mark.parametrize("batches", [(1, 3, 3), (3, 1, 1), (3, 3, 1), (2, 2, 2)])
def test_a_batch_of_one_at_run_time_is_broadcast(batches, tmp_path):
    inputs = [tensor(None, n, name=name) for name, n in zip("xhc", (3, H, H), strict=True)]
    h, c = keras_lstm(3)[0](*inputs)
    merged = optimized(inputs, h, c)
    assert recurrent(merged) == [1]
    feeds = {x.name: weights(batch, x.shape[1]) for x, batch in zip(inputs, batches, strict=True)}
    wanted = Graph(inputs, {"y0": h, "y1": c}).eval(list(feeds.values()))
    schema.write(merged, tmp_path / "m.mnn", source="ONNX")
    check_file(tmp_path / "m.mnn", feeds, dict(zip(merged.outputs, wanted, strict=True)))


def test_inputs_projected_ahead_of_the_steps():
    x, u = tensor(2, 5, 3), weights(H, 4 * H)

    def cell(projected, h, c):
        i, f, g, o = build.split(projected + matmul(h, u), 1, [H] * 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return sigmoid(o) * tanh(c), c

    assert_merged(optimized(x, *unrolled(matmul(x, weights(3, 4 * H)), cell, 2)), 5)


def test_a_decoder_that_feeds_on_its_output_keeps_its_steps():
    x, (cell, _) = tensor(2, H), keras_gru(H)
    y = h = x
    for _ in range(3):
        (h,) = cell(ops.Softmax(1)(y), h)
        y = h
    assert recurrent(optimized(x, y)) == [1, 1, 1]


def test_a_chain_is_cut_where_its_cell_state_is_read():
    x, (cell, _) = tensor(2, 5, 3), keras_lstm(3)
    history = [zeros(x, 2)]
    for t in range(5):
        history.append(cell(build.take(x, t, 1), *history[-1]))
    assert recurrent(optimized(x, history[-1][0], history[2][1])) == [2, 3]


def test_steps_with_different_weights_stay_apart():
    x, h = tensor(2, 3), tensor(2, H, name="h")
    assert recurrent(optimized([x, h], *keras_gru(3)[0](x, *keras_gru(3)[0](x, h)))) == [1, 1]


@pytest.mark.parametrize(
    "made", [keras_lstm(3, ops.Clip(0, 1)), keras_gru(3, lambda z, h, n: z * h + (0.9 - z) * n)], ids=["gate", "blend"]
)
def test_other_cells_are_left(made):
    x = tensor(None, 3, 3)
    assert not recurrent(optimized(x, *unrolled(x, *made)))


def test_a_loop_that_changes_the_state_between_steps_stays():
    x, (cell, _) = tensor(2, 4, 3), keras_gru(3)
    assert "Loop" in kinds(optimized(x, *looped(x, lambda x, h: (cell(x, h)[0] * F32.type(0.5),), 1)))


def test_a_loop_shorter_than_its_sequence():
    x, trips, (cell, _) = tensor(9, 2, 3), tensor(dtype=np.int32, name="trips"), keras_gru(3)

    def body(i, h, last):
        return True, [*cell(build.take(x, i), h), build.take(x, i)], []

    outputs = loop(trips, True, [Const(weights(2, H)), Const(weights(2, 3))], body)
    assert_merged(optimized([x, trips], *outputs, unknown=range(8)), None)


def while_loop(x, end, start=0, gap=1):
    """As TFLite spells it: a counter, a condition, and a list that is rebuilt around each entry."""
    cell, _ = keras_gru(3)

    def body(_, t, entries, h):
        (h,) = cell(build.take(x, t), h)
        entries = build.concat([entries.slice(0, 0, t), h.unsqueeze(0), entries.slice(0, t + gap)], 0)
        return ops.Binary("lt")(t + 1, end), [t + 1, entries, h], []

    first = Const(np.int32(start))
    return loop(None, ops.Binary("lt")(first, end), [first, Const(weights(7, 2, H)), Const(weights(2, H))], body)


def test_a_while_loop_with_a_counter_and_a_list_becomes_one_op():
    x, end = tensor(9, 2, 3), tensor(dtype=np.int32, name="end")
    assert_merged(optimized(x, *while_loop(x, 5)), 5)
    assert "Loop" not in kinds(optimized([x, end], *while_loop(x, end), unknown=range(12)))


@pytest.mark.parametrize("unlike", [{"start": 1}, {"gap": 2}, {"gap": 0}], ids=str)
def test_a_list_that_is_written_elsewhere_keeps_its_loop(unlike):
    x = tensor(9, 2, 3)
    assert "Loop" in kinds(optimized(x, *while_loop(x, 5, **unlike)))


def test_level_zero_keeps_the_nodes():
    x = tensor(1, 3, 3)
    assert not recurrent(optimized(x, *unrolled(x, *tf1_gru(3)), level=0))
