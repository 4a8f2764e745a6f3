"""Winograd's fast inner product. It runs wherever AVX-512 does, though only some processors gain by it."""

import dataclasses

import numpy as np
import pytest

from mnnconv.ir import ops
from mnnconv.runtime.cpu import Machine, paired
from tests.runtime.cpu import harness
from tests.runtime.cpu.conftest import TARGETS
from tests.runtime.streams import check_stream, dynamic
from tests.support import randn


@pytest.fixture(params=[target for target in TARGETS if target[1] == "avx512"], ids="-".join)
def backend(request, monkeypatch, servers):
    backend = harness.backend_for(*request.param, monkeypatch, servers)
    backend.machine = dataclasses.replace(backend.machine, spare_adders=True)
    return backend


def product(backend, x, w, bias=None):
    """x @ w.T + bias, in pairs."""
    bias, timings = np.zeros(len(w), np.float32) if bias is None else bias, []
    (y,) = backend.compile(harness.trace(lambda x: ops.Dense()(x, w, bias), x)).run([x], timings)
    assert [timing.kernel for timing in timings] == ["gemm in pairs"]
    return y


def assert_each_is_right(y, x, w):
    """Every element is near the exact one, by the measure of the terms that it is the sum of."""
    x, w = x.astype(float), w.astype(float)
    assert (np.abs(y - x @ w.T) <= 1e-5 * np.sqrt(x**2 @ w.T**2)).all()


@pytest.mark.parametrize("columns", [64, 65, 95, 112, 130, 144, 208])
def test_every_tile(check, columns):
    w, bias = randn(columns, 68), randn(columns)

    def layers(x):
        return [ops.Dense()(x.slice(0, 0, rows), w, bias) for rows in range(2, 10)]

    assert set(check(layers, randn(9, 68))) == {"gemm in pairs"}


@pytest.mark.parametrize("depth", [64, 65, 66, 79, 80, 81, 95, 96, 97, 257])
def test_every_remainder_of_a_group_and_of_a_vector(backend, depth):
    x, w = randn(6, depth), randn(64, depth)
    assert_each_is_right(product(backend, x, w), x, w)


@pytest.mark.parametrize("shape", [(2, 3, 64), (7, 84), (3, 1100), (41, 1100), (201, 96)], ids=str)
def test_dense_with_its_epilogue(check, shape):
    w, bias = randn(70, shape[-1]) / 8, randn(70)

    def layer(x, other):
        return ops.Unary("tanh")(ops.Clip(-5, 9)(ops.Dense()(x, w, bias) + -other))

    assert check(layer, randn(*shape), randn(*shape[:-1], 70))[-1] == "gemm in pairs + add + clip + tanh"


def test_merged_layers_and_matrix_products(check):
    def projections(x):
        return [ops.Dense()(x, randn(n, 64), randn(n)) for n in (65, 70, 64)]

    assert check(projections, randn(2, 9, 64)) == ["gemm of 3 layers in pairs"]
    assert check(lambda x: ops.MatMul()(x, randn(72, 80)), randn(2, 5, 72)) == ["gemm in pairs"]


def conv(x, outputs, size=1, stride=1, groups=1):
    op = ops.Conv(strides=(stride, stride), dilations=(1, 1), pads="same_upper", groups=groups)
    return op(x, randn(outputs, x.shape[1] // groups, size, size) / 8, randn(outputs))


def test_a_strided_pointwise_convolution(check):
    assert check(harness.interleaved(lambda x: conv(x, 70, stride=2)), randn(2, 9, 7, 64)) == ["gemm in pairs"]


def test_a_separable_block(backend, check):
    backend.machine = dataclasses.replace(backend.machine, cache=128 << 10)
    block = harness.interleaved(lambda x: conv(conv(conv(x, 80), 80, 3, groups=80), 64))
    assert check(block, randn(1, 17, 15, 64)) == ["expand in pairs, depthwise, project in pairs"]


def test_changing_rows(backend):
    def layer(x):
        return ops.Dense()(x, randn(70, 260) / 2, randn(70))

    check_stream(dynamic(layer, (None, 260)), [backend], [[randn(rows, 260)] for rows in (9, 2, 130, 1, 31)])


def test_rows_features_and_columns_of_any_size(backend):
    x, w = randn(9, 128), randn(96, 128)
    x *= np.logspace(-24, 24, 9, dtype=np.float32)[:, None]
    for feature, size in {1: 1e6, 2: 1e6, 38: 1e-6, 101: 1e5}.items():
        x[:, feature] *= size
        w[:, feature] /= size
    w[3] *= 1e6
    w[70] *= 1e-6
    assert_each_is_right(product(backend, x, w), x, w)


@pytest.mark.parametrize("depth", [64, 2048])
def test_inputs_of_one_sign_and_outliers_that_are_paired(backend, depth):
    x, w = np.abs(randn(4, depth)), randn(64, depth)
    x[1] += 100
    x[2, 1:3] = 300
    x[3, 1:] = 0
    y, exact = product(backend, x, w), x.astype(float) @ w.T
    assert (np.linalg.norm(y - exact, axis=1) <= 1e-5 * np.linalg.norm(exact, axis=1)).all()


def test_zeros_give_exactly_the_bias_and_unused_features_nothing(backend):
    x, w, bias = randn(5, 64), randn(70, 64), randn(70)
    x[2], w[9], w[:, 4] = 0, 0, 0
    y = product(backend, x, w, bias)
    np.testing.assert_array_equal(y[2], bias)
    np.testing.assert_array_equal(y[:, 9], bias[9])
    x[:, 4] = -1e30
    np.testing.assert_array_equal(product(backend, x, w, bias), y)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_spoils_only_its_row_or_its_column(backend, bad):
    x, w = randn(7, 64), randn(70, 64)
    x[3, 1] = w[5, 8] = bad
    y = product(backend, x, w)
    assert not np.isfinite(y[3]).any()
    assert not np.isfinite(y[:, 5]).any()
    assert_each_is_right(np.delete(np.delete(y, 3, 0), 5, 1), np.delete(x, 3, 0), np.delete(w, 5, 0))


STRUCTURED = {
    "selection": np.eye(128) / 3,
    "blocks": np.kron(np.eye(2), randn(64, 64)),
    "interleaved": np.kron(randn(64, 64), np.eye(2)),
    "triangle": np.tril(randn(128, 128)),
    "filter bank": np.exp(-np.square(np.subtract.outer(np.arange(128), np.arange(128)) / 20)),
    "whole numbers": np.sign(randn(128, 128)) * 3,
}


@pytest.mark.parametrize("w", STRUCTURED.values(), ids=STRUCTURED)
def test_weights_with_a_structure_are_not_paired(check, w):
    assert check(lambda x: ops.MatMul()(x, w.astype(np.float32)), randn(5, 128)) == ["gemm"]


@pytest.mark.parametrize(("depth", "columns"), [(paired.MIN_DEPTH - 1, 64), (64, paired.MIN_COLUMNS - 1)])
def test_small_layers_are_not_paired(check, depth, columns):
    assert check(lambda x: ops.MatMul()(x, randn(depth, columns)), randn(5, depth)) == ["gemm"]


def test_a_few_rows_are_not_paired_if_the_shapes_are_fixed(backend, check):
    backend.fixed_shapes = True
    for rows, kernel in {paired.MIN_ROWS - 1: "gemm", paired.MIN_ROWS: "gemm in pairs"}.items():
        assert check(lambda x: ops.MatMul()(x, randn(64, 64)), randn(rows, 64)) == [kernel]


def test_only_avx512_has_the_kernel():
    assert not Machine.detect(isa="portable").spare_adders
    assert not Machine.typical("avx512").spare_adders
