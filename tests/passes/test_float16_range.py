"""Powers of two move so that float16 holds every tensor, and float32 results stay the same to the bit."""

import numpy as np
import pytest

from mnnconv import Session, convert, passes, schema
from mnnconv.ir import F32, Graph, Value, build, inline, ops
from mnnconv.ir.names import scale_of
from mnnconv.ir.packed import PackedWeights
from mnnconv.passes import magnitudes
from mnnconv.passes.float16_range import fit_float16
from tests.passes.helpers import arrays_for, kinds, tensor
from tests.passes.test_random_graphs import random_graph
from tests.support import assert_close, randn, stock
from tests.support.commands import mnnconv

MAX_HALF = 65504
IMAGE = (1, 8, 6, 6)
WINDOW = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}


def conv(x, gain, act=None, seed=0):
    channels = x.shape[1]
    w = randn(8, channels, 3, 3, seed=seed) * gain / (9 * channels) ** 0.5
    return named(ops.Conv(act=act, **WINDOW)(x, w, randn(8, seed=seed)), f"conv{seed}")


def dense(x, gain, seed=0):
    size = x.shape[-1]
    return named(ops.Dense()(x, randn(16, size, seed=seed) * gain / size**0.5, randn(16, seed=seed)), f"dense{seed}")


def named(x, name):
    x.name = name
    return x


def between_layers(function):
    return lambda x: conv(function(conv(x, 1e5)), 1e-5, seed=1)


def residual(x):
    stream = conv(x, 1e3)
    for seed in (1, 2):
        stream = ops.RELU(stream + conv(stream, 20, seed=seed))
    return conv(stream, 1e-5, seed=3)


def attention_scores(x):
    rows = x.reshape(1, 8, 36)
    scores = ops.MatMul(transpose_b=True)(dense(rows, 300), dense(rows, 300, seed=1))
    return ops.Unary("tanh")(scores * 1e-6)


def gated(x):
    large = conv(x, 500)
    return conv(large * ops.Reduce("max", (2, 3), keepdims=True)(large), 1e-6, seed=1)


def packed(x):
    integers, scale = np.random.default_rng(0).integers(-7, 8, (16, 288), np.int8), np.full((16, 9), 3000, F32)
    w = PackedWeights(integers, scale, np.zeros_like(scale), (1, 32), 4).value()
    return dense(ops.Dense(ops.RELU)(x.reshape(1, -1), w, randn(16)), 1e-5)


OVERFLOWING = {
    "relu": between_layers(ops.RELU),
    "clip": between_layers(ops.Clip(-2e4, 2e5)),
    "leaky relu": between_layers(ops.LeakyRelu(0.1)),
    "prelu": between_layers(lambda x: ops.PRelu(1)(x, randn(8))),
    "affine": between_layers(lambda x: ops.ChannelAffine(1)(x, randn(8), randn(8, seed=1) * 1e5)),
    "constants": between_layers(lambda x: (ops.Binary("max")(x, 1e5) - 3e5) / 3.0),
    "select": between_layers(lambda x: ops.Select()(ops.Binary("gt")(x, x * 0.5 + 1e4), x, -2e5)),
    "max pool": between_layers(ops.Pool(kind="max", window=(3, 3), **WINDOW)),
    "average pool": between_layers(ops.Pool(kind="average", window=(3, 3), **WINDOW)),
    "resize": between_layers(lambda x: ops.Resize("linear", "half_pixel")(x, [9, 7])),
    "moves": between_layers(lambda x: build.concat([x.slice(1, 2, 6), -x], 1).transpose((0, 1, 3, 2))),
    "pad": between_layers(lambda x: build.pad(x, [(0, 0), (0, 0), (1, 1)], fill=1e5)),
    "dead channels": between_layers(lambda x: ops.ChannelAffine(1)(x, [1, 1, 1, 1, 1, 1, 1e-30, 1e-30], np.zeros(8))),
    "assertion": between_layers(lambda x: ops.Assert("no batch")(x, ops.Binary("gt")(x.dim(0), 0))),
    "residual": residual,
    "sum": lambda x: dense(ops.Reduce("sum", (2, 3))(conv(x, 1e4, ops.RELU)), 1e-5),
    "layer norm": lambda x: ops.LayerNorm(1, 1e9)(conv(x, 1e5)),
    "rms norm": lambda x: ops.LayerNorm(3, 1e-6, rms=True)(conv(x, 1e5)),
    "group norm": lambda x: ops.GroupNorm(4, 1e-5)(conv(x, 1e5)),
    "sum with the input": lambda x: ops.LayerNorm(1, 1e-5)(x + conv(x, 1e5)),
    "attention scores": attention_scores,
    "gate": gated,
    "packed weights": packed,
    "huge weights after tiny ones": lambda x: conv(ops.Conv(**WINDOW)(x, randn(8, 8, 3, 3) * 1e-7, np.zeros(8)), 1e6),
}


def graph_of(function, shape=IMAGE):
    x = tensor(*shape)
    return Graph([x], {"y": function(x)})


def all_values(graph, data):
    values = [x for node in graph.nodes for x in (*node.inputs, *node.outputs) if x.dtype == F32]
    return dict(zip(values, Graph.positional(graph.inputs, values).eval([data]), strict=True))


def largest(graph, data):
    return max(np.abs(array).max() for array in all_values(graph, data).values())


@pytest.mark.parametrize("shape", [IMAGE, (None, 8, 6, 6)], ids=str)
@pytest.mark.parametrize("name", OVERFLOWING)
def test_everything_fits_and_nothing_changes(name, shape):
    before, data = graph_of(OVERFLOWING[name], shape), randn(*IMAGE)
    after = fit_float16(before)
    assert largest(before, data) > MAX_HALF > largest(after, data)
    np.testing.assert_array_equal(after.eval([data])[0], before.eval([data])[0])
    originals = {x.name: array for x, array in all_values(before, data).items() if x.name}
    for x, array in all_values(after, data).items():
        if x.name:
            source, exponent = scale_of(x.name)
            np.testing.assert_array_equal(array * np.float32(2**exponent), originals[source])


@pytest.mark.parametrize("name", OVERFLOWING)
def test_stock_is_right_in_float16(name, tmp_path):
    graph, data = graph_of(OVERFLOWING[name]), randn(*IMAGE)
    schema.write(passes.optimize(graph), tmp_path / "model.mnn", source="ONNX")
    result = stock("neoverse-n1", "low").run(tmp_path / "model.mnn", {"x": data})
    assert_close(result["y"], graph.eval([data])[0], 2e-2)


@pytest.mark.parametrize("peak", [1 / 255, 1, 255])
def test_inputs_of_any_usual_range_keep_their_precision(peak, tmp_path):
    graph, data = graph_of(lambda x: conv(conv(x, 500, ops.RELU), 1e-2, seed=1)), np.abs(randn(*IMAGE)) * peak / 3
    schema.write(passes.optimize(graph), tmp_path / "model.mnn", source="ONNX")
    result = stock("neoverse-n1", "low").run(tmp_path / "model.mnn", {"x": data})
    assert_close(result["y"], graph.eval([data])[0], 5e-3)


def test_a_softmax_of_huge_logits(tmp_path):
    graph, data = graph_of(lambda x: ops.Softmax(1)(conv(x, 1e5))), randn(*IMAGE)
    after, (expected,) = fit_float16(graph), graph.eval([data])
    np.testing.assert_array_equal(after.eval([data])[0], expected)
    schema.write(after, tmp_path / "model.mnn", source="ONNX")
    assert_close(stock("neoverse-n1", "low").run(tmp_path / "model.mnn", {"x": data})["y"], expected, 1e-2)


def test_the_weights_take_the_factor_and_packed_ones_stay_packed():
    before = graph_of(residual)
    assert kinds(fit_float16(before)) == kinds(before)
    layer = next(node for node in fit_float16(graph_of(packed)).nodes if isinstance(node.op, ops.Dense))
    assert PackedWeights.of(layer.inputs[1]).bits == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: conv(conv(x, 1, ops.RELU), 1, seed=1),
        lambda x: conv(x, 1e5),
        lambda x: ops.Unary("tanh")(conv(x, 1e5)),
        lambda x: ops.Softmax(3)(conv(x, 1) + np.triu(np.full((6, 6), -1e9, F32), 1)),
    ],
    ids=["ordinary", "an output", "read by tanh", "a mask"],
)
def test_what_fits_or_cannot_move_stays(function):
    graph = graph_of(function)
    assert fit_float16(graph) is graph


def test_growth_that_only_loud_input_causes_leaves_quiet_input_its_precision():
    def squares(x):
        for seed in range(3):
            x = conv(x, 1, seed=seed)
            x = x * x
        return ops.LayerNorm(1, 1e-5)(x)

    values = all_values(fit_float16(graph_of(squares)), randn(*IMAGE) / 100)
    assert min(np.median(np.abs(array)) for x, array in values.items() if not x.fixed) > 2**-12


def test_a_sample_has_the_size_of_the_real_tensor():
    def shuffled(x):
        for seed in range(6):
            x = ops.ChannelAffine(1)(conv(x, 2, ops.RELU, seed), np.exp(randn(8, seed=seed)), randn(8))
            x = x.reshape(0, 2, 4, 40, 40).transpose((0, 2, 1, 3, 4)).reshape(0, 8, 40, 40)
        return dense(x.reshape(0, -1), 1)

    graph = graph_of(shuffled, (None, 8, 40, 40))
    real = all_values(graph, np.random.default_rng(0).random((1, 8, 40, 40), F32))
    samples = dict(magnitudes.samples(graph, 1.0))
    assert samples.keys() == {x for x in real if not x.fixed}
    for x, sample in samples.items():
        assert 1 / 3 < np.abs(sample).mean() / np.abs(real[x]).mean() < 3


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_with_a_large_gain(seed):
    inner, _ = random_graph(seed)
    (old,) = inner.inputs
    x = Value(old.type, "x")
    graph = Graph([x], {str(i): y * 2.0**-20 for i, y in enumerate(inline(inner, [x * 2.0**20]))})
    arrays = arrays_for(graph, 2)
    for got, wanted in zip(fit_float16(graph).eval(arrays), graph.eval(arrays), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_session_gives_inner_tensors_at_the_scale_of_the_source(tmp_path):
    graph, data = graph_of(residual), randn(*IMAGE)
    schema.write(fit_float16(graph), tmp_path / "model.mnn", source="ONNX")
    assert "conv1" not in schema.load(tmp_path / "model.mnn").tensorName
    wanted = next(array for x, array in all_values(graph, data).items() if x.name == "conv1")
    session, seen = Session(tmp_path / "model.mnn"), {}
    assert_close(session.run({"x": data}, outputs=["conv1"])["conv1"], wanted)
    session.run({"x": data}, after=lambda step: seen.update({name: y.copy() for name, y in step.outputs.items()}))
    assert_close(seen["conv1"], wanted)


def test_a_rescaled_float16_model_keeps_its_size_and_its_layers_compare(shared, tmp_path):
    source = shared / "models" / "tflite" / "blazeface_fp16.tflite"
    path = convert(source, tmp_path / "model.mnn").path
    assert sum(scale_of(name)[1] > 0 for name in schema.load(path).tensorName) > 50
    assert path.stat().st_size < 1.02 * source.stat().st_size
    layers = mnnconv("verify", path, "--against", source, "--layers", "--json").json["layers"]
    assert [layer["status"] for layer in layers] == ["ok"] * len(layers)
    assert len(layers) > 70
