import numpy as np
import pytest

from mnnconv.ir import ops
from mnnconv.runtime.cpu import strassen
from tests.runtime.cpu.harness import check_packed_here
from tests.support import randn


@pytest.mark.parametrize("shape", [(37,), (1, 300), (5, 1), (2, 3, 50), (250, 33)], ids=str)
def test_dense(check, shape):
    for outputs in (1, 18, 200):
        w, bias = randn(outputs, shape[-1]), randn(outputs)
        check(lambda x, w=w, bias=bias: ops.Dense(ops.RELU)(x, w, bias), randn(*shape))
    check(lambda x, w, bias: ops.Unary("gelu")(ops.Dense()(x, w, bias)), randn(*shape), w, bias)


@pytest.mark.parametrize("shape", [(1, 6), (2, 7, 70), (401, 34)], ids=str)
def test_strassen(check, monkeypatch, shape):
    monkeypatch.setattr(strassen, "pays", lambda *sizes: True)
    w, bias = randn(138, shape[-1]), randn(138)

    def layer(x, other):
        return ops.PRelu(x.rank - 1)(ops.Clip(-5, 9)(ops.Dense()(x, w, bias) + -other), bias)

    x, other = randn(*shape), randn(*shape[:-1], 138)
    assert check(layer, x, other)[-1] == "strassen + add + clip + prelu"
    x.flat[3] = np.nan
    assert check(lambda x: ops.MatMul()(x, w.T), x) == ["strassen"]


def test_strassen_takes_large_products_of_balanced_weights(check):
    x, w, bias = randn(100, 512), randn(640, 512), randn(640)
    assert check(lambda x: ops.Dense()(x, w, bias), x) == ["strassen"]
    assert check(lambda x: ops.Dense()(x, w, bias), x[:8]) == ["gemm"]
    x[:, 7] *= 1e6
    w[:, 7] /= 1e6
    assert check(lambda x: ops.Dense()(x, w, bias), x) == ["gemm"]


def test_dense_layers_of_one_input_are_merged(check):
    def projections(x):
        return [ops.Dense()(x, randn(n, 21), randn(n)) for n in (5, 70, 16)]

    assert check(projections, randn(2, 9, 21)) == ["gemm of 3 layers"]


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7, 9), (9, 70)),
        ((3, 1, 5, 20), (4, 20, 3)),
        ((2, 3, 13, 6), (6, 17)),
        ((1, 4), (2, 4, 1)),
        ((3, 6, 1), (3, 1, 8)),
    ],
    ids=str,
)
def test_matmul(check, a, b, transpose_a, transpose_b):
    op = ops.MatMul(transpose_a, transpose_b)
    a, b = randn(*a).mT if transpose_a else randn(*a), randn(*b).mT if transpose_b else randn(*b)
    check(op, a, b)
    check(lambda a: op(a, b), a)
    check(lambda b: op(a, b), b)


@pytest.mark.parametrize("mask", [None, (2, 1, 1, 21), (53, 21), (2, 3, 53, 1)], ids=str)
def test_attention_is_one_kernel(check, mask):
    def heads(x):
        return x.reshape(2, -1, 3, x.shape[-1] // 3).transpose((0, 2, 1, 3))

    def attention(q, k, v, *added):
        scores = ops.MatMul(transpose_b=True)(heads(q), heads(k)) / 3.0
        weights = ops.Softmax(3)(scores + added[0] if added else scores)
        return ops.MatMul()(weights, heads(v)).transpose((0, 2, 1, 3)).reshape(2, 53, -1)

    arrays = [randn(2, 53, 30), randn(2, 21, 30), randn(2, 21, 210)]
    if mask:
        arrays.append(np.where(randn(*mask) > 1, -np.inf, randn(*mask, seed=1)))
    assert check(attention, *arrays) == ["attention"]


def test_attention_gives_zeros_where_the_model_replaces_nan(check):
    def attention(q, k, v, mask):
        weights = ops.Softmax(1)(ops.MatMul()(q, k) + mask)
        return ops.MatMul()(ops.Select()(ops.Binary("ne")(weights, weights), 0.0, weights), v)

    mask = randn(5, 19)
    mask[2] = -np.inf
    assert check(attention, randn(5, 7), randn(7, 19), randn(19, 4), mask) == ["attention"]


@pytest.mark.parametrize("zero_nans", [False, True])
def test_attention_joins_segments_of_keys_that_are_masked_or_far_apart(check, zero_nans):
    mask = randn(4, 100, seed=3)
    mask[0, :70], mask[1, 30:], mask[2] = -np.inf, mask[1, 30:] - 200, -np.inf
    check(ops.Attention(0.1, zero_nans=zero_nans), randn(4, 64), randn(100, 64, seed=1), randn(100, 64, seed=2), mask)


def test_a_residual_is_fused_across_a_reshape(check):
    def layer(x, other):
        return ops.Dense()(x, randn(20, 9), randn(20)).reshape(2, 3, 20) + other

    assert check(layer, randn(6, 9), randn(2, 3, 20)) == ["gemm + add"]
    assert check(layer, randn(6, 9), randn(3, 20)) == ["gemm + add"]


def test_a_single_row_needs_no_packing(check):
    def layer(x, other):
        return ops.Unary("tanh")(ops.Dense()(x, randn(37, 333) / 18, randn(37)) + other)

    assert check(layer, randn(1, 333), randn(37, seed=1)) == ["dot + add + tanh"]


@pytest.mark.parametrize("op", [ops.RNN(), ops.LSTM(), ops.GRU(False), ops.GRU(True)], ids=str)
@pytest.mark.parametrize(("steps", "batch", "directions", "size"), [(5, 1, 1, 3), (1, 2, 2, 16), (4, 13, 2, 37)])
def test_recurrence(check, op, steps, batch, directions, size):
    width = op.gates * size
    weights = [randn(directions, width, 6) / 3, randn(directions, width, size, seed=1) / 6]
    weights += [randn(directions, width, seed=i) for i in range(op.biases)]
    states = [randn(directions, batch, size, seed=i) for i in range(op.states)]
    x = randn(batch, steps, 6)
    check(lambda x, *states: op.apply(x.transpose((1, 0, 2)), *weights, *states), x, *states)
    check(lambda x, *weights: op.apply(x.transpose((1, 0, 2)), *weights, *states)[0], x, *weights)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 23), (3, 9), (5, 5), (51, 70), (6, 3)])
@pytest.mark.parametrize("mask", [None, (2, 1, 1, 1), (6, 1, 1), ()], ids=str)
def test_attention_with_grouped_heads(check, queries, keys, causal, mask):
    arrays = [randn(2, 6, queries, 20), randn(2, 2, keys, 20, seed=1), randn(1, 2, keys, 70, seed=2)]
    if mask is not None:
        arrays.append(randn(*mask[:-1], keys, seed=3))
    (step,) = check(ops.Attention(0.3, group=3, causal=causal, zero_nans=True), *arrays)
    assert step.startswith("attention")


@pytest.mark.parametrize("width", [2, 12, 64])
@pytest.mark.parametrize("angles", [(1, 7, None), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(check, width, angles, interleaved):
    def rotated(x, cos, sin):
        return ops.Rotary(interleaved)(x.transpose((0, 2, 1, 3)), cos, sin)

    shape = [size or width for size in angles]
    assert check(rotated, randn(2, 7, 3, width), randn(*shape, seed=1), randn(*shape, seed=2)) == ["rotary"]


@pytest.mark.parametrize("method", ["gemm", "strassen"])
def test_weights_that_another_processor_packed(backend, monkeypatch, method):
    monkeypatch.setattr(strassen, "pays", lambda *sizes: method == "strassen")
    assert check_packed_here(backend, lambda x: ops.MatMul()(x, randn(22, 138)), randn(9, 22)) == [method]
