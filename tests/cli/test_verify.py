import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from mnnconv import convert
from tests.support import randn
from tests.support.commands import NET, mnnconv, save_net, save_onnx


def verify(*arguments):
    return mnnconv("verify", "net.mnn", *arguments)


def test_a_right_model_passes_in_every_runtime(model, source):
    ran = verify("--against", source, "--stock", "--json")
    assert (ran.code, ran.err, ran.json["compared_with"]) == (0, "", "onnxruntime")
    assert ran.json["inputs"] == [{"name": "image", "shape": [1, 3, 224, 224]}]
    assert [(output["runtime"], output["name"]) for output in ran.json["outputs"]] == [
        (runtime, name) for runtime in ("mnnconv", "stock module", "stock session") for name in ("scores", "features")
    ]
    assert all(output["rel_l2"] < 1e-4 and output["cosine"] > 0.9999 for output in ran.json["outputs"])


def test_other_weights_fail_and_the_limits_move(model):
    other = ["--against", save_net(Path("other.onnx"), seed=1), "--inputShape", "1,3,8,8"]
    ran = verify(*other)
    assert ran.code == 1
    assert "FAILED: 'features': relative L2" in ran.out
    assert verify(*other, "--max-rel-l2", "10").code == 0
    assert "'features': MSE" in verify(*other, "--max-rel-l2", "10", "--max-mse", "1e-5").out


def test_the_seed_decides_the_inputs(model):
    other = ["--against", save_net(Path("other.onnx"), seed=1), "--inputShape", "1,3,8,8"]
    assert verify(*other).out == verify(*other).out != verify(*other, "--seed", "1").out


def test_an_output_that_either_side_lacks_fails(model):
    other = save_net(Path("other.onnx"), rename={"scores": "probabilities"})
    ran = verify("--against", other, "--json")
    assert (ran.code, ran.json["failures"]) == (
        1,
        ["'probabilities': the output is missing from the model", "'scores': the output is missing from the source"],
    )
    assert verify("--against", other, "--outputName", "features").code == 0


def test_a_wrong_shape_fails(model):
    other = save_net(Path("other.onnx"), text=NET.replace("[1,1,1,1]", "[0,0,0,0]"))
    assert "the shape is [1,4,224,224], but should be [1,4,222,222]" in verify("--against", other).out


def test_a_source_with_other_inputs_fails(model):
    assert verify("--against", save_net(Path("other.onnx"), rename={"image": "x"})).failed(1, "input 'x'")


def test_random_inputs_stay_in_the_sources_domain():
    convert(save_onnx(Path("net.onnx"), "net (float[8] x) => (float[8] y) { y = Log(x) }"), "net.mnn")
    assert verify("--against", "net.onnx").code == 0
    ran = verify("--against", "net.onnx", "--range", "-2,-1")
    assert ran.code == 1
    assert "the source itself gives NaN" in ran.out


def test_random_inputs_lift_an_output_above_the_sources_rounding():
    text = "net (float[8] x) => (float[8] y) { a = Mul(x, scale)\n b = Sub(a, shift)\n y = Sigmoid(b) }"
    convert(save_onnx(Path("net.onnx"), text, scale=np.array(0.06, "f"), shift=np.array(14, "f")), "net.mnn")
    ran = verify("--against", "net.onnx", "--save-reference", "net.npz")
    assert (ran.code, ran.err) == (0, "")
    assert np.load("net.npz")["input_0"].max() > 100
    assert "next to zero" in verify("--against", "net.onnx", "--range", "-1,1").err


def test_a_constant_answer_gets_a_note():
    convert(save_onnx(Path("net.onnx"), "net (float[8] x) => (float[8] y) { y = Relu(x) }"), "net.mnn")
    assert "proves little" in verify("--against", "net.onnx", "--range", "-2,-1").err


def test_a_quantized_source_has_the_wider_default():
    text = "net (float[8] x) => (float[8] y) { q = QuantizeLinear(x, s, z)\n y = DequantizeLinear(q, s, z) }"
    convert(save_onnx(Path("net.onnx"), text, s=np.array(0.01, np.float32), z=np.array(0, np.int8)), "net.mnn")
    assert verify("--against", "net.onnx", "--save-reference", "net.npz", "--json").json["tolerance"]["rel_l2"] == 5e-2
    assert verify("--reference", "net.npz", "--json").json["tolerance"]["rel_l2"] == 5e-2


def test_a_saved_reference_needs_no_framework(model, source, monkeypatch):
    np.save("image.npy", randn(2, 3, 5, 7))
    assert verify("--against", source, "--input", "image.npy", "--save-reference", "net.npz").code == 0
    convert(save_net(source, seed=1), "other.mnn")
    convert(source, "fixed.mnn", batch=1)
    source.unlink()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert verify("--reference", "net.npz", "--json").json["inputs"] == [{"name": "image", "shape": [2, 3, 5, 7]}]
    assert verify("--against", "net.npz").code == 0
    assert mnnconv("verify", "other.mnn", "--reference", "net.npz").code == 1
    assert mnnconv("verify", "fixed.mnn", "--reference", "net.npz").failed(1, "the reference has 'image' [2,3,5,7]")


def test_gates_and_junit(model, source):
    flags = ["--against", source, "--inputShape", "1,3,8,8", "--junit", "report.xml"]
    ran = verify(*flags, "--max-size", "1MB", "--max-latency", "0.001us")
    assert ran.code == 1
    report = ElementTree.parse("report.xml").getroot()
    assert (report.get("tests"), report.get("failures")) == ("4", "1")
    assert [case.get("name") for case in report.iter("testcase") if case.find("failure") is not None] == ["latency"]
    source.unlink()
    assert verify(*flags).failed(3, "cannot read net.onnx")
    assert ElementTree.parse("report.xml").getroot().get("errors") == "1"


def test_an_mnn_file_is_a_source_with_or_without_stock(model, source, monkeypatch):
    flags = ["--against", convert(source, "plain.mnn", optimize_level=0).path, "--inputShape", "1,3,8,8", "--json"]
    assert verify(*flags).json["compared_with"] == "stock MNN"
    monkeypatch.setitem(sys.modules, "MNN", None)
    assert verify(*flags).json["compared_with"] == "mnnconv"
    assert verify(*flags, "--stock").failed(2, "pip install", "MNN==")


def test_the_prototxt_is_remembered(shared):
    folder = shared / "models" / "caffe"
    text = (folder / "mtcnn_pnet.prototxt").read_text()
    Path("net.caffemodel").write_bytes((folder / "mtcnn_pnet.caffemodel").read_bytes())
    Path("net.prototxt").write_text(text)
    Path("chosen.prototxt").write_text(text.replace("prob1", "chosen"), "utf-16", newline="\r\n")
    assert mnnconv("convert", "net.caffemodel", "--prototxt", "chosen.prototxt").code == 0
    result = verify("--against", "net.caffemodel", "--json").json
    assert (result["passed"], [output["name"] for output in result["outputs"]]) == (True, ["chosen", "conv4-2"])


def test_a_missing_extra_says_what_to_install(shared, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    ran = mnnconv("convert", shared / "models/caffe/mtcnn_pnet.caffemodel", "-o", "net.mnn", "--verify")
    assert ran.failed(2, "pip install", "opencv-python-headless")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "say what to compare with"),
        (["--stock", "--max-size", "1MB"], "say what to compare with"),
        (["--against", "net.onnx", "--testdir", "data"], "only one of"),
        (["--reference", "net.npz", "--input", "x.npy"], "--input applies only with --against"),
        (["--against", "net.onnx", "--max-rel-l2", "nan"], "not a number"),
        (["--against", "net.onnx", "--backend", "tpu"], "unknown backend"),
    ],
)
def test_wrong_usage(model, flags, words):
    assert verify(*flags).failed(2, words)
