import numpy as np
import pytest

from mnnconv import Session, passes, schema
from mnnconv.ir import F32, ShapeError, build, ops
from tests.runtime.cpu.harness import trace
from tests.support import assert_close, check_graph, randn

Q, K, V = randn(2, 6, 5, 8), randn(2, 2, 7, 8, seed=1), randn(2, 2, 7, 4, seed=2)
CAUSAL = np.where(np.tri(5, 7, 2), 0, np.finfo(F32).min).astype(F32)


def recognised(function, *arrays):
    """The ops that are left, once the results have been compared."""
    graph = trace(function, *arrays)
    fused = passes.tidy(graph, recognise=True)
    for actual, expected in zip(fused.eval(arrays), graph.eval(arrays), strict=True):
        assert_close(actual, expected, 2e-6)
    return [node.op for node in fused.nodes]


def repeated(x, axis=2):
    sizes = [*x.shape[:axis], 3, *x.shape[axis:]]
    return ops.Broadcast()(x.unsqueeze(axis), sizes).reshape(2, 6, *x.shape[2:])


def attend(q, k, v, mask):
    scores = ops.MatMul()(q * 0.5, k.transpose((0, 1, 3, 2)) * 0.25)
    return ops.MatMul()(ops.Softmax(3)(mask + scores / 2), v)


def test_scales_grouped_heads_and_a_causal_mask_become_attributes():
    found = recognised(lambda q, k, v: attend(q, repeated(k), repeated(v), CAUSAL), Q, K, V)
    assert found == [ops.Attention(0.0625, group=3, causal=True)]


def test_heads_that_are_repeated_in_turn_are_not_a_group():
    found = recognised(lambda q, k, v: attend(q, repeated(k, 1), repeated(v, 1), CAUSAL), Q, K, V)
    assert found[-1] == ops.Attention(0.0625, causal=True)


@pytest.mark.parametrize("mask", [np.maximum(CAUSAL, -3), CAUSAL[:, ::-1], np.roll(CAUSAL, 1, 0), CAUSAL[:1]])
def test_other_masks_stay_masks(mask):
    found = recognised(lambda q, k, v: attend(q, repeated(k), repeated(v), mask), Q, K, V)
    assert found == [ops.Attention(0.0625, group=3)]


def test_attention_whose_weights_are_an_output_is_left_alone():
    def both(q, k):
        weights = ops.Softmax(3)(ops.MatMul(transpose_b=True)(q, k))
        return [ops.MatMul()(weights, k), weights]

    assert not any(isinstance(op, ops.Attention) for op in recognised(both, K, K))


@pytest.mark.parametrize(
    ("negated", "kept", "fused"),
    [((4, 8), (0, 4), True), ((-4, None), (0, -4), True), ((0, 4), (4, 8), False), ((2, 8), (0, 2), False)],
)
def test_rotary_embedding(negated, kept, fused):
    def rotated(x, cos, sin):
        return sin * build.concat([-x.slice(3, *negated), x.slice(3, *kept)], 3) + x * cos

    assert (recognised(rotated, Q, randn(5, 8), randn(5, 8, seed=1)) == [ops.Rotary()]) == fused


@pytest.mark.parametrize(
    ("negated", "kept", "axis", "fused"), [(1, 0, 4, True), (0, 1, 4, False), (1, 0, 3, False), (1, 1, 4, False)]
)
def test_interleaved_rotary_embedding(negated, kept, axis, fused):
    def rotated(x, cos, sin):
        pairs = build.stack([-x.slice(3, negated, None, 2), x.slice(3, kept, None, 2)], axis)
        return x * cos + pairs.reshape(*x.shape) * sin

    assert (recognised(rotated, Q, randn(5, 8), randn(5, 8, seed=1)) == [ops.Rotary(interleaved=True)]) == fused


@pytest.mark.parametrize("half", [4, 2])
@pytest.mark.parametrize("read_interleaved", [False, True])
@pytest.mark.parametrize("join", ["concat", 3, 4])
def test_rotary_embedding_with_one_angle_for_each_pair(half, read_interleaved, join):
    def rotated(x, cos, sin, mirrored=False):
        a, b = (
            x.slice(3, i, 2 * half, 2) if read_interleaved else x.slice(3, i * half, (i + 1) * half) for i in (0, 1)
        )
        members = [a * cos - sin * b, a * cos + b * sin if mirrored else b * cos + a * sin]
        return build.concat(members, 3) if join == "concat" else build.stack(members, join).reshape(2, 6, 5, -1)

    arrays = Q, randn(5, half), randn(5, half, seed=1)
    expected = [ops.Rotary(read_interleaved)] if read_interleaved == (join == 4) else []
    assert [op for op in recognised(rotated, *arrays) if isinstance(op, ops.Rotary)] == expected
    assert not any(isinstance(op, ops.Rotary) for op in recognised(lambda *xs: rotated(*xs, mirrored=True), *arrays))


@pytest.mark.parametrize("interleaved", [False, True])
def test_they_are_found_again_in_a_file(tmp_path, interleaved):
    def layer(q, k, v, angles):
        return ops.Attention(0.3, group=3, zero_nans=True)(ops.Rotary(interleaved)(q, angles, angles * 2), k, v)

    arrays = [Q, K, V, randn(5, 8)]
    graph = trace(layer, *arrays)
    schema.write(graph, tmp_path / "model.mnn", source="ONNX")
    feeds = {x.name: array for x, array in zip(graph.inputs, arrays, strict=True)}
    session = Session(tmp_path / "model.mnn")
    assert {"rotary", "attention"} <= {timing.kernel for timing in session.profile(feeds)}
    assert_close(*session.run(feeds).values(), *graph.eval(arrays), 1e-5)


def test_conversion_does_not_recognise_them():
    graph = passes.optimize(trace(lambda q, k, v: attend(q, repeated(k), repeated(v), CAUSAL), Q, K, V))
    assert not any(isinstance(node.op, ops.Attention) for node in graph.nodes)


@pytest.mark.parametrize("op", [ops.Attention(0.3, group=3), ops.Attention(group=3, causal=True, zero_nans=True)])
def test_a_file_holds_their_expansions(op):
    arrays = [Q, K, V, randn(5, 8), randn(5, 7)]
    graph = trace(lambda q, k, v, angles, mask: op(ops.Rotary()(q, angles, angles * 2), k, v, mask), *arrays)
    check_graph(graph, {x.name: array for x, array in zip(graph.inputs, arrays, strict=True)})


@pytest.mark.parametrize("arrays", [(Q, K, K[:, :, :3]), (Q[:, :4], K, V), (Q, V, V), (Q, K, V, randn(3, 2, 6, 5, 7))])
def test_operands_that_do_not_fit_are_refused(arrays):
    with pytest.raises(ShapeError):
        trace(ops.Attention(group=3), *arrays)


@pytest.mark.parametrize(("bias", "found"), [((1, 3, 5, 5), True), ((), True), ((8, 3, 5, 5), False)], ids=str)
def test_a_mask_for_each_window_joins_the_bias(bias, found):
    def shifted(q, k, v):
        scores = ops.MatMul(transpose_b=True)(q * 0.5, k) + randn(*bias)
        masked = scores.reshape(2, 4, 3, 5, 5) + randn(4, 1, 5, 5)
        return ops.MatMul()(ops.Softmax(3)(masked.reshape(8, 3, 5, 5)), v)

    assert (ops.Attention(0.5) in recognised(shifted, *randn(3, 8, 3, 5, 4))) == found
