import numpy as np
import pytest

from mnnconv.metrics.comparison import Tolerance, compare


def compared(actual, expected, **limits):
    return compare("y", np.array(actual), np.array(expected), Tolerance(**limits))


def test_the_figures():
    result = compared([3.0, 0.0], [3.0, 4.0])
    assert (result.mse, result.max_error, result.rel_l2, result.cosine) == pytest.approx((8, 4, 0.8, 0.6))


def test_a_wrong_softmax_fails_although_its_mse_is_tiny():
    expected = np.full(1000, 1e-3)
    result = compared(expected * (1 + 0.5 * np.cos(np.arange(1000))), expected, mse=1e-5)
    assert result.mse < 1e-6
    assert result.failure.startswith("relative L2")


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ([np.nan, 1], [1, 1], "1 of 2 values are NaN"),
        ([np.nan], [np.nan], "the source itself"),
        ([np.inf], [1], "infinite"),
        ([np.inf], [-np.inf], "infinite"),
        ([[1, 1]], [[1], [1]], "another order"),
        ([1], 1, "the shape is [1]"),
        ([0.1], [0], "relative L2"),
        ([0], [1e-20], "relative L2"),
        ([True], [False], "relative L2"),
        (np.uint8([0]), np.uint8([255]), "relative L2 1.00e+00"),
    ],
)
def test_failures(actual, expected, words):
    assert words in compared(actual, expected).failure


@pytest.mark.parametrize("array", [[-np.inf, 1], [0, 0], [], 3, np.float32([3e38, 3e38])])
def test_equal_arrays_pass(array):
    result = compared(array, array)
    assert (result.failure, result.rel_l2, result.cosine) == ("", 0, pytest.approx(1))
