import numpy as np
import pytest

from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite.oracle import run
from tests.frontends.tflite.nets import Net, T, options, x
from tests.support import assert_close, randn


@pytest.fixture
def path(tmp_path):
    """y = exp(left) - right, where a = [left, right]"""
    net, half = Net(), {"shape": (1, 2)}
    halves = [T(name="left", **half), T(name="right", **half)]
    left, right = net.op("SPLIT", 1, x(1, 4, name="a"), opts=options("Split", numSplits=2), out=halves)
    grown = net.op("EXP", left, out=T(name="grown", **half))
    return net.gives(net.op("SUB", grown, right, opts=options("Sub"), out=T(name="y", **half))).save(tmp_path)


def test_inputs_are_resized(path):
    a = randn(3, 4)
    assert_close(run(path, {"a": a}, ["y"], Selection())["y"], np.exp(a[:, :2]) - a[:, 2:])


def test_inner_tensors_as_outputs(path):
    a = randn(1, 4)
    results = run(path, {"a": a}, ["grown", "absent", "right"], Selection())
    assert list(results) == ["grown", "right"]
    assert_close(results["grown"], np.exp(a[:, :2]))
    assert_close(results["right"], a[:, 2:])


def test_inner_tensor_as_input_is_not_overwritten(path):
    a, left = randn(1, 4), randn(1, 2)
    results = run(path, {"left": left, "a": a}, ["y"], Selection(inputs=["left"]))
    assert_close(results["y"], np.exp(left) - a[:, 2:])
