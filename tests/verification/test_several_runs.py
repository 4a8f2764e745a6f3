import numpy as np
import pytest

from mnnconv.metrics.comparison import Tolerance, compare_runs

ONES = np.ones(4, np.float32)


def compared(*arrays, limit=0.3):
    return compare_runs("y", [(array, ONES, None) for array in arrays], Tolerance(limit))


def test_the_error_is_that_of_all_runs_together():
    result = compared(ONES * 1.5, ONES, ONES, ONES)
    assert (result.rel_l2, result.max_error, result.passed) == (pytest.approx(0.25), 0.5, True)


def test_a_run_of_another_shape_counts_as_lost():
    result = compared(ONES[:3], ONES, ONES, ONES)
    assert (result.rel_l2, result.cosine, result.passed) == (pytest.approx(0.5), 0.75, False)


def test_no_limit_excuses_a_nan_or_a_shape_that_is_always_wrong():
    assert "NaN" in compared(ONES, ONES * np.nan, limit=None).failure
    assert "should be [4]" in compared(ONES[:3], ONES[:3], limit=None).failure
