"""Files that are built to exhaust time or memory are refused, with the limit that they pass."""

import numpy as np
import pytest

import mnnconv
from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.ir import Const, constant, limits, ops
from tests.frontends.onnx.models import parse, saved, single
from tests.support import randn


@pytest.fixture
def convert(tmp_path):
    def convert(model):
        with saved(model) as path:
            return mnnconv.convert(path, tmp_path / "model.mnn").path

    return convert


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (float[65536,65536] x) => (y) { y = Relu(x) }", "2,147,483,647 elements"),
        ("g (float[0,99999999999] x) => (y) { y = Relu(x) }", "2,147,483,647 elements"),
        ("g (float[1] x) => (y) <int64[2] s = {65536, 65536}> { y = Expand(x, s) }", "2,147,483,647 elements"),
        (f"g (float{[1] * 33} x) => (y) {{ y = Relu(x) }}", "33 axes"),
    ],
)
def test_a_tensor_is_limited_in_size_and_rank(convert, text, reason):
    with pytest.raises(UnsupportedError, match=reason):
        convert(parse(text))


def test_a_size_that_an_input_gives_is_limited_too(convert):
    session = mnnconv.Session(convert(parse("g (int64[2] s) => (y) { y = ConstantOfShape(s) }")))
    with pytest.raises(UnsupportedError, match="2,147,483,647 elements"):
        session.run({"s": [65536, 65536]})


def test_a_constant_that_keeps_doubling_stops_folding_and_is_not_computed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED", 1000)
    x = Const(np.zeros(1, np.float32))
    for _ in range(30):
        x = ops.Concat(0)(x, x)
    assert not isinstance(x, Const)
    with pytest.raises(UnsupportedError, match="a constant of 1,073,741,824 elements"):
        constant(x)


def test_functions_that_each_call_the_next_twice_are_refused(convert, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EXTRA_OPS", 1000)
    head = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    calls = [f"{head} f{i} (a) => (c) {{ b = local.f{i + 1}(a) c = local.f{i + 1}(b) }}" for i in range(40)]
    text = ["g (float[2] x) => (y) { y = local.f0(x) }", *calls, f"{head} f40 (a) => (b) {{ b = Identity(a) }}"]
    with pytest.raises(InvalidModelError, match="expands to over 1,000 ops"):
        convert(parse("\n".join(text)))


def test_a_loop_that_never_ends_is_stopped(convert, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ITERATIONS", 50)
    body = "b (int64 i, bool go, float[2] v) => (bool on, float[2] w) { on = Identity(go) w = Sin(v) }"
    path = convert(parse(f'g (float[2] x, bool c) => (y) {{ y = Loop<body = {body}>("", c, x) }}'))
    with pytest.raises(UnsupportedError, match="has not ended after 50 iterations"):
        mnnconv.Session(path).run({"x": randn(2), "c": True})


@pytest.mark.parametrize("index", [4, -9, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize(("op", "more"), [("Gather", ()), ("GatherND", ()), ("ScatterND", (randn(1, 3),))])
def test_an_index_that_an_input_gives_is_checked(convert, op, more, index):
    model, feeds = single(op, randn(4, 3), np.array([[index]]), *more)
    with pytest.raises(UsageError, match=r"out of (range|bounds)"):
        mnnconv.Session(convert(model)).run(feeds)
