import numpy as np
import pytest

from mnnconv.ir import F32
from mnnconv.ir.packed import fits_float16
from mnnconv.quantize.bit_allocation import Choice, fit_to_size
from mnnconv.quantize.block_rounding import compensated_blocks, expected_error
from mnnconv.quantize.moments import Factors, Moments, balancing_scales
from mnnconv.quantize.rounding import to_blocks
from mnnconv.quantize.weight_formats import Format
from tests.support import randn

INPUTS = 320
ONES = np.ones(INPUTS, F32)
WEIGHTS = randn(48, INPUTS, seed=1)


def correlated(count, seed):
    return randn(count, 24, seed=seed) @ randn(24, INPUTS) / F32.type(2) + randn(count, INPUTS, seed=seed + 1)


def moments_of(rows):
    moments = Moments(rows.shape[1])
    for part in np.array_split(rows, 3):
        moments.add(part)
    return moments.estimate()


def error(actual, rows):
    return np.square(rows @ (actual - WEIGHTS).T).mean()


def nearest(block, bits):
    return to_blocks(WEIGHTS, (1, block), bits, asymmetric=True).floats()


def test_the_factors_give_the_moments_back_and_keep_blocks_together():
    moments = moments_of(correlated(2000, 2) * np.exp(randn(INPUTS)))
    factors = Factors.of(moments, 64)
    order, roots = factors.order, np.sqrt(moments.diagonal()[factors.order])
    difference = factors.lower * factors.pivots @ factors.lower.T - moments[np.ix_(order, order)]
    assert np.abs(difference / np.outer(roots, roots)).max() < 2e-3
    assert not np.ptp(order.reshape(-1, 64) // 64, axis=1).any()


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (4, 64), (4, INPUTS), (8, 64), (3, 32)])
def test_compensation_beats_nearest_rounding_on_other_inputs(bits, block):
    packed = compensated_blocks(WEIGHTS, Factors.of(moments_of(correlated(4000, 2)), block), bits, ONES)
    assert (packed.integers.min(), packed.integers.max()) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert fits_float16(packed.scale)
    assert fits_float16(packed.offset)
    others = correlated(1000, 4)
    assert error(packed.floats(), others) < 0.5 * error(nearest(block, bits), others)


def test_searched_grids_gain_where_there_is_nothing_to_compensate():
    identity = np.eye(INPUTS, dtype=F32)
    factors = Factors.of(identity, 64)
    plain = error(nearest(64, 4), identity)
    searched = error(compensated_blocks(WEIGHTS, factors, 4, ONES).floats(), identity)
    assert searched < 0.88 * plain
    assert expected_error(WEIGHTS, factors, 4, 64) == pytest.approx(searched * INPUTS, rel=0.1)


def test_balancing_gives_strong_inputs_finer_steps():
    rows = randn(4000, INPUTS, seed=2) * np.where(np.arange(INPUTS) % 8, 1, 30).astype(F32)
    moments = moments_of(rows)

    def left(scales):
        factors = Factors.of(moments / np.outer(scales, scales), 64)
        return error(compensated_blocks(WEIGHTS, factors, 4, scales).floats() / scales, rows)

    assert left(balancing_scales(moments.diagonal()[None], np.square(WEIGHTS).mean(0)[None])) < 0.85 * left(ONES)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [np.zeros((8, INPUTS), F32), np.ones((8, INPUTS), F32), correlated(3, 2)])
def test_degenerate_weights_and_inputs(rows, bits):
    weights = np.stack([0 * ONES, 0.75 * ONES, 1e-4 * WEIGHTS[0], 1e4 * WEIGHTS[1]])
    restored = compensated_blocks(weights, Factors.of(moments_of(rows), 64), bits, ONES).floats()
    assert (np.abs(restored - weights).max(1) <= 1e-7 + 8 / 2**bits * np.abs(weights).max(1)).all()


def test_bytes_go_where_they_remove_the_most_noise():
    def choices(size, noise):
        return [Choice(Format(4), size, noise), Choice(Format(8), 2 * size, noise / 256)]

    tensors = {"large": choices(1000, 30), "touchy": choices(10, 20), "middling": choices(100, 10)}

    def widened(limit, min_yield):
        return {name for name, format in fit_to_size(tensors, limit, min_yield).items() if format.bits == 8}

    assert widened(1000, 0) == set()
    assert widened(1219, 0) == {"touchy"}
    assert widened(1220, 0) == {"touchy", "middling"}
    assert widened(9999, 0) == set(tensors)
    assert widened(9999, 3) == {"touchy"}
