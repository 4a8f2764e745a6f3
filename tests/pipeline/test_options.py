"""The command line, `models.toml` and Python take the same options."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mnnconv
from mnnconv.pipeline import manifest
from mnnconv.pipeline.job import run
from mnnconv.pipeline.options.tasks import ConvertOptions, QuantizeOptions
from tests.support import commands, randn

NET = """net (float[N,3,8,8] image) => (float[N,32] scores, float[N,32,8,8] features) {
    [first] a = Conv <pads = [1,1,1,1]> (image, w1)
    b = Relu(a)
    [second] features = Conv(b, w2)
    c = GlobalAveragePool(features)
    d = Flatten(c)
    [last] scores = MatMul(d, w3)
}"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {"w1": randn(32, 3, 3, 3) / 5, "w2": randn(32, 32, 1, 1) / 6, "w3": randn(32, 32) / 6}
    commands.save_onnx(Path("net.onnx"), NET, **weights)
    Path("photos").mkdir()
    for i in range(12):
        Image.fromarray(np.random.default_rng(i).integers(0, 256, (8, 8, 3), np.uint8)).save(f"photos/{i}.png")


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def job_from_toml(**keys):
    Path("models.toml").write_text(f"model = [{toml({'source': 'net.onnx', 'output': 'toml.mnn', **keys})}]")
    return manifest.load(Path("models.toml"))["toml"]


def contents(stem):
    return [path.read_bytes() for path in sorted(Path().glob(f"{stem}.mnn*"))]


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--fp16", {"fp16": True}),
        ("--weightQuantBits 8 --weightQuantAsymmetric 0", {"weight_quant_bits": 8, "weight_quant_asymmetric": False}),
        (
            "--weightQuantBits 7 --weightQuantBlock 16 --hqq",
            {"weight_quant_bits": 7, "weight_quant_block": 16, "hqq": True},
        ),
        ("--inputName b --outputName features,c", {"input_name": "b", "output_name": ["features", "c"]}),
        ("--inputShape image:2,3,8,8", {"input_shape": {"image": [2, 3, 8, 8]}}),
        ("--batch 3 --saveStaticModel", {"batch": 3, "save_static_model": True}),
        ("--keepInputFormat=0 --optimizeLevel 0", {"keep_input_format": False, "optimize_level": 0}),
        ("--bizCode a --authCode b", {"biz_code": "a", "auth_code": "b"}),
        ("--saveExternalData", {"save_external_data": True}),
    ],
)
def test_the_same_options_give_the_same_bytes(flags, keys):
    assert commands.mnnconv("convert", "net.onnx", "-o", "flags.mnn", *flags.split()).code == 0
    assert run(job_from_toml(verify=False, **keys)).passed
    mnnconv.convert("net.onnx", "python.mnn", **keys)
    mnnconv.convert("net.onnx", "plain.mnn")
    assert contents("flags") == contents("toml") == contents("python") != contents("plain")


def test_the_same_int8_options_give_the_same_bytes():
    flags = "--data photos --mean 127.5 --std 60,64,68 --crop 0.75 --equalize 0 --method minmax --skip last --batch 1"
    table = {"data": "photos", "mean": 127.5, "std": [60, 64, 68], "crop": 0.75, "equalize": False}
    table |= {"method": "minmax", "skip": ["last"]}
    assert commands.mnnconv("quantize", "net.onnx", "-o", "flags.mnn", *flags.split()).code == 0
    assert run(job_from_toml(verify=False, batch=1, quantize=table)).passed
    mnnconv.convert("net.onnx", "table.mnn", batch=1, quantize=table)
    mnnconv.quantize_model("net.onnx", "python.mnn", batch=1, **table)
    mnnconv.quantize_model("net.onnx", "other.mnn", batch=1, **table | {"std": 64})
    assert contents("flags") == contents("toml") == contents("table") == contents("python") != contents("other")


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--image photos/0.png --std 255", {"image": "photos/0.png", "std": 255}),
        ("--max-size 1000kB --max-latency 0.02s", {"max_size": "1MB", "max_latency": 20}),
        ("--backend opencl --no-fallback -t 2", {"backend": "opencl", "fallback": False, "threads": 2}),
        ("--stock-precision low --stock-memory low", {"stock_precision": "low", "stock_memory": "low"}),
        ("--simulate-float16 --range 0,255", {"simulate_float16": True, "range": [0, 255]}),
        ("--targetVersion 3.2", {"target_version": "3.2"}),
        ("--fp16 --data photos --mean 0 --min-sqnr 30", {"fp16": True, "data": "photos", "mean": 0, "min_sqnr": 30}),
    ],
)
def test_the_same_options_make_the_same_job(monkeypatch, flags, keys):
    jobs = []

    def intercept(job, _):
        jobs.append(job)
        raise mnnconv.UsageError("not run")

    monkeypatch.setattr("mnnconv.pipeline.job.run", intercept)
    commands.mnnconv("convert", "net.onnx", "-o", "toml.mnn", "--verify", *flags.split())
    from_python = ConvertOptions(verify=True, **keys).job(Path("net.onnx"), Path("toml.mnn"))
    assert jobs == [from_python]
    assert from_python == job_from_toml(**keys) != job_from_toml()


def test_pythons_own_keywords_are_synonyms():
    documented = {"inputs": ["b"], "outputs": ["c"], "shapes": {"b": (1, 32, None, -1)}, "external_weights": True}
    keys = {"input_name": "b", "output_name": "c", "input_shape": "b:1,32,?,?", "save_external_data": True}
    assert ConvertOptions(**documented).stated == ConvertOptions(**keys).stated
    with pytest.raises(mnnconv.UsageError, match="another name for input_name"):
        ConvertOptions(inputs="a", input_name="b")


def test_a_stated_default_is_told_from_none():
    assert (QuantizeOptions(mean=0, std=1).mean, QuantizeOptions().mean) == ((0,), None)


def test_numpys_values_are_taken():
    options = QuantizeOptions(
        mean=np.array([[1], [2], [3]]), batch=np.int64(2), fp16=np.True_, shapes={"x": np.ones(2, int)}
    )
    assert options.stated == {"mean": (1, 2, 3), "batch": 2, "fp16": True, "input_shape": {"x": (1, 1)}}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"fp16": "no"}, "fp16: it must be true or false"),
        ({"batch": 1.5}, "batch: it must be an integer"),
        ({"batch": True}, "batch: it must be an integer"),
        ({"prototxt": 3}, "prototxt: it must be a path"),
        ({"quantize": {"dta": "photos"}}, "quantize: unknown key 'dta'; did you mean 'data'"),
        ({"quantize": True}, "quantize: it must be a table"),
        ({"max_size": "large"}, "max_size: 'large' is not a size"),
        ({"mean": 127.5}, "mean applies only to an image"),
    ],
)
def test_a_wrong_value_names_its_key(keys, words):
    with pytest.raises(mnnconv.UsageError, match=words):
        mnnconv.convert("net.onnx", "net.mnn", **keys)
    with pytest.raises(mnnconv.UsageError, match=words):
        job_from_toml(**keys)


def test_an_unknown_keyword_suggests_the_nearest():
    with pytest.raises(TypeError, match="did you mean 'fp16'"):
        mnnconv.convert("net.onnx", "net.mnn", fp_16=True)


def test_verify_and_bench_are_functions_whatever_was_imported():
    script = """
import importlib, inspect, pkgutil, mnnconv
for module in pkgutil.iter_modules(mnnconv.__path__):
    importlib.import_module(f"mnnconv.{module.name}")
assert inspect.isfunction(mnnconv.verify) and inspect.isfunction(mnnconv.bench)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
