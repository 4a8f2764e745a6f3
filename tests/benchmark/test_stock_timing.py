import importlib.util
import sys

import pytest

import mnnconv
from mnnconv.benchmark.stock_timing import benchmark_in_stock, stock_latency
from mnnconv.stock.settings import StockSettings
from tests.support import randn
from tests.support.commands import mnnconv as command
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


def test_the_command_says_what_ran_the_file(model, tmp_path):
    flags = ["--stock-python", sys.executable, "--threads", "2", "-n", "3", "--inputShape", "x:5,8"]
    found = command("bench", model, *flags, "--json", "--html", tmp_path / "page.html").json
    assert (found["stock"]["version"], found["stock"]["precision"]) == ("3.6.1", "high")
    assert (found["backend"], found["threads"], found["runs"], found["inputs"][0]["shape"]) == ("cpu", 2, 3, [5, 8])
    assert "Median latency" in (tmp_path / "page.html").read_text()


def test_the_latency_gate_holds_for_stock(model):
    ran = command("bench", model, "--stock", "-n", "3", "--max-latency", "0.00001ms")
    assert (ran.code, "stock MNN 3.6.1" in ran.out) == (1, True)
    assert mnnconv.bench(model, stock=True, runs=3, max_latency="10s").stock.version == "3.6.1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--profile"], "--profile is for mnnconv's runtime"),
        (["--backend", "opencl"], "--backend is for mnnconv's runtime"),
        (["--inputShape", "x:1-4,8"], "give one shape"),
        (["--stock-backend", "vulkan", "--threads", "2"], "does not apply to stock's vulkan backend"),
        (["--stock-backend", "vulkan"], "has no vulkan backend"),
    ],
)
def test_what_stock_cannot_honour_is_refused(model, flags, message):
    ran = command("bench", model, "--stock", *flags)
    assert ran.code == 2
    assert message in " ".join(ran.err.split())
