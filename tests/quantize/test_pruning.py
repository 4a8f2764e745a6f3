"""Pruning finds what a network can spare, and refitting makes up for it."""

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import CheckError, UnsupportedError, UsageError
from mnnconv.ir import ops
from mnnconv.quantize.pruning import covariance, pruner, regression
from mnnconv.quantize.settings import Pruning
from tests.support import check_file, randn
from tests.support.checks import assert_close
from tests.support.commands import mnnconv as command
from tests.support.commands import save_onnx
from tests.support.layers import attention, conv, dense, graph_of, widths

SHAPE = (1, 8, 6, 6)


def twins(w, bias):
    """The second half of the channels are multiples of the first. Their size says nothing of their worth."""
    half = len(w) // 2
    w[half:], bias[half:] = 3 * w[:half], 3 * bias[:half]


def faint(w, bias):
    w[:, w.shape[1] // 2 :] *= 1e-3


def classifier(x):
    x = conv(x, 16, 3, act=ops.RELU, name="stem")
    x = ops.RELU(x + conv(conv(x, 32, 3, act=ops.RELU, edit=twins, name="inner"), 16, 3, name="outer"))
    return dense(ops.Reduce("max", (2, 3))(x), 10, name="classes")


@pytest.fixture
def prune(tmp_path):
    def pruned(model, shape=SHAPE, **options):
        np.save(tmp_path / "x.npy", randn(40, *(n or 5 for n in shape[1:])))
        graph = graph_of(model, shape)
        return graph, pruner.prune(graph, Pruning(data=tmp_path / "x.npy", threads=1, **options), tmp_path)

    return pruned


def test_repeated_channels_go_first_and_lose_nothing(prune):
    graph, pruned = prune(classifier, flops=0.6)
    report, x = pruned.report, randn(*SHAPE, seed=1)
    assert widths(pruned.graph) == [16, 16, 16, 10]
    assert [(layer.name, layer.channels, layer.kept) for layer in report.layers] == [("inner", 32, 16)]
    assert report.flops_after / report.flops_before == pytest.approx(report.bytes_after / report.bytes_before, abs=0.1)
    check_file(pruned.files[1], {"x": x}, {"y": graph.eval([x])[0]}, tolerance=0.003)


def test_faint_heads_and_hidden_units_go_at_any_length(prune):
    def encoder(x):
        x = ops.LayerNorm(2, 1e-5)(x + attention(x, 4, edit=faint))
        return x + dense(ops.Unary("gelu")(dense(x, 32)), 16, edit=faint)

    graph, pruned = prune(encoder, (None, None, 16), flops=0.54)
    assert widths(pruned.graph) == [24, 16, 16, 16]
    x = randn(3, 9, 16, seed=1)
    check_file(pruned.files[1], {"x": x}, {"y": graph.eval([x])[0]}, tolerance=0.003)


def test_a_small_error_that_the_outputs_magnify_is_avoided(prune):
    def branches(x):
        quiet, loud = (conv(conv(x, 16, 3, act=ops.RELU, name=name), 8) for name in ("quiet", "loud"))
        return conv(ops.Unary("tanh")(quiet * 0.01) + loud, 4, name="last")

    assert [layer.name for layer in prune(branches, flops=0.8, skip=["last"])[1].report.layers] == ["quiet"]


def test_a_very_wide_layer_loses_its_faint_inputs(prune, monkeypatch):
    monkeypatch.setattr(covariance, "_MAX_CORRELATED", 100)
    _, pruned = prune(lambda x: dense(conv(x, 8, 3, act=ops.RELU).reshape(1, -1), 10, edit=faint), flops=0.6)
    assert widths(pruned.graph) == [4, 10]
    assert pruned.report.outputs[0].sqnr_db > 50


def test_refitting_finds_a_lost_channel_in_its_neighbours(prune, monkeypatch):
    def shifted(w, bias):
        """The second half of the channels are the first, moved by a pixel."""
        w[:], bias[:] = 0, 0
        w[:4, :4, 1, 1] = w[4:, :4, 1, 2] = np.eye(4)

    def centre(w, bias):
        w *= np.outer([0, 1, 0], [0, 1, 0])
        w[:, :4], w[:, 4:] = np.sign(w[:, :4]), 0.2 * np.sign(w[:, 4:])

    def model(x):
        return conv(conv(x, 8, 3, act=ops.RELU, edit=shifted), 4, 3, edit=centre)

    assert prune(model, flops=0.6)[1].report.outputs[0].sqnr_db > 50
    monkeypatch.setattr(pruner, "refit", lambda channels, removed, start, runner: start)
    assert prune(model, flops=0.6)[1].report.outputs[0].sqnr_db < 25


@pytest.mark.parametrize("rows", [40, 400])
def test_a_regression_fits_a_signal_and_leaves_noise_alone(rows):
    x, samples, zeros = randn(rows, 3) @ randn(3, 60, seed=1), np.arange(rows), np.zeros((rows, 50), np.float32)
    wanted = x @ randn(60, 50, seed=2) + 1
    w, b = regression.correction(x, zeros, wanted, ops.Clip(), samples)
    assert_close(x @ w + b, wanted, 0.01)
    w, b = regression.correction(x, zeros, randn(rows, 50, seed=3), ops.Clip(), samples)
    assert np.square(x @ w + b).mean() < 0.1
    w, b = regression.correction(x, zeros - 1, -np.abs(wanted), ops.RELU, samples)
    assert not w.any()


def test_a_target_alone_prunes_as_far_as_it_allows(prune):
    careful, bold = (prune(classifier, min_sqnr=decibels)[1].report for decibels in (40, 15))
    assert careful.passed
    assert bold.passed
    assert bold.flops_after < careful.flops_after < 0.62 * careful.flops_before


def test_what_cannot_be_pruned_is_refused(prune):
    with pytest.raises(UnsupportedError, match="nothing to prune"):
        prune(lambda x: conv(ops.Softmax(1)(conv(x, 16)), 4), flops=0.8)
    with pytest.raises(UnsupportedError, match=r"cannot leave less than 0\.23"):
        prune(classifier, flops=0.1, skip=["stem"])
    with pytest.raises(UsageError, match="no layer 'innr'"):
        prune(classifier, flops=0.8, skip=["innr"])
    with pytest.raises(UsageError, match="share below 1"):
        prune(classifier, flops=80)


@pytest.fixture
def files(tmp_path):
    """A network with 16 hidden units twice over, and samples."""
    text = "net (float[N,24] x) => (float[N,10] y) { h = MatMul(x, first) r = Relu(h) y = MatMul(r, second) }"
    np.save(tmp_path / "x.npy", randn(400, 24))
    weights = {"first": np.tile(randn(24, 16, seed=1), 2), "second": randn(32, 10, seed=2)}
    return save_onnx(tmp_path / "net.onnx", text, **weights), tmp_path / "x.npy"


def test_the_command_reports_and_verifies(files, tmp_path):
    source, data = files
    ran = command("prune", source, "--flops", "50%", "--data", data, "--verify", "--html", tmp_path / "page.html")
    assert ran.code == 0, ran
    assert all(words in ran.out for words in ("FLOPs", "(0.50)", "SQNR", "32 -> 16", "Wrote"))
    assert widths(schema.read_graph(tmp_path / "net_pruned.mnn")) == [16, 10]
    assert "Channels kept" in (tmp_path / "page.html").read_text()
    assert command("prune", source, "--data", data).failed(2, "--flops", "--min-sqnr")
    assert command("prune", source, "--flops", 0.5).failed(2, "--data")
    assert command("prune", source, "--flops", 0.5, "--data", data, "--equalize=0").failed(2, "--equalize")
    assert command("prune", source, "--flops", 0.5, "--data", data, "-o", data).code == 2


def test_a_severe_loss_or_a_missed_target_writes_nothing(files, tmp_path):
    (source, data), target = files, tmp_path / "small.mnn"
    ran = command("prune", source, "-o", target, "--flops", 0.15, "--data", data, "--json")
    assert (ran.code, ran.json["output"], ran.json["layers"][0]["kept"]) == (1, None, 4)
    assert "severe loss" in ran.json["failure"]
    with pytest.raises(CheckError, match="short of 99"):
        mnnconv.prune(source, target, flops=0.4, data=data, min_agreement=0.99)
    assert not target.exists()


def test_a_build_prunes_and_then_quantizes(files, tmp_path):
    manifest = tmp_path / "models.toml"
    manifest.write_text('[[model]]\nsource = "net.onnx"\ndata = "x.npy"\nprune = { flops = 0.5 }\nquantize = {}\n')
    (model,) = command("build", manifest, "--json", "-j", 1).json["models"]
    assert (model["status"], model["pruning"]["passed"], model["quantization"]["passed"]) == ("built", True, True)
    assert widths(schema.read_graph(tmp_path / "net.mnn")) == [16, 10]
