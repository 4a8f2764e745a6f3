import importlib.util

import pytest

import mnnconv
from mnnconv.benchmark.stock_timing import benchmark_in_stock, stock_latency
from mnnconv.stock.settings import StockSettings
from tests.support import randn
from tests.support.commands import save_onnx

INPUTS = {"x": randn(2, 8)}


@pytest.fixture
def model(tmp_path):
    source = save_onnx(tmp_path / "net.onnx", "net (float[N,8] x) => (float[N,8] y) { y = Tanh(x) }")
    return mnnconv.convert(source, tmp_path / "net.mnn").path


def test_it_times_exactly_the_runs_that_are_asked_for(model):
    result = benchmark_in_stock(model, INPUTS, StockSettings(), runs=7, warmup=0)
    assert (result.latency.runs, result.input_shapes, result.stock.version) == (7, {"x": (2, 8)}, "3.6.1")
    assert 0 < result.latency.fastest <= result.latency.median <= result.latency.p99


def test_there_is_no_latency_without_the_package(model, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert stock_latency(model, INPUTS) is None
