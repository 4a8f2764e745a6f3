"""Files that are built to exhaust time or memory are refused, with the limit that they pass."""

import os

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.ir import Const, constant, limits, ops
from tests.frontends.onnx.models import Fixed, parse, saved, single
from tests.frontends.tflite import nets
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


def test_a_padded_copy_is_limited_too(convert):
    """The tensors are tiny, but the taps of the window lie more than 2³¹ cells apart."""
    window = {"dilations": [50_000] * 2, "pads": [25_000] * 4}
    model, feeds = single("Conv", randn(1, 1, 1, 1), Fixed(randn(2, 1, 2, 2)), **window)
    with pytest.raises(UnsupportedError, match="2,147,483,647 elements"):
        mnnconv.Session(convert(model)).run(feeds)


def test_resizing_reads_no_cell_beyond_a_long_axis():
    size = (1 << 24) + 4
    cells, _ = ops.Resize("linear", "align_corners").taps(size, 2)
    assert cells.max() == size - 1


@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_the_weights_of_an_mnn_file_are_a_plain_file_in_its_folder(tmp_path, kind):
    path, weights = tmp_path / "models" / "m.mnn", tmp_path / "models" / "m.mnn.weight"
    with saved(single("MatMul", randn(1, 64), Fixed(randn(64, 64)))[0]) as source:
        mnnconv.convert(source, path, external_weights=True)
    moved = weights.rename(tmp_path / "elsewhere")
    if kind == "link":
        weights.symlink_to(moved)
    else:
        os.mkfifo(weights)
    with pytest.raises(InvalidModelError, match=r"outside the model's folder|not beside the model"):
        mnnconv.Session(path)


def test_a_cycle_in_a_tensorflow_graph_is_refused(tmp_path):
    nodes = {"a": "b", "b": "a", "y": "b"}
    text = "".join(f'node {{ name: "{name}" op: "Relu" input: "{source}" }}' for name, source in nodes.items())
    (tmp_path / "cycle.pbtxt").write_text(text)
    with pytest.raises(InvalidModelError, match="depends on itself"):
        mnnconv.convert(tmp_path / "cycle.pbtxt", tmp_path / "model.mnn")


@pytest.mark.parametrize(
    ("count", "error", "reason"), [(1 << 20, UnsupportedError, "limit is 65,536"), (9, InvalidModelError, "more axes")]
)
def test_a_list_of_axes_is_limited(tmp_path, count, error, reason):
    """TensorFlow repeats the last number of a short list, so the file is tiny."""
    axes = f"dtype: DT_INT32 tensor_shape {{ dim {{ size: {count} }} }} int_val: 0"
    (tmp_path / "model.pbtxt").write_text(
        'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'
        f'node {{ name: "axes" op: "Const" attr {{ key: "value" value {{ tensor {{ {axes} }} }} }} }}'
        'node { name: "y" op: "ReverseV2" input: "x" input: "axes" }'
    )
    with pytest.raises(error, match=reason):
        mnnconv.convert(tmp_path / "model.pbtxt", tmp_path / "model.mnn", shapes={"x": (2, 3)})


def test_a_cycle_in_a_tflite_graph_is_refused():
    net = nets.Net()
    net.gives(net.op("ABS", net.op("ABS", nets.x(2))))
    net.graph.operators[0].inputs = net.graph.outputs
    with pytest.raises(InvalidModelError, match="nothing gives a value"):
        net.load()


def test_a_cycle_in_an_mnn_file_is_refused(convert):
    path = convert(parse("g (float[2] x) => (y) { a = Sin(x) y = Cos(a) }"))
    net = schema.load(path)
    net.oplists[1].inputIndexes = net.oplists[2].outputIndexes
    schema.save(net, path)
    with pytest.raises(InvalidModelError, match="before it is computed"):
        mnnconv.Session(path)


def test_a_constant_that_keeps_doubling_stops_folding_and_is_not_computed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED", 1000)
    x = Const(np.zeros(1, np.float32))
    for _ in range(30):
        x = ops.Concat(0)(x, x)
    assert not isinstance(x, Const)
    with pytest.raises(UnsupportedError, match="a constant of 1,073,741,824 elements"):
        constant(x)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [("MelWeightMatrix", [1 << 15, 1 << 15, 8000, 0.0, 4000.0]), ("Col2Im", [randn(1, 4, 1), [200, 200], [200, 200]])],
)
def test_a_table_that_a_translation_builds_is_limited(convert, op, inputs):
    with pytest.raises(UnsupportedError, match="computing a constant"):
        convert(single(op, *inputs)[0])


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
