import importlib.util

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.ir import F32, I64, Const, Graph, Type, Value, loop, ops
from mnnconv.stock.client import Stock, StockError
from tests.support import assert_close, randn, stock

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
    with Stock(timeout=0.5) as runner, pytest.raises(StockError, match=r"no answer in 0\.5 s"):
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
    with pytest.raises(UsageError, match="pip install MNN"):
        Stock().run(path, {"x": X})
