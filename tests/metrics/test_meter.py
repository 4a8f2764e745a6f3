import numpy as np
import pytest

from mnnconv.metrics.comparison import Tolerance, compare
from mnnconv.metrics.meter import ErrorMeter

rng = np.random.default_rng(0)


def head(classes=80, score=1e-4, anchors=200, seed=0):
    """A YOLO head, [1, 4 + classes, anchors]."""
    rng = np.random.default_rng(seed)
    scores = np.minimum(score * rng.lognormal(0, 1, (1, classes, anchors)), 1)
    return np.concatenate([rng.uniform(0, 640, (1, 4, anchors)), scores], 1).astype(np.float32)


def rounded(array, error=1e-6):
    return (array * (1 + error * rng.standard_normal(array.shape))).astype(np.float32)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def failure(actual, expected, limit=1e-3, **options):
    return compare("y", actual, expected, Tolerance(limit), **options).failure


@pytest.mark.parametrize("classes", [1, 80])
@pytest.mark.parametrize("score", [1e-5, 1e-4, 0.2])
@pytest.mark.parametrize(("perm", "start"), [((0, 1, 2), "[:, 4"), ((0, 2, 1), "[:, :, 4"), ((1, 0, 2), "[4")])
@pytest.mark.parametrize("factor", [0, 1.2])
def test_wrong_scores_fail_beside_right_boxes(classes, score, perm, start, factor):
    expected = head(classes, score)
    actual = rounded(expected)
    assert not failure(actual.transpose(perm), expected.transpose(perm))
    actual[:, 4:] *= factor
    assert f"in its part {start}" in failure(actual.transpose(perm), expected.transpose(perm))


def test_the_figure_is_that_of_the_worst_part():
    expected = head(score=0.01)
    actual = expected.copy()
    actual[:, 4:] *= 1.5
    result = compare("y", actual, expected, Tolerance())
    assert (result.part, result.rel_l2) == ("[:, 4:84]", pytest.approx(0.5, rel=1e-4))


def test_stocks_peak_limit_holds_for_each_part():
    expected = head()
    actual = np.where(expected > 1, expected, 0)
    assert "[:, 4:84]" in compare("y", actual, expected, Tolerance(None, peak=0.01)).failure


def test_an_approximate_sigmoid_passes():
    expected = head(score=1e-6)
    assert not failure(expected + rng.uniform(-2e-7, 2e-7, expected.shape), expected)


@pytest.mark.parametrize("scales", [[1e3, 1e3, 0.1], [300, 40, 5, 0.6, 0.08], [1e-3, 1e-3, 1e-7]])
def test_a_small_signed_column_counts(scales):
    expected = rng.standard_normal((50, len(scales))) * scales
    actual = rounded(expected, 1e-7)
    actual[:, -1] = 0
    assert failure(actual, expected)


def test_scores_count_in_a_flat_output_and_beside_normalised_boxes():
    flat = head(2, 0.05).ravel()
    assert failure(np.where(np.arange(flat.size) < 800, flat, 0), flat)
    normalised = head()
    normalised[:, :4] /= 640
    assert failure(normalised * (np.arange(84) < 4)[:, None], normalised)


def test_logits_count_beside_a_mask():
    expected = rng.standard_normal((4, 30))
    expected[:, 20:] = -1e9
    assert "[:, 0:20]" in failure(np.where(expected < -1e8, expected, 0), expected)


@pytest.mark.parametrize("rectify", [lambda x: x, lambda x: np.maximum(x, 0)])
@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_a_slice_of_rounding_noise_passes(scale, rectify):
    expected = rng.standard_normal((64, 8)) * scale
    actual = expected.copy()
    for array in expected, actual:
        array[:, 3] = rectify(3e-7 * scale * rng.standard_normal(64))
    assert not failure(actual, expected)


@pytest.mark.parametrize("rows", [1, 3, 64])
@pytest.mark.parametrize(("noise", "limit"), [(1e-5, 1e-3), (0.2, 0.3)])
def test_the_tail_of_a_softmax_is_no_part(rows, noise, limit):
    for _ in range(20):
        logits = rng.standard_normal((rows, 100)) * 3 + 20 * (np.arange(100) == 7)
        assert not failure(softmax(logits + noise * rng.standard_normal(logits.shape)), softmax(logits), limit)


@pytest.mark.parametrize("size", [2, 10, 1000])
@pytest.mark.parametrize(("noise", "limit"), [(2e-6, 1e-3), (5e-3, 5e-2)])
def test_logits_that_are_small_by_chance_pass(size, noise, limit):
    for _ in range(100):
        expected = rng.standard_normal((1, size))
        expected[0, 0] = 3
        assert not failure(expected + noise * rng.standard_normal(size), expected, limit)


def test_dead_channels_may_share_the_error_of_live_ones():
    before = rng.standard_normal((1, 16, 20, 20))
    before[:, 3], before[:, 5] = -0.01, before[:, 5] * 0.01 - 0.02
    actual = np.maximum(before + 0.01 * rng.standard_normal(before.shape), 0)
    assert not failure(actual, np.maximum(before, 0), 5e-2)


def test_a_dead_channel_that_comes_alive_fails():
    expected = head(1) * (np.arange(5) < 4)[:, None]
    assert "[:, 4]" in failure(expected + 0.1 * (expected == 0), expected)


def test_an_int8_source_may_round_to_the_next_step():
    steps = np.concatenate([rng.integers(100, 255, (200, 4)), rng.integers(1, 5, (200, 2))], 1)
    off = steps + rng.integers(-1, 2, steps.shape)
    for scale in np.float32(0.37), np.uint8(1):
        expected = steps.astype(scale.dtype) * scale
        assert not failure(off.astype(scale.dtype) * scale, expected, 5e-2, quantized=True)
        assert failure(expected * (np.arange(6) < 4), expected, 5e-2, quantized=True)


def test_one_scale_for_boxes_and_scores_shows_over_samples_of_any_length():
    meter = ErrorMeter()
    for seed in range(12):
        expected = head(3, 0.1, anchors=1 + seed, seed=seed)
        meter.add(np.rint(expected / 2.5) * 2.5, expected)
    assert meter.whole.rel_l2 < 0.01
    assert (meter.worst().part, meter.worst().rel_l2) == ("[:, 4:7]", pytest.approx(1))


def test_a_meter_counts_nan_as_infinite_and_another_shape_as_lost():
    lost, broken = ErrorMeter(), ErrorMeter()
    lost.add(np.ones(3), np.ones(4))
    broken.add(np.array([np.nan, 1]), np.array([1, 1e-5]))
    assert (lost.worst().rel_l2, broken.worst().rel_l2, ErrorMeter().worst().rel_l2) == (1, np.inf, 0)
