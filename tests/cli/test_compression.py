"""What `convert` and `build` say of a lossy conversion, and when they refuse one."""

from pathlib import Path

import numpy as np
import pytest

import mnnconv as api
from mnnconv import image
from tests.support import randn
from tests.support.commands import mnnconv, mnnconvert, save_dense, save_onnx

PICTURES = ("--mean", "127.5", "--std", "127.5")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mobilenet(shared):
    return shared / "images/classifier/mobilenet_v1_0.25_224.tflite"


@pytest.fixture
def deep():
    """Twelve layers, which two bits ruin however a few more are spent."""
    layers = "\n".join(f"[layer{i}] x{i + 1} = MatMul(x{i}, w{i})" for i in range(12))
    weights = {f"w{i}": randn(128, 128, seed=i) ** 3 / 44 for i in range(12)}
    return save_onnx(Path("deep.onnx"), f"deep (float[2,128] x0) => (float[2,128] x12) {{ {layers} }}", **weights)


def test_eight_bits_no_longer_ruin_mobilenet(mobilenet, shared):
    ran = mnnconvert("-f", "TFLITE", "--modelFile", mobilenet, "--MNNModel", "m.mnn", "--weightQuantBits", 8)
    assert ran.code == 0
    assert "Loss on 12 synthetic samples" in ran.out
    assert "of 28 got more bits" in ran.out
    assert Path("m.mnn").stat().st_size < 0.32 * mobilenet.stat().st_size
    sessions = [api.Session(path) for path in ("m.mnn", api.convert(mobilenet, "float.mnn").path)]
    same = []
    for file in sorted((shared / "images/calibration").iterdir()):
        pixels = image.transform(image.read(file), mean=127.5, scale=1 / 127.5, layout="nhwc")
        same.append(len({next(iter(session.run({"input": pixels}).values())).argmax() for session in sessions}) == 1)
    assert np.mean(same) >= 0.93  # it is 0.83 with 8 bits in every layer


def test_the_loss_on_the_users_images(mobilenet, shared):
    data = ("--data", shared / "images/calibration")
    arguments = ("convert", mobilenet, "-o", "m.mnn", "--weightQuantBits", 4, "--min-sqnr", 0, *data)
    assert mnnconv(*arguments).failed(2, "--mean")
    report = mnnconv(*arguments, *PICTURES, "--json").json["compression"]
    assert (report["samples"], report["synthetic"]) == (50, False)
    assert {layer["bits"] for layer in report["layers"]} == {4}
    assert report["outputs"][0]["agreement"] < 0.7
    assert report["error"] == report["judged"][0]["rel_l2"] > 0.3


def test_a_severe_loss_exits_1_and_keeps_the_old_file(deep):
    Path("deep.mnn").write_bytes(old := api.convert(deep, "float.mnn").path.read_bytes())
    assert mnnconv("convert", deep, "--weightQuantBits", 2).failed(
        1, "deep.mnn was not written", "severe", "--min-sqnr"
    )
    result = mnnconv("convert", deep, "--weightQuantBits", 2, "--json", "--junit", "out.xml").json
    assert (result["passed"], result["output"], result["compression"]["passed"]) == (False, None, False)
    assert "severe loss" in Path("out.xml").read_text()
    assert Path("deep.mnn").read_bytes() == old


@pytest.mark.parametrize("limit", ["--min-sqnr 0", "--min-sqnr 12", "--verify --tolerance 5"])
def test_a_limit_of_the_users_lets_it_pass(deep, limit):
    assert mnnconv("convert", deep, "--weightQuantBits", 2, *limit.split()).code == 0
    assert Path("deep.mnn").exists()


def test_build(deep):
    save_dense(Path("plain.onnx"))
    np.save("rows.npy", randn(12, 2, 128))
    models = '[[model]]\nsource = "plain.onnx"\n[[model]]\nsource = "deep.onnx"\nweight_quant_bits = 2'
    Path("models.toml").write_text(f'[defaults]\nverify = false\ndata = "rows.npy"\n{models}')
    plain, ruined = mnnconv("build", "models.toml", "--json", "--jobs", 1).json["models"]
    assert (plain["status"], ruined["status"]) == ("built", "failed")
    assert "severe loss" in ruined["failures"][0]
    assert not ruined["compression"]["synthetic"]


@pytest.mark.parametrize(
    ("flags", "words"), [("--min-sqnr 20", "none are asked for"), ("--fp16 --min-agreement 0.9", "--data")]
)
def test_limits_that_cannot_apply(flags, words):
    assert mnnconv("convert", save_dense(Path("net.onnx")), *flags.split()).failed(2, words)
