"""Models that magnify rounding, as a vocoder does with the sine of a large phase."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from mnnconv import convert
from mnnconv.verification import oracle
from mnnconv.verification.layers import batches
from tests.frontends.tflite import nets as tflite
from tests.support import randn
from tests.support.commands import mnnconv, save_onnx
from tests.verification.layers import nets

DEPTH = 30


def save_vocoder():
    """onnxruntime's optimiser folds the batch norm into the convolution, which rounds differently."""
    tail = "\n".join(f"m{i} = MatMul(t{i}, v)\n t{i + 1} = Tanh(m{i})" for i in range(DEPTH))
    text = f"""net (float[1,4,8,32] x) => (float[1,4,8,32] t{DEPTH}) {{
        pitch = Conv(x, w)
        normal = BatchNormalization(pitch, gain, shift, shift, gain)
        phase = Mul(normal, turns)
        t0 = Sin(phase)
        {tail}
    }}"""
    weights = {"w": randn(4, 4, 1, 1), "gain": 1 + randn(4) ** 2, "shift": randn(4), "v": randn(32, 32) / 5}
    return convert(save_onnx(Path("net.onnx"), text, turns=np.array(3e5, np.float32), **weights), "net.mnn").path


def test_the_amplifier_is_named_and_no_later_layer():
    result = mnnconv("verify", save_vocoder(), "-a", "net.onnx", "--layers", "--json").json
    first = result["first_divergence"]
    assert (first["node"], first["cause"], first["amplifier"]["op"]) == ("t0", "rounding", "Sin")
    assert first["amplifier"]["input_rel_l2"] < 1e-6
    assert "'t0' (Sin) amplifies" in first["explanation"]
    assert len(result["layers"]) > 2 * DEPTH


def test_the_check_that_is_offered_passes():
    out = mnnconv("verify", save_vocoder(), "-a", "net.onnx", "--layers").out
    assert "convert and verify with --outputName phase." in out
    assert mnnconv("convert", "net.onnx", "-o", "cut.mnn", "--outputName", "phase", "--verify").code == 0


def test_a_long_table_shows_the_rows_that_matter():
    out = mnnconv("verify", save_vocoder(), "-a", "net.onnx", "--layers").out
    rows = [line.split()[-1] for line in out.splitlines() if line.startswith(("ok ", "inherited "))]
    assert rows == ["pitch", "t0", f"t{DEPTH}"]
    assert "These are 3 of 62 layers" in out


def test_a_source_that_disagrees_with_itself_is_named_beside_the_verdict():
    flags = ["-a", "net.onnx", "--junit", "report.xml", "--html", "page.html", "--save-reference", "saved.npz"]
    lines = mnnconv("verify", save_vocoder(), *flags).out.splitlines()
    (found,) = mnnconv("verify", "net.mnn", "--reference", "saved.npz", "--json").json["disagreements"]
    assert (found["variant"], found["rel_l2"] > 1e-3) == ("with its graph optimisation on", True)
    words = f"onnxruntime disagrees with itself on 't{DEPTH}' by a relative L2 of {found['rel_l2']:.2e}"
    verdict = next(number for number, line in enumerate(lines) if line.startswith("FAILED"))
    assert words in lines[verdict + 1]
    assert words in ElementTree.parse("report.xml").find(".//failure").text
    assert Path("page.html").read_text().count(words) == 2  # as a finding, and as printed


@pytest.mark.parametrize(("build", "count"), [(nets.onnx, 1), (nets.litert, 1), (nets.opencv, 0)])
def test_a_source_that_agrees_with_itself_gets_no_note(build, count):
    convert(source := build(Path(), nets.weights()), "net.mnn")
    result = mnnconv("verify", "net.mnn", "-a", source, "--json").json
    assert (len(result["disagreements"]), result["cautions"]) == (count, [])
    assert all(found["rel_l2"] < 1e-5 for found in result["disagreements"])


def test_every_kernel_set_of_litert_is_tried_when_the_file_fails():
    convert(nets.litert(Path(), nets.weights()), "net.mnn")
    result = mnnconv("verify", "net.mnn", "-a", nets.litert(Path(), nets.weights(1)), "--json").json
    assert [found["variant"] for found in result["disagreements"]] == ["without XNNPACK", "with its reference kernels"]
    assert result["cautions"] == []


@pytest.mark.parametrize("build", [nets.onnx, nets.tensorflow, nets.litert, nets.litert_int8, nets.opencv])
def test_batches_of_one_tensor_find_the_same_fault(build, monkeypatch):
    convert(build(Path(), nets.weights()), "net.mnn")
    flags = ["-a", build(Path(), nets.weights(0.3)), "--json", "--reproducer"]
    whole = mnnconv("verify", "net.mnn", *flags, "whole").json
    monkeypatch.setattr(batches, "BATCH_BYTES", 1)
    batched = mnnconv("verify", "net.mnn", *flags, "batched").json
    assert [layer["status"] for layer in batched["layers"]] == [layer["status"] for layer in whole["layers"]]
    assert (batched["first_divergence"]["node"], batched["reproducer"]["fails"]) == ("middle", True)


def test_the_source_goes_on_from_the_few_tensors_that_are_kept(monkeypatch):
    requests, run = [], oracle.Original.run

    def counting(original, names, given):
        requests.append((len(names), len(given)))
        return run(original, names, given)

    monkeypatch.setattr(oracle.Original, "run", counting)
    monkeypatch.setattr(batches, "BATCH_BYTES", 16 * 4 * 8 * 32 * 4)
    result = mnnconv("verify", save_vocoder(), "-a", "net.onnx", "--layers", "--json").json
    assert requests == [(16, 0), (16, 1), (16, 1), (14, 1)]
    assert result["first_divergence"]["node"] == "t0"


def test_the_kernel_sets_of_litert_disagree_after_an_argmax():
    """They round a uint8 convolution differently, and one step decides between nearly equal channels."""
    net, shape = tflite.Net(), (1, 48, 48, 16)
    x = net.add(tflite.fed(np.zeros(shape, np.uint8), name="x", type="uint8", scale=1.0, zero=128))
    w = tflite.T(128 + np.eye(16, dtype=np.uint8).reshape(16, 1, 1, 16), scale=1.0, zero=128)
    bias = tflite.T(np.arange(16, dtype=np.int32), scale=1.0)
    out = tflite.T(name="y", shape=shape, type="uint8", scale=2.7, zero=128)
    y = net.op("CONV_2D", x, w, bias, opts=tflite.options("Conv2D", strideH=1, strideW=1), out=out)
    out = tflite.T(name="best", shape=shape[:3], type="int32")
    best = net.op("ARG_MAX", y, np.array(3, np.int32), opts=tflite.options("ArgMax", outputType=2), out=out)
    source = net.gives(best).save(Path())
    (caution,) = mnnconv("verify", convert(source, "net.mnn").path, "-a", source, "--json").json["cautions"]
    assert caution.startswith("LiteRT disagrees with itself on 'best'")
