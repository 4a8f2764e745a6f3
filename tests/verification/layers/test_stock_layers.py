import shlex
from pathlib import Path

import numpy as np
import pytest

from mnnconv import convert, schema
from mnnconv.stock.client import Stock, StockError
from mnnconv.verification.layers import batches
from mnnconv.verification.layers import stock as stock_layers
from tests.support import manifest, manifest_inputs, randn, stock, targets
from tests.support.commands import mnnconv, save_onnx
from tests.verification.layers import nets

FEEDS = {"x": randn(1, 12, 12, 12)}


def compared(path, feeds=FEEDS, limit=1e-3, api="module"):
    graph = schema.read(path).graph
    return stock_layers.compare(stock_layers.FailedRun(stock(), api, path, feeds, list(graph.outputs), limit), graph)


@pytest.fixture
def model():
    return convert(nets.onnx(Path(), nets.weights()), "net.mnn").path


@pytest.fixture
def wrong(model):
    """A file that stands in for a stock that computes the middle layer wrongly."""
    Path("other").mkdir()
    return convert(nets.onnx(Path("other"), nets.weights(0.5)), "wrong.mnn").path


@pytest.mark.parametrize("batch_bytes", [1, batches.BATCH_BYTES])
def test_the_layer_that_stock_gets_wrong_is_named(model, wrong, batch_bytes, monkeypatch):
    run = Stock.run
    monkeypatch.setattr(Stock, "run", lambda stock, _, *rest, **options: run(stock, wrong, *rest, **options))
    monkeypatch.setattr(batches, "BATCH_BYTES", batch_bytes)
    ran = mnnconv("verify", model, "-a", "net.onnx", "--layers", "--stock", "--json")
    found = ran.json["stock_layers"]
    assert (ran.code, ran.json["first_divergence"]) == (1, None)
    assert (found["first_divergence"]["node"], found["first_divergence"]["cause"]) == ("middle", "stock")
    assert [layer["node"] for layer in found["layers"] if layer["status"] == "fault"] == ["middle"]


def test_a_fault_that_shows_only_in_merged_ops_is_found(model, wrong, monkeypatch):
    run = Stock.run

    def merging(stock, path, feeds, api, outputs):
        return run(stock, path if "a" in outputs else wrong, feeds, api=api, outputs=outputs)

    monkeypatch.setattr(Stock, "run", merging)
    first = compared(model).first_divergence
    assert (first.layer.node, "merges it" in first.explanation) == ("middle", True)


def test_the_layer_that_crashes_stock_is_found(model, monkeypatch):
    run = Stock.run

    def crashing(stock, path, feeds, api="module", outputs=()):
        if not outputs or {"b", "last"} & set(outputs):
            raise StockError("stock MNN failed: it crashed")
        return run(stock, path, feeds, api=api, outputs=outputs)

    monkeypatch.setattr(Stock, "run", crashing)
    out = mnnconv("verify", model, "-a", "net.onnx", "--layers", "--stock").out
    assert "First divergence in stock MNN: 'middle' (Conv)" in out
    assert "with this one stock MNN failed: it crashed" in out


def test_right_outputs_need_no_search(model):
    ran = mnnconv("verify", model, "-a", "net.onnx", "--layers", "--stock", "--json")
    assert (ran.code, ran.json["stock_layers"]) == (0, None)


def test_an_overflow_on_arm_is_found_behind_a_saturated_mask():
    text = """net (float[4,32] x) => (float[4,32] y) {
        masked = Add(x, mask)
        weights = Softmax(masked)
        large = MatMul(weights, w)
        larger = Mul(large, large)
        y = Log(larger)
    }"""
    mask = np.where(np.arange(32) < 20, 0, -1e9).astype(np.float32)
    convert(save_onnx(Path("net.onnx"), text, mask=mask, w=2000 + randn(32, 32)), "net.mnn", optimize_level=0)
    assert mnnconv("verify", "net.mnn", "-a", "net.onnx", "--save-reference", "saved.npz").code == 0
    target = ["--stock-python", shlex.join(targets.settings("neoverse-n1").python), "--stock-precision", "low"]
    ran = mnnconv("verify", "net.mnn", "--reference", "saved.npz", "--layers", "--stock", *target, "--json")
    first = ran.json["stock_layers"]["first_divergence"]
    assert (ran.code, first["node"], "float16 ends at 65504" in first["explanation"]) == (1, "larger", True)


@pytest.mark.parametrize("name", ["tflite/vww_int8.tflite", "tflite/blazeface_fp16.tflite", "onnx/silero_vad.onnx"])
def test_no_layer_of_a_real_model_is_blamed(shared, name):
    entry = next(case.values[0] for case in manifest() if case.values[0]["file"] == shared / "models" / name)
    found = compared(
        convert(entry["file"], "net.mnn").path, manifest_inputs(entry), 0.05 if entry["quantized"] else 1e-3
    )
    assert (found.passed, found.first_divergence) == (True, None)
    assert len(found.layers) > 8
