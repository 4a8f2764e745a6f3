import numpy as np
import pytest

from mnnconv.data.natural import Distortion, natural_samples, picture
from mnnconv.errors import UsageError
from mnnconv.ir import F32, I64, U8, Const, Graph, Type, Value, build, ops
from mnnconv.runtime.executor import Executor
from tests.support import randn
from tests.support.int8 import conv


def feeds(inputs, output, count=1):
    make = natural_samples(Graph(inputs, {"y": output}), lambda graph: Executor(graph, []))
    samples = [make(seed, Distortion()) for seed in range(count)]
    return [sample.read() for sample in samples]


def test_a_picture_has_the_spectrum_of_a_photograph():
    """Power falls as the square of the frequency, so each octave holds about as much. In noise it would quadruple."""
    pixels = picture(3, 128, 128, np.random.default_rng(0))
    assert 0 <= pixels.min() < pixels.max() <= 1
    assert np.corrcoef(pixels.reshape(3, -1)).min() > 0.7
    power = np.abs(np.fft.fft2(pixels.mean(0))) ** 2
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(128, 1 / 128)] * 2))
    octaves = [power[(low <= frequency) & (frequency < 2 * low)].sum() for low in (2, 4, 8, 16)]
    assert max(octaves) < 4 * min(octaves)


@pytest.mark.parametrize(("mean", "std", "low", "high"), [(0, 1, -1, 1), (127, 128, 0, 255), (0, 128, -120, 135)])
def test_the_range_suits_the_first_layer(mean, std, low, high):
    x = Value(Type(F32, (1, 3, 32, 32)), "x")
    ((array,),) = feeds([x], conv((x - mean) / std, 16, w=Const(randn(16, 3, 3, 3) / 5)))
    assert low <= array.min() < low + (high - low) / 4 < high - (high - low) / 4 < array.max() <= high


def test_pixels_of_eight_bits_are_pictures_too_and_samples_repeat():
    x = Value(Type(U8, (1, 32, 32, 3)), "x")
    first, second = feeds([x], x.astype(F32), 2)
    assert np.abs(np.diff(first[0].astype(int), axis=2)).mean() < 30  # it is 85 for noise
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(feeds([x], x.astype(F32))[0], first)


def test_a_decoder_gets_tokens_and_an_empty_cache():
    ids, mask, positions = (Value(Type(I64, (None, None)), name) for name in ("ids", "attention_mask", "position_ids"))
    past = Value(Type(F32, (None, 2, None, 4)), "past_key_values.0.key")
    keys = build.concat([past, ops.Gather(0)(randn(3000, 2, 4), ids).transpose((0, 2, 1, 3))], 2)
    ((tokens, ones, places, cache),) = feeds([ids, mask, positions, past], keys * mask.astype(F32).unsqueeze(1, 3))
    assert cache.shape == (1, 2, 0, 4)
    assert tokens.min() >= 99
    assert np.median(tokens) < 1000 < tokens.max() < 3000
    assert ones.all()
    np.testing.assert_array_equal(places[0], np.arange(tokens.shape[1]))


def test_a_setting_that_decides_a_size_is_not_guessed():
    x, zoom = Value(Type(F32, (4,)), "x"), Value(Type(F32, ()), "zoom")
    with pytest.raises(UsageError, match="'zoom' is a setting"):
        feeds([x, zoom], ops.Tile()(x, (1 / zoom).astype(I64).reshape(1)))
