"""Real models, cuts, and what is said of files that cannot be converted."""

import contextlib

import numpy as np
import pytest

from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.frontends import tflite
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite.oracle import run
from tests.frontends.tflite.nets import TANH, Net, T, fed, options, single, x
from tests.frontends.tflite.test_control import counting_loop
from tests.frontends.tflite.test_storage import sparse
from tests.support import check_model, manifest, manifest_inputs, randn


@pytest.mark.parametrize("entry", manifest("TFLITE"))
def test_real_model(entry):
    inputs = manifest_inputs(entry)
    expected = run(entry["file"], inputs, entry["outputs"], Selection())
    check_model(entry["file"], inputs, expected, 5e-2 if entry["quantized"] else 1e-3)


def test_real_classifier(shared):
    path, inputs = shared / "images/classifier/mobilenet_v1_0.25_224.tflite", {"input": np.tanh(randn(1, 224, 224, 3))}
    check_model(path, inputs, run(path, inputs, list(tflite.load(path, Selection()).outputs), Selection()), 1e-3)


def test_at_least_a_hundred_builtins():
    assert sum(name.isupper() for name in tflite.supported_ops()) >= 100


def chain():
    net = Net()
    first = net.op("Mystery", x(1, 4, name="a"), out=T(shape=(1, 4), name="features"))
    total = net.op(
        "ADD", first, x(1, 4, name="b"), opts=options("Add"), out=T(shape=(1, 4), signature=(-1, 4), name="total")
    )
    return net.gives(net.op("EXP", total, out=T(name="y")))


def test_cut_leaves_out_what_it_does_not_need():
    graph = chain().load(inputs=["features"], outputs=["total"], shapes={"features": (3, 4)})
    assert [(x.name, x.shape) for x in graph.inputs] == [("features", (3, 4)), ("b", (1, 4))]
    assert {name: y.shape for name, y in graph.outputs.items()} == {"total": (3, 4)}
    assert [x.shape for x in chain().load(inputs=["total"], batch=5).inputs] == [(5, 4)]


def test_wrong_names():
    with pytest.raises(UsageError, match="did you mean 'features'"):
        chain().load(outputs=["feature"])
    with pytest.raises(UsageError, match="a shape was given for 'total'"):
        chain().load(shapes={"total": (1, 4)})


def test_tensors_without_a_name_of_their_own_get_one():
    net = single("ADD", x(2, name="same"), x(2, name="same"), opts=options("Add"))
    net.graph.tensors[2].name = None
    graph = net.load()
    assert [*(x.name for x in graph.inputs), *graph.outputs] == ["same", "same_1", "tensor_2"]


def test_everything_unsupported_is_listed_at_once():
    net = Net()
    text = net.op("FlexAsString", x(2, 2), out=T(type="string", name="text"))
    hashed = net.op("HASHTABLE_FIND", text, out=T(shape=(2, 2), name="hashed"))
    total = net.op(
        "ADD", hashed, 1.0, opts=options("Add", fusedActivationFunction=TANH), out=T(shape=(2, 2), name="sum")
    )
    moved = net.op("TRANSPOSE", total, fed([1, 0]), out=T(name="moved"))
    with pytest.raises(UnsupportedError) as raised:
        net.gives(moved, net.op("CAST", total, out=T(type="uint32", name="wide"))).load()
    assert {problem.node for problem in raised.value.problems} == {"text", "hashed", "sum", "moved", "wide"}
    assert "convert the TensorFlow model instead" in str(raised.value)


def test_field_of_a_newer_schema_is_not_dropped():
    opts = options("FullyConnected", quantSpec=[1, 2])
    with pytest.raises(UnsupportedError, match="FULLY_CONNECTED: attribute 'field 5'"):
        single("FULLY_CONNECTED", x(1, 2), randn(3, 2), None, opts=opts).load()
    with pytest.raises(UnsupportedError, match="weights in a separate file"):
        single("EXP", T(shape=(2,), extra={"externalBuffer": 1})).load()


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (single("ADD", x(2, 3), randn(4), opts=options("Add")), r"node 't2' \(ADD\): .* do not broadcast"),
        (single("EXP", T(randn(2), shape=(1 << 30, 8))), "has 2 of its 8589934592 elements"),
        (single("EXP", T(shape=(2,))), "nothing gives a value"),
        (single("RANK", None), "do not fit"),
        (single("EXP", x(2), x(2)), "inputs or attributes are wrong"),
    ],
)
def test_invalid_model(net, message):
    with pytest.raises(InvalidModelError, match=message):
        net.load()


def varied_file():
    def step(body, state, w):
        weights = body.op("DENSIFY", sparse(np.eye(3, dtype=np.float32), (1, 1), (0, 1)))
        y = body.op("FULLY_CONNECTED", state, weights, randn(3), opts=options("FullyConnected"))
        return body.op("DEQUANTIZE", body.op("QUANTIZE", y, out=T(type="int8", scale=0.1)))

    return counting_loop(step).data()


def test_cut_file_is_invalid(tmp_path):
    data, path = varied_file(), tmp_path / "cut.tflite"
    for length in range(0, len(data) - 16, 13):
        path.write_bytes(data[:length])
        with pytest.raises(InvalidModelError, match=r"cut short|not a TFLite model"):
            tflite.load(path, Selection())


def test_mutated_file_loads_or_is_refused(tmp_path):
    data, path, rng = varied_file(), tmp_path / "mutated.tflite", np.random.default_rng(0)
    outcomes = []
    for _ in range(300):
        mutated = np.frombuffer(data, np.uint8).copy()
        mutated[rng.integers(8, len(data), 2)] = rng.choice([0, 1, 4, 127, 128, 255], 2)
        path.write_bytes(mutated)
        with contextlib.suppress(InvalidModelError, UnsupportedError):
            outcomes.append(tflite.load(path, Selection()))
    assert 0 < len(outcomes) < 300
