import os
import signal

import numpy as np
import pytest

from mnnconv import InvalidModelError
from mnnconv.frontends.oracles import SourceError
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow import saved
from mnnconv.verification import sources
from mnnconv.verification.sources import worker
from tests.support.commands import save_onnx

X = np.float32([-1, 4])


def test_onnx_is_cut_at_inner_tensors(tmp_path):
    text = "net (float[2] x) => (float[2] y) { a = my.Unknown(x)\n b = Relu(a)\n y = Sqrt(b) }"
    results = sources.run("ONNX", save_onnx(tmp_path / "m.onnx", text), {"a": X}, ["b", "absent"], Selection())
    assert {name: array.tolist() for name, array in results.items()} == {"b": [0, 4]}


def test_onnx_inputs_take_the_declared_dtype(tmp_path):
    path = save_onnx(tmp_path / "m.onnx", "net (double[2] x) => (double[2] y) { y = Neg(x) }")
    assert sources.run("ONNX", path, {"x": X}, ["y"], Selection())["y"].dtype == np.float64


def test_a_framework_fails_in_one_line(tmp_path):
    path = save_onnx(tmp_path / "m.onnx", "net (float[2] x) => (float[2] y) { y = my.Unknown(x) }")
    with pytest.raises(SourceError, match=r"^onnxruntime could not run .*m\.onnx: [^\n]*$"):
        worker.call(sources.run, "ONNX", path, {"x": X}, ["y"], Selection())


def _noisy(framework, path, crashes):
    os.write(1, b"banner")
    os.write(2, b"warning")
    if crashes:
        signal.raise_signal(signal.SIGKILL)
    return framework


def test_a_framework_prints_nothing_and_its_crash_is_an_error(tmp_path, capfd):
    with pytest.raises(SourceError, match=r"LiteRT could not run .*: it crashed \(Killed") as raised:
        worker.call(_noisy, "TFLITE", tmp_path, True)
    assert raised.value.exit_code == 4
    assert worker.call(_noisy, "TFLITE", tmp_path, False) == "TFLITE"
    assert tuple(capfd.readouterr()) == ("", "")


def test_tensorflow_prints_nothing_while_it_loads_a_model(tmp_path, monkeypatch, capfd):
    def serve(path, signature):
        _noisy("TF", path, crashes=False)
        raise InvalidModelError("no model")

    monkeypatch.setattr(saved, "serve", serve)
    with pytest.raises(InvalidModelError, match="no model"):
        saved.read(tmp_path)
    assert tuple(capfd.readouterr()) == ("", "")
