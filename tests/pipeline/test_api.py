import inspect
from pathlib import Path

import numpy as np
import pytest

import mnnconv
from tests.support import randn
from tests.support.commands import save_net

SMALL = {"input_shape": [1, 3, 8, 8]}


@pytest.fixture(autouse=True)
def _converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mnnconv.convert(save_net(Path("net.onnx")), "net.mnn")


def test_verify_returns_the_figures():
    report = mnnconv.verify("net.mnn", "net.onnx", save_reference="net.npz", **SMALL)
    assert (report.passed, report.origin, report.input_shapes) == (True, "onnxruntime", {"image": (1, 3, 8, 8)})
    assert report.worst_rel_l2 < 1e-5
    for keywords in {"source": "net.onnx", **SMALL}, {"against": "net.onnx", **SMALL}, {"reference": "net.npz"}:
        assert mnnconv.verify("net.mnn", **keywords).runs == report.runs


def test_a_wrong_model_raises_with_its_report():
    with pytest.raises(mnnconv.CheckError, match=r"'features'.*relative L2") as raised:
        mnnconv.verify("net.mnn", save_net(Path("other.onnx"), seed=1), **SMALL)
    assert raised.value.report.worst_rel_l2 > 0.1


def test_verify_needs_something_to_compare_with():
    with pytest.raises(mnnconv.UsageError, match="say what to compare with"):
        mnnconv.verify("net.mnn")
    with pytest.raises(mnnconv.InvalidModelError, match="convert"):
        mnnconv.verify("net.onnx", "net.onnx")


def test_convert_checks_before_it_replaces_the_target():
    before = Path("net.mnn").read_bytes()
    with pytest.raises(mnnconv.CheckError, match="size"):
        mnnconv.convert("net.onnx", "net.mnn", biz_code="new", max_size=100)
    assert Path("net.mnn").read_bytes() == before
    converted = mnnconv.convert("net.onnx", "net.mnn", verify=True, **SMALL)
    assert (converted.size, converted.checks[0].passed) == (Path("net.mnn").stat().st_size, True)


def test_bench():
    result = mnnconv.bench("net.mnn", runs=4, profile=True, **SMALL)
    assert (result.latency.runs, result.input_shapes) == (4, {"image": (1, 3, 8, 8)})
    assert 0 < result.latency.fastest <= result.latency.median
    assert result.steps
    with pytest.raises(mnnconv.CheckError, match="latency"):
        mnnconv.bench("net.mnn", runs=1, max_latency="0.001us", **SMALL)


def test_the_signature_lists_the_options():
    parameters = inspect.signature(mnnconv.convert).parameters
    assert list(parameters)[:2] == ["source", "target"]
    assert {"fp16", "weight_quant_bits", "outputs", "output_name"} <= parameters.keys()


def test_an_input_may_be_an_array():
    image = randn(2, 3, 5, 7)
    mnnconv.verify("net.mnn", "net.onnx", input={"image": image}, save_reference="net.npz")
    assert np.array_equal(np.load("net.npz")["input_0"], image)
    assert mnnconv.bench("net.mnn", input=image, runs=1).input_shapes == {"image": (2, 3, 5, 7)}
