"""How halves round, and the values that 16 bits would not hold."""

import numpy as np
import pytest

from mnnconv.ir import ops
from tests.runtime.cpu.harness import trace
from tests.support import assert_close, randn


def product(backend, x, w):
    graph = trace(lambda x: ops.Dense()(x, w, np.zeros(len(w), np.float32)), x)
    return backend.compile(graph).run([x])[0]


def rounded(backend, x):
    """To the digits of the backend's format, with halves going to the even neighbour."""
    digits = 11 if backend.machine.isa == "neon" else 8
    fraction, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.round(np.ldexp(fraction, digits)), exponent - digits)


def limit(backend):
    """Of the relative error of a product of normal numbers."""
    return 1.2e-3 if backend.machine.isa == "neon" else 3e-3


def test_operands_are_rounded_to_the_nearest_even(backend):
    ties = [1 + np.arange(32) * 2.0**-digits for digits in (8, 11)]
    x, identity = np.float32([*ties, *-np.array(ties), 2 + np.tanh(randn(32))]), np.eye(32, dtype=np.float32)
    np.testing.assert_array_equal(product(backend, x, identity), rounded(backend, x))
    np.testing.assert_array_equal(product(backend, identity, x), rounded(backend, x).T)


def test_the_error_does_not_grow_with_the_depth(backend):
    for depth in (32, 8192):
        x, w = randn(5, depth), randn(20, depth)
        assert_close(product(backend, x, w), x.astype(float) @ w.T, limit(backend))


def test_a_long_sum_loses_no_terms(backend):
    """In float16 it would stop at 2048."""
    ones = np.ones((2, 70_001), np.float32)
    assert (product(backend, ones, ones) == 70_001).all()


def test_rows_and_columns_of_any_size_are_as_exact(backend):
    rows, columns = np.float32([1e-20, 1e-6, 1, 7e4, 1e20, 0]), np.float32([1e-12, 1e-6, 1, 7e4, 1e12] * 4)
    x, w = randn(6, 100) * rows[:, None], randn(20, 100) * columns[:, None]
    y, expected = product(backend, x, w), x.astype(float) @ w.T
    assert not y[-1].any()
    sizes = np.outer(rows[:-1], columns)
    assert_close(y[:-1] / sizes, expected[:-1] / sizes, limit(backend))


def test_the_largest_sums_do_not_overflow(backend):
    x = np.full((3, 512), np.nextafter(np.float32(65536), 0))
    assert (product(backend, x, x) == 512 * 2.0**32).all()


def test_a_huge_feature_with_tiny_weights_spares_the_others(backend):
    x, w = randn(9, 64), randn(20, 64)
    x[:, 7] *= 1e4
    w[:, 7] /= 1e4
    assert_close(product(backend, x, w), x.astype(float) @ w.T, limit(backend))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_stay_in_their_row(backend, value):
    x, w = randn(5, 33), randn(20, 33)
    x[2, 32] = value
    assert_close(product(backend, x, w), x.astype(float) @ w.T, limit(backend))
