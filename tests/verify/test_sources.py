import os

import numpy as np
import pytest

from mnnconv.frontends.selection import Selection
from mnnconv.verify import sources
from mnnconv.verify.sources import onnx as onnx_source
from tests.support.commands import save_onnx

X = np.float32([-1, 4])


def test_onnx_is_cut_at_inner_tensors(tmp_path):
    text = "net (float[2] x) => (float[2] y) { a = my.Unknown(x)\n b = Relu(a)\n y = Sqrt(b) }"
    results = sources.run("ONNX", save_onnx(tmp_path / "m.onnx", text), {"a": X}, ["b", "absent"], Selection())
    assert {name: array.tolist() for name, array in results.items()} == {"b": [0, 4]}


def test_onnx_inputs_take_the_declared_dtype(tmp_path):
    path = save_onnx(tmp_path / "m.onnx", "net (double[2] x) => (double[2] y) { y = Neg(x) }")
    assert sources.run("ONNX", path, {"x": X}, ["y"], Selection())["y"].dtype == np.float64


def test_a_framework_prints_nothing_and_fails_in_one_line(tmp_path, monkeypatch, capfd):
    def noisy(*_):
        os.write(1, b"banner")
        os.write(2, b"warning")
        raise RuntimeError("first\n  second")

    monkeypatch.setattr(onnx_source, "run", noisy)
    with pytest.raises(sources.SourceError, match=r"onnxruntime could not run .*: first second$"):
        sources.run("ONNX", tmp_path, {}, [], Selection())
    assert tuple(capfd.readouterr()) == ("", "")
