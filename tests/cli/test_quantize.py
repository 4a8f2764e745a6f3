import json

import numpy as np
import pytest
from PIL import Image

from mnnconv import cli, schema
from mnnconv.errors import UsageError
from mnnconv.quantize import stock_config
from mnnconv.quantize.settings import Images, Quantization
from tests.support import randn
from tests.support.commands import _ran, mnnconv, save_onnx, save_testdir

NET = """net (float[1,3,H,W] image) => (float[1,5] scores) {
    [first] a = Conv <pads = [1,1,1,1]> (image, w1)
    b = Relu(a)
    [second] c = Conv(b, w2)
    d = GlobalMaxPool(c)
    e = Flatten(d)
    [last] f = MatMul(e, w3)
    scores = Softmax(f)
}"""
PICTURES = ("--size", "8x8", "--mean", "127.5", "--std", "127.5")


@pytest.fixture
def model(tmp_path):
    return save_onnx(tmp_path / "net.onnx", NET, w1=randn(8, 3, 3, 3) / 5, w2=randn(8, 8, 1, 1) / 3, w3=randn(8, 5))


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for i in range(20):
        Image.fromarray(np.random.default_rng(i).integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{i}.png")
    return folder


def mnnquant(*arguments):
    return _ran(cli.mnnquant, arguments)


def test_one_command(model, photos, tmp_path):
    (photos / "notes.txt").write_text("stray")
    ran = mnnconv("quantize", model, "--data", photos, *PICTURES)
    assert ran.code == 0
    assert all(word in ran.out for word in ("size", "agreement", "worst layers", "second", "net_int8.mnn"))
    assert "in stock MNN" in ran.out
    assert "skipped 1 stray" in ran.err
    assert schema.load(tmp_path / "net_int8.mnn").extraTensorDescribe


def test_data_that_would_hide_the_damage_write_nothing(model, photos, tmp_path):
    assert mnnconv("quantize", model, "--data", photos, "--size", "8x8").failed(2, "--mean 0 --std 1")
    for photo in photos.iterdir():
        Image.new("RGB", (8, 8)).save(photo)
    assert mnnconv("quantize", model, "--data", photos, *PICTURES, "--min-agreement", "0.95").failed(2, "constant")
    assert not (tmp_path / "net_int8.mnn").exists()


def test_json(model, photos, tmp_path):
    out = tmp_path / "out.mnn"
    found = mnnconv("quantize", model, "-o", out, "--data", photos, *PICTURES, "--skip", "first", "--json").json
    assert (found["passed"], found["int8_bytes"]) == (True, out.stat().st_size)
    assert min(found["stock_float_seconds"], found["stock_int8_seconds"]) > 0
    assert [(layer["name"], layer["mode"]) for layer in found["layers"]] == [
        ("first", "float"),
        ("second", "int8"),
        ("last", "weights"),
    ]
    assert found["outputs"][0]["cosine"] > 0.99


def test_a_missed_target_exits_1_and_keeps_the_old_file(model, photos, tmp_path):
    (out := tmp_path / "out.mnn").write_text("old")
    junit = tmp_path / "report.xml"
    ran = mnnconv("quantize", model, "-o", out, "--data", photos, *PICTURES, "--min-sqnr", 150, "--junit", junit)
    assert ran.failed(1, "short of 150 dB", "was not written")
    assert out.read_text() == "old"
    assert "<failure" in junit.read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--min-agreement", "95"], "such as 0.95"),
        (["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"], "multiply both by 255"),
        (["--std", "2", "--scale", "1/255"], "not both"),
        (["--scale", "1/0"], "divides by zero"),
        (["--method", "best"], "percentile"),
        (["--mean", "127"], "--size"),
    ],
)
def test_wrong_usage(model, photos, flags, words):
    assert mnnconv("quantize", model, "--data", photos, *flags).failed(2, words)


def test_the_float_model_is_never_replaced(model, photos, tmp_path):
    assert mnnconv("convert", model).code == 0
    plain = tmp_path / "net.mnn"
    assert mnnconv("quantize", plain, "-o", plain, "--data", photos).failed(2, "would replace")


def test_mnnquant_with_images_and_with_sequences(model, photos, tmp_path):
    mnnconv("convert", model)
    (tmp_path / "sequences").mkdir()
    for i in range(3):
        save_testdir(tmp_path / "sequences" / f"input_{i}", {"image": randn(1, 3, 4 + i, 5)}, {})
    images = {"path": "photos/", "width": 8, "height": 8, "normal": [0.01] * 3, "feature_quantize_method": "KL"}
    for i, config in enumerate([images, {"path": "sequences", "input_type": "sequence"}]):
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
        ran = mnnquant(tmp_path / "net.mnn", tmp_path / f"{i}.mnn", tmp_path / "config.json")
        assert (ran.code, ran.out.splitlines()[-1]) == (0, "Quantize model done!")
        assert schema.load(tmp_path / f"{i}.mnn").extraTensorDescribe


@pytest.mark.parametrize(
    ("config", "advice"),
    [({"mean": [0]}, 'for --size give "height" and "width"'), ({"width": 8, "height": 8}, 'for --mean give "mean"')],
)
def test_mnnquant_names_the_keys_that_are_missing(model, photos, tmp_path, config, advice):
    (tmp_path / "config.json").write_text(json.dumps({"path": "photos", **config}))
    assert mnnquant(model, tmp_path / "int8.mnn", tmp_path / "config.json").failed(2, advice)


def read(folder, **config):
    (folder / "config.json").write_text(json.dumps({"path": str(folder), **config}))
    return stock_config.read(folder / "config.json")


def test_stocks_configuration(tmp_path, caplog):
    assert read(tmp_path, feature_clamp_value=127) == Quantization(data=tmp_path, images=Images(format="bgr"))
    settings = read(
        tmp_path,
        format="GRAY",
        mean=[1, 2, 3],
        normal=[0.5],
        width=9,
        height=9,
        inputs=[{"name": "x", "shape": [1, 1, 6, 7]}],
        center_crop_w=0.5,
        used_image_num=3,
        feature_quantize_method="ADMM",
        weight_quantize_method="MAX_ABS",
        feature_clamp_value=100,
        quant_bits=6,
        skip_quant_op_names=["a"],
        used_images=2,
    )
    images = Images(mean=(1,), scale=(0.5,), format="grey", size=(6, 7), crop=(1, 0.5))
    limits = {"weight_limit": 31, "activation_limit": 100}
    assert settings == Quantization(data=tmp_path, images=images, samples=3, compensate=False, skip=("a",), **limits)
    assert "'used_images' is unknown" in caplog.text


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"path": ""}, "needs a"),
        ({"width": "224"}, "width needs a whole number"),
        ({"mean": 127}, "mean needs a list"),
        ({"feature_quantize_method": "MSE"}, "KL, ADMM, EMA"),
        ({"quant_bits": 1}, "2 to 8"),
    ],
)
def test_a_bad_configuration(tmp_path, config, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, **config)
