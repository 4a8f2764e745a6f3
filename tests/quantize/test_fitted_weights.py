"""Weight-only compression that equalises, corrects biases and compensates, and that fits a size."""

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import CheckError, UsageError
from mnnconv.ir import F32, Const, Graph, named, ops
from tests.support import check_file, commands, placeholders, randn
from tests.support.int8 import conv

PLAIN = {"equalize": False, "bias_correction": False, "compensate": False}
ROWS = {"x": randn(16, 64)}


def dense(x, weights, bias=0.0, act=None):
    return ops.Dense(act=act)(x, weights.astype(F32), np.full(len(weights), bias, F32))


def saved(folder, feeds, network):
    (x,) = placeholders(feeds)
    schema.write(Graph([x], {"y": network(x)}), folder / "m.mnn", source="ONNX")
    return folder / "m.mnn"


def error_of(source, feeds, **options):
    small = mnnconv.convert(source, source.with_name("small.mnn"), min_sqnr=0, **options).path
    exact, actual = (mnnconv.Session(path).run(feeds)["y"] for path in (source, small))
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def test_biases_are_corrected_without_data(tmp_path):
    source = saved(tmp_path, ROWS, lambda x: dense(dense(x, randn(64, 64) / 16, 5, ops.RELU6), randn(32, 64, seed=1)))
    assert error_of(source, ROWS, weight_quant_bits=4) < error_of(source, ROWS, weight_quant_bits=4, **PLAIN) / 3


def test_uneven_channels_are_equalised_without_data(tmp_path):
    gains = np.geomspace(1 / 30, 30, 64)

    def network(x):
        y = ops.Dense(act=ops.RELU)(x, (randn(64, 64) / 40 * gains[:, None]).astype(F32), gains.astype(F32) / 2)
        return dense(y, randn(32, 64, seed=1) / gains)

    source = saved(tmp_path, ROWS, network)
    assert error_of(source, ROWS, weight_quant_bits=6, equalize=False) > 4 * error_of(source, ROWS, weight_quant_bits=6)
    check_file(tmp_path / "small.mnn", ROWS, mnnconv.Session(source).run(ROWS), 0.05)


def test_a_wrong_guess_of_the_input_range_does_no_harm(tmp_path):
    """The inputs are far smaller than any that synthetic samples have."""
    faint = {"x": ROWS["x"] * np.float32(1e-4)}
    source = saved(tmp_path, ROWS, lambda x: dense(dense(x, randn(64, 64), act=ops.RELU), randn(32, 64, seed=1)))
    assert error_of(source, faint, weight_quant_bits=8) < 1.5 * error_of(source, faint, weight_quant_bits=8, **PLAIN)


def test_nothing_is_fitted_to_random_tokens(tmp_path):
    ids = {"x": np.arange(8, dtype=np.int32)}
    source = saved(tmp_path, ids, lambda x: dense(ops.Gather(0)(Const(randn(50, 64) + 1), x), randn(32, 64)))
    assert error_of(source, ids, weight_quant_bits=4) == error_of(source, ids, weight_quant_bits=4, **PLAIN) > 0


@pytest.mark.parametrize(
    ("groups", "options", "magnitude"),
    [
        (1, {}, 1),
        (1, {"weight_quant_asymmetric": False}, 1),
        (1, {"weight_quant_block": 16}, 1e-8),
        (1, {"weight_quant_block": 16, "weight_quant_asymmetric": False}, 1),
        (4, {"hqq": True}, 1),
        (160, {}, 1),
    ],
    ids=str,
)
def test_data_steer_the_rounding(tmp_path, groups, options, magnitude):
    """An ungrouped row has 1,440 weights, which makes two spans."""
    images = np.einsum("nk,kc->nc", randn(41, 6), randn(6, 160, seed=1))[:, None, :, None, None]
    images = images + 0.05 * randn(41, 1, 160, 12, 12, seed=2)
    np.save(tmp_path / "data.npy", images[1:])
    feeds, weights = {"x": images[0]}, Const(randn(160 if groups > 4 else 8, 160 // groups, 3, 3) * F32.type(magnitude))
    layer = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)), groups=groups)
    source = saved(tmp_path, feeds, lambda x: layer(x, weights, np.zeros(weights.shape[0], F32)))
    options = {"weight_quant_bits": 4, "data": tmp_path / "data.npy", **options}
    nearest = error_of(source, feeds, **options, compensate=False)
    assert error_of(source, feeds, **options) < 0.5 * nearest
    check_file(tmp_path / "small.mnn", feeds, mnnconv.Session(tmp_path / "small.mnn").run(feeds))


def test_a_large_model_is_fitted_in_stages_alike(tmp_path, monkeypatch):
    feeds = {"x": randn(1, 3, 12, 12)}
    source = saved(tmp_path, feeds, lambda x: conv(conv(conv(x, 16, act=ops.RELU6), 16, act=ops.RELU6), 8))
    whole = error_of(source, feeds, weight_quant_bits=5)
    monkeypatch.setattr("mnnconv.quantize.staged_runs._WEIGHTS_IN_A_STAGE", 1)
    assert error_of(source, feeds, weight_quant_bits=5) == pytest.approx(whole, rel=0.1)


@pytest.fixture
def uneven(tmp_path):
    """Two layers of one size, of which the second hardly matters."""

    def network(x):
        with named("loud"):
            loud = dense(x, randn(256, 64))
        with named("quiet"):
            return loud + dense(ops.Unary("tanh")(x), randn(256, 64, seed=1) / 10)

    return saved(tmp_path, ROWS, network)


@pytest.mark.parametrize("limit", [22_000, 30_000, 60_000])
def test_bits_are_chosen_to_fit_a_size(uneven, tmp_path, limit):
    conversion = mnnconv.convert(uneven, tmp_path / "small.mnn", weight_quant_bits="auto", max_size=limit)
    report = conversion.compression
    bits = {layer.name: layer.bits for layer in report.layers}
    assert 0.75 * limit < conversion.path.stat().st_size <= limit
    assert bits["loud"] > bits["quiet"]
    assert report.error < 0.8 * report.error_as_asked
    check_file(conversion.path, ROWS, mnnconv.Session(uneven).run(ROWS), 2 * report.error)


def test_a_model_that_fits_loses_nothing(uneven, tmp_path):
    conversion = mnnconv.convert(uneven, tmp_path / "small.mnn", weight_quant_bits="auto", max_size="1MB")
    assert conversion.compression.layers == ()


def test_a_size_that_cannot_be_met(uneven, tmp_path):
    small = tmp_path / "small.mnn"
    with pytest.raises(UsageError, match="--max-size"):
        mnnconv.convert(uneven, small, weight_quant_bits="auto")
    with pytest.raises(CheckError, match="size"):
        mnnconv.convert(uneven, small, weight_quant_bits="auto", max_size=5000, min_sqnr=0)
    with pytest.raises(CheckError, match="SQNR"):
        mnnconv.convert(uneven, small, weight_quant_bits="auto", max_size=22_000, min_sqnr=40)
    for options in {}, {"weight_quant_bits": 8}:  # these stay gates
        with pytest.raises(CheckError, match="size"):
            mnnconv.convert(uneven, small, max_size=30_000, **options)
    assert not small.exists()


def test_further_bits_stop_at_the_size(tmp_path):
    def network(x):
        return dense(ops.Unary("tanh")(dense(x, randn(1024, 64) / 8)), randn(8, 1024)) / 1000 + dense(x, randn(8, 64))

    source, small = saved(tmp_path, ROWS, network), tmp_path / "small.mnn"
    asked = mnnconv.convert(source, small, weight_quant_bits=4, min_sqnr=0)
    limit = asked.size + 150
    assert mnnconv.convert(source, small, weight_quant_bits=4).size > limit
    held = mnnconv.convert(source, small, weight_quant_bits=4, max_size=limit)
    assert held.size <= limit
    assert held.compression.error < asked.compression.error


def test_the_command_and_toml_fit_a_size(uneven, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = commands.mnnconv("convert", uneven, "-o", "a.mnn", "--weightQuantBits", "auto", "--max-size", "30kB")
    assert "Widths to fit 30" in ran.out
    entry = 'source = "m.mnn"\noutput = "b.mnn"\nweight_quant_bits = "auto"\nmax_size = "30kB"\nverify = false\n'
    (tmp_path / "models.toml").write_text(f"[[model]]\n{entry}")
    assert commands.mnnconv("build", "models.toml").code == 0
    assert (tmp_path / "a.mnn").read_bytes() == (tmp_path / "b.mnn").read_bytes()
