"""A job that quantizes is verified on its held-back samples."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mnnconv
from mnnconv import passes
from mnnconv.ir import Graph
from mnnconv.quantize import quantizer
from tests.support import commands, randn

NET = """net (float[1,3,8,8] image) => (float[1,16] y) {
    a = Conv(image, w1)
    b = Relu(a)
    c = Conv(b, w2)
    d = GlobalMaxPool(c)
    e = Flatten(d)
    y = MatMul(e, w3)
}"""
WEIGHTS = {"w1": randn(16, 3, 3, 3), "w2": randn(16, 16, 1, 1) / 4, "w3": randn(16, 16) / 4}
INT8 = {"quantize": {"data": "data.npy"}, "verify": True}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """The data lie far outside the range of random inputs, on which the int8 model is therefore wrong."""
    monkeypatch.chdir(tmp_path)
    commands.save_onnx(Path("net.onnx"), NET, **WEIGHTS)
    np.save("data.npy", 300 * randn(30, 3, 8, 8))


def failure(**options):
    with pytest.raises(mnnconv.CheckError) as raised:
        mnnconv.convert("net.onnx", "failed.mnn", **options)
    assert not Path("failed.mnn").exists()
    return raised.value.report


def test_a_right_model_passes_in_every_runtime():
    (report,) = mnnconv.convert("net.onnx", "net.mnn", stock=True, save_reference="net.npz", **INT8).checks
    assert (report.origin, report.samples, report.tolerance.rel_l2) == ("onnxruntime", 6, 0.2)
    assert [run.runtime for run in report.runs] == ["mnnconv", "stock module", "stock session"]
    assert report.worst_rel_l2 < 0.05
    assert np.abs(np.load("net.npz")["input_0"]).max() > 300
    assert mnnconv.convert("net.onnx", "net.mnn", reference="net.npz", **INT8).checks[0].tolerance.rel_l2 == 0.2


def test_the_users_own_inputs_and_limit_stand():
    assert failure(range=(-1, 1), **INT8).samples == 0
    assert failure(max_rel_l2=1e-4, **INT8).tolerance.rel_l2 == 1e-4


def scaled(graph, factor):
    return Graph(graph.inputs, {name: y * factor for name, y in graph.outputs.items()})


def test_a_fault_before_quantization_fails(monkeypatch):
    """The quantizer cannot see it, as it compares with the faulty float graph."""
    optimize = passes.optimize
    monkeypatch.setattr(passes, "optimize", lambda graph, **options: scaled(optimize(graph, **options), 1.25))
    assert failure(**INT8).worst_rel_l2 == pytest.approx(0.25, abs=0.03)


def test_a_ruined_model_fails_whatever_loss_was_measured(monkeypatch):
    quantize = quantizer.quantize

    def ruined(*arguments):
        result = quantize(*arguments)
        outputs = tuple(replace(output, rel_l2=0.7) for output in result.report.outputs)
        return replace(result, graph=scaled(result.graph, 0.3), report=replace(result.report, outputs=outputs))

    monkeypatch.setattr(quantizer, "quantize", ruined)
    assert failure(**INT8).tolerance.rel_l2 == 0.5


def test_one_lossy_output_does_not_loosen_the_others(monkeypatch):
    commands.save_onnx(Path("net.onnx"), NET.replace("16] y", "16] y, float[1,16] e"), **WEIGHTS)
    quantize = quantizer.quantize

    def with_a_loss_in_y(*arguments):
        result = quantize(*arguments)
        y, e = result.report.outputs
        report = replace(result.report, outputs=(replace(y, rel_l2=0.3), e))
        return replace(result, graph=scaled(result.graph, 0.7), report=report)

    monkeypatch.setattr(quantizer, "quantize", with_a_loss_in_y)
    assert [(output.name, output.passed) for output in failure(**INT8).runs[0].outputs] == [("y", True), ("e", False)]


def test_a_few_changed_labels_pass():
    head = NET.replace("float[1,16] y", "int64[1,1,6,6] y").split("    d = ")[0]
    commands.save_onnx(Path("net.onnx"), head + "y = ArgMax <axis = 1> (c) }", w1=WEIGHTS["w1"], w2=WEIGHTS["w2"])
    converted = mnnconv.convert("net.onnx", "net.mnn", **INT8, compensate=False)
    assert 0.9 < converted.quantization.outputs[0].agreement < 1
    assert converted.checks[0].passed


def test_an_image_takes_the_preprocessing_of_the_data():
    Path("photos").mkdir()
    for i in range(12):
        Image.fromarray(np.random.default_rng(i).integers(0, 256, (8, 8, 3), np.uint8)).save(f"photos/{i}.png")
    common = {"verify": True, "image": "photos/0.png", "save_reference": "net.npz"}
    mnnconv.convert("net.onnx", "a.mnn", quantize={"data": "photos", "mean": 127.5, "std": 127.5}, **common)
    assert 0.9 < np.abs(np.load("net.npz")["input_0"]).max() <= 1
    mnnconv.convert("net.onnx", "b.mnn", quantize={"data": "photos"}, mean=127.5, std=127.5, **common)
    assert Path("a.mnn").read_bytes() == Path("b.mnn").read_bytes()


def test_the_quantize_command_verifies():
    flags = ["quantize", "net.onnx", "-o", "net.mnn", "--data", "data.npy", "--verify", "--quiet"]
    ran = commands.mnnconv(*flags, "--max-size", "100", "--junit", "report.xml", "--json")
    assert ran.failed(1, "net.mnn was not written")
    assert (ran.json["passed"], ran.json["output"], ran.json["checks"][0]["samples"]) == (False, None, 6)
    assert "<failure" in Path("report.xml").read_text()
    assert not Path("net.mnn").exists()
    assert "Compared with onnxruntime on 6 samples of image [1,3,8,8]" in commands.mnnconv(*flags).out


def test_compressed_weights_are_checked_on_the_data():
    (report,) = mnnconv.convert("net.onnx", "net.mnn", weight_quant_bits=8, data="data.npy", verify=True).checks
    assert (report.samples, report.tolerance.rel_l2) == (20, 5e-2)
