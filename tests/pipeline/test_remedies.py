"""A refusal names the flags that get the model through, and they work as they are written."""

import re
import shlex

import pytest

import mnnconv
from mnnconv.errors import Problem, UnsupportedError
from tests.frontends.tflite.nets import Net, T, x
from tests.support import commands, randn
from tests.support.caffe import layer, write


def follow(source, folder, sizes=""):
    """The flags of the first remedy, after a conversion with them has succeeded."""
    refused = commands.mnnconv("convert", source, "-o", folder / "m.mnn")
    assert refused.code == 4, refused
    flags = re.search(r"(?:such as|the app, use) (--[^;\n]*)", refused.err)[1]
    converted = commands.mnnconv("convert", source, "-o", folder / "m.mnn", *shlex.split(flags.replace("SIZES", sizes)))
    assert converted.code == 0, converted
    return flags


def chain(*ops):
    return " ".join(f"t{i + 1} = {op}(t{i})" for i, op in enumerate(ops))


@pytest.mark.parametrize(
    ("ops", "flags"),
    [
        (["Relu", "Tanh", "Exp", "Mystery", "Neg"], "--outputName t3"),
        (["Mystery", "Tanh", "Exp", "Relu", "Neg"], "--inputName t1 --inputShape t1:SIZES"),
        (["Mystery", "Tanh", "Exp", "Relu", "Riddle"], "--inputName t1 --outputName t4 --inputShape t1:SIZES"),
    ],
)
def test_a_cut_of_an_onnx_model(ops, flags, tmp_path):
    source = commands.save_onnx(tmp_path / "m.onnx", f"g (float[2] t0) => (float[2] t5) {{ {chain(*ops)} }}")
    assert follow(source, tmp_path, "2") == flags


def test_fixed_sizes(tmp_path):
    source = commands.save_onnx(tmp_path / "m.onnx", "g (float[b,n,n] x) => (float[b] y) { y = Det(x) }")
    assert follow(source, tmp_path) == "--inputShape x:1,8,8"


def test_nothing_is_offered_that_does_not_work(tmp_path):
    source = commands.save_onnx(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Mystery(x) }")
    with pytest.raises(UnsupportedError) as caught:
        mnnconv.convert(source, tmp_path / "m.mnn")
    assert caught.value.remedies == ()


def test_a_cut_of_a_tflite_model(tmp_path):
    net = Net()
    features = net.op("Frontend", x(1, 8, name="audio"), out=T(shape=(1, 4), name="log mel"))
    y = net.op("TANH", net.op("EXP", net.op("NEG", features)), out=T(name="scores"))
    source = net.gives(net.op("Decoder", y)).save(tmp_path)
    assert follow(source, tmp_path) == "--inputName 'log mel' --outputName scores"


def test_a_cut_of_a_caffe_model(tmp_path):
    text = layer("Python", tops="a") + layer("ReLU", "", "a", "b") + layer("TanH", "", "b", "c")
    text += layer("Sigmoid", "", "c", "d") + layer("Python", "", "d", "y")
    source = write(tmp_path, text, {"x": randn(1, 4)}, {})[0].with_suffix(".prototxt")
    source.with_suffix(".caffemodel").unlink()
    assert follow(source, tmp_path, "1,4") == "--inputName a --outputName d --inputShape a:SIZES"


def test_a_refusal_lists_a_few_nodes_for_each_op():
    problems = [Problem("op Mystery is not supported", f"{'scope/' * 50}m{i}") for i in range(40)]
    problems += [Problem(f"Pool: a window of {i} is not supported", f"p{i}") for i in range(40)]
    lines = str(UnsupportedError(problems)).splitlines()
    assert len(lines) == 5
    assert lines[1].endswith("/m2' and 37 more)")
    assert len(lines[1]) < 320
    assert lines[4].endswith("(node 'p2'); and 37 more like it")
