import importlib.util
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.ir import F32, I64, Const, Graph, Type, Value, loop, ops
from mnnconv.stock import server
from mnnconv.stock.client import Stock, StockError
from mnnconv.stock.settings import StockSettings
from tests.support import assert_close, randn, stock
from tests.support.targets import CORES, OLDER_RELEASES

X = randn(2, 3)


def written(path, function, dtype=F32):
    x = Value(Type(dtype, (2, 3)), "x")
    schema.write(Graph([x], {"y": function(x)}), path, source="ONNX")
    return path


def test_a_crash_is_an_error_and_the_next_run_works(tmp_path, capfd):
    good = written(tmp_path / "good.mnn", ops.Softmax(1))
    net = schema.load(good)
    net.oplists[-1].main = None  # stock follows the missing table
    schema.save(net, tmp_path / "bad.mnn")
    with Stock() as runner:
        with pytest.raises(StockError, match="crashed"):
            runner.run(tmp_path / "bad.mnn", {"x": X})
        assert_close(runner.run(good, {"x": X})["y"], ops.Softmax(1).eval(X))
    assert capfd.readouterr() == ("", "")


def test_a_run_that_does_not_end_is_stopped(tmp_path):
    path = written(tmp_path / "m.mnn", lambda x: loop(None, Const(True), [x], lambda i, x: (True, [-x], []))[0])
    with Stock() as runner:
        runner.build()
        runner.timeout = 0.5
        with pytest.raises(StockError, match=r"no answer in 0\.5 s"):
            runner.run(path, {"x": X})


def test_a_file_that_was_replaced_is_loaded_again(tmp_path):
    for factor in (2.0, 3.0):
        path = written(tmp_path / "m.mnn", lambda x, factor=factor: x * factor)
        for api in ("module", "session"):
            assert_close(stock().run(path, {"x": X}, api=api)["y"], X * factor)


def test_bad_files_and_inputs(tmp_path):
    path = written(tmp_path / "m.mnn", lambda x: x + 1, I64)
    with pytest.raises(UsageError, match="does not fit in int32"):
        stock().run(path, {"x": np.full((2, 3), 2**40)})
    with pytest.raises(StockError, match="no value was given for the input 'x'"):
        stock().run(path, {})
    with pytest.raises(InvalidModelError, match="cannot read"):
        stock().run(tmp_path / "absent.mnn", {})
    path.write_bytes(b"<html>" * 20)
    with pytest.raises(StockError, match=r"cannot load the file \([ -~]+\)$"):
        stock().run(path, {})


def test_without_mnn_the_message_says_what_to_install(tmp_path, monkeypatch):
    path = written(tmp_path / "m.mnn", lambda x: -x)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install .*MNN=="):
        Stock().run(path, {"x": X})


@pytest.mark.parametrize("build", [*CORES, *OLDER_RELEASES])
def test_another_python_runs_its_own_build(tmp_path, build):
    path = written(tmp_path / "m.mnn", lambda x: x * 3.0)
    found = stock(build).build()
    assert found.machine == "aarch64" if build in CORES else found.version == build
    for api in ("module", "session"):
        assert_close(stock(build).run(path, {"x": X}, api=api)["y"], X * 3)


@pytest.mark.parametrize("api", ["module", "session"])
def test_low_precision_is_float16(tmp_path, api):
    path = written(tmp_path / "m.mnn", lambda x: x + x)
    result = stock("neoverse-n1", "low").run(path, {"x": X}, api=api)["y"]
    np.testing.assert_array_equal(result, 2 * X.astype(np.float16))


def test_settings_that_the_build_would_ignore_are_refused(tmp_path):
    path = written(tmp_path / "m.mnn", lambda x: -x)
    with pytest.raises(UsageError, match="has no vulkan backend"):
        stock(backend="vulkan").run(path, {"x": X})
    with pytest.raises(UsageError, match="would ignore low precision"):
        stock("cortex-a53", "low").run(path, {"x": X})
    with pytest.raises(UsageError, match="precision is one of high, normal, low"):
        StockSettings(precision="half")


@pytest.mark.parametrize(
    ("python", "message"),
    [
        (("no-such-python",), "is not a program"),
        ((sys.executable, "-I", "-S"), "No module named"),
        (("sh", "-c", "exit 3"), "exited with status 3"),
    ],
)
def test_a_command_that_is_no_python_with_mnn_is_named(python, message):
    with Stock(StockSettings(python=python)) as runner, pytest.raises(UsageError, match=message):
        runner.build()


@pytest.mark.parametrize("banner", ["Loading the environment\\n", "no end of line"])
def test_a_command_may_print_before_it_starts_python(tmp_path, banner):
    python = ("sh", "-c", f'printf "{banner}"; exec "$@"', "sh", sys.executable)
    with Stock(StockSettings(python=python), timeout=60) as runner:
        assert_close(runner.run(written(tmp_path / "m.mnn", lambda x: x + 1.0), {"x": X})["y"], X + 1)


@pytest.mark.parametrize("api", ["module", "session"])
def test_inner_tensors_by_name(tmp_path, api):
    path = written(tmp_path / "m.mnn", lambda x: ops.Softmax(1)(x * 2.0) + 1.0)
    net = schema.load(path)
    (name,) = (net.tensorName[op.outputIndexes[0]] for op in net.oplists if op.type == "Softmax")
    results = stock().run(path, {"x": X}, api=api, outputs=[name, "y"])
    assert_close(results[name], ops.Softmax(1).eval(X * 2))
    assert_close(results["y"], results[name] + 1)
    with pytest.raises(StockError):
        stock().run(path, {"x": X}, api=api, outputs=["absent"])


@pytest.mark.parametrize("api", ["module", "session"])
def test_timing_makes_the_runs_asked_for(tmp_path, api):
    times = stock().time(written(tmp_path / "m.mnn", lambda x: -x), {"x": X}, api=api, runs=4)
    assert len(times.runs) == len(times.processor) == 4
    assert min(times.load, times.first_run, *times.runs) > 0


def test_timed_runs_feed_no_inputs(monkeypatch):
    runner = Mock(server.ModuleRunner)
    monkeypatch.setitem(server._RUNNERS, "module", lambda *_: runner)
    server.measure({}, ("m.mnn", 0, 0), server.packed({"x": X}), "module", warmup=2, runs=3, seconds=0)
    assert [call[0] for call in runner.method_calls] == ["feed", *["compute"] * 6]
