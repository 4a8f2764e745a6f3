"""Int8 files on a GPU, which ignores annotations. Stock's CPU does the same with a file that has none."""

import numpy as np
import pytest

import mnnconv
from fuzzing.int8_networks import random_network
from mnnconv import schema
from mnnconv.frontends.onnx import oracle
from mnnconv.frontends.selection import Selection
from mnnconv.ir import F32, Graph, Type, Value, build, ops
from mnnconv.ir.rewrite import rewrite
from mnnconv.schema.int8.grid import Grid
from tests.support import assert_close, manifest, manifest_inputs, randn, stock
from tests.support.int8 import conv, results_on_targets, rounded

DATA = randn(1, 8, 6, 6) * 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mnn"


def run_in_float(path, inputs):
    net, plain = schema.load(path), path.with_name("plain.mnn")
    net.extraTensorDescribe = []
    schema.save(net, plain)
    return stock().run(plain, inputs)


def without_rounding(graph):
    def clip(node):
        if isinstance(node.op, ops.Dequantize) and isinstance(node.inputs[0].op, ops.Quantize):
            return Grid.of(node.output).ends(node.inputs[0].inputs[0])
        return None

    return rewrite(graph, clip)


def write(path, function, shape=DATA.shape, **options):
    x = Value(Type(F32, shape), "x")
    graph = Graph([x], {"y": function(rounded(x, 0.02))})
    schema.write(graph, path, source="ONNX", **options)
    return graph


def clips(path):
    return sum(op.type == "ReLU6" for op in schema.load(path).oplists)


def relu_layer(x, scale=0.007, **options):
    y = conv(x, 8, **{"act": ops.RELU, **options})
    y.name = f"layer{options.get('seed', 0)}"
    return rounded(y, scale, -128)


def last_layer(x):
    return rounded(conv(x, 8, seed=9), 0.01)


#: Each with the clips that it needs besides those of the input, the first layer and the last.
FORMS = {
    "relu": (relu_layer, 0),
    "relu of a wide range": (lambda x: relu_layer(x, 0.04), 0),
    "relu6 of a narrow range": (lambda x: relu_layer(x, act=ops.RELU6), 0),
    "relu left to the range": (lambda x: relu_layer(x, act=None), 0),
    "relu with a zero point of 0": (lambda x: rounded(ops.RELU(conv(x, 8)), 0.01), 0),
    "chain": (lambda x: relu_layer(relu_layer(x), 0.003, groups=8, seed=1), 0),
    "moved": (lambda x: build.pad(relu_layer(x), [(0, 0), (0, 0), (0, 2), (0, 2)]).transpose((0, 1, 3, 2)), 0),
    "no activation": (lambda x: rounded(conv(x, 8), 0.01, 9), 1),
    "residual": (lambda x: rounded(ops.RELU(relu_layer(x) + x), 0.01, -128), 2),
    "pooled": (lambda x: rounded(ops.Reduce("max", (2,), keepdims=True)(x), 0.02), 0),
    "pooled to a narrower range": (lambda x: rounded(ops.Reduce("mean", (2,), keepdims=True)(x), 0.004), 1),
    "sigmoid": (lambda x: rounded(ops.Unary("sigmoid")(x), 1 / 256, -128), 0),
    "silu": (lambda x: rounded(ops.Unary("silu")(x), 0.005, -70), 1),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_gpu_saturates_and_a_cpu_is_unchanged(path, name):
    form, count = FORMS[name]
    graph = write(path, lambda x: last_layer(form(rounded(conv(x, 8, seed=7), 0.02))))
    assert clips(path) == count + 3
    assert_close(run_in_float(path, {"x": DATA})["y"], without_rounding(graph).eval([DATA])[0], 1e-2)
    results = [mnnconv.Session(path).run({"x": DATA}), stock().run(path, {"x": DATA})]
    results += [outputs for _, precision, outputs in results_on_targets(path, {"x": DATA}) if precision == "high"]
    for outputs in results:
        assert_close(outputs["y"], graph.eval([DATA])[0], 5e-3)


def test_without_saturation_only_the_activations_are_spelled_out(path):
    write(path, lambda x: last_layer(FORMS["residual"][0](x)), saturate=False)
    assert clips(path) == 0
    assert "ReLU" in [op.type for op in schema.load(path).oplists]


def test_the_reader_leaves_out_the_clips(path):
    write(path, lambda x: last_layer(FORMS["residual"][0](x)))
    assert not any(isinstance(node.op, ops.Clip) for node in schema.read_graph(path).nodes)


def test_a_scaled_tensor_is_read_at_the_scale_of_the_source(path):
    write(path, lambda x: last_layer(relu_layer(x)))
    assert "layer0*2^1.7490384" in schema.load(path).tensorName
    x = Value(Type(F32, DATA.shape), "x")
    (expected,) = Graph([x], {"y": relu_layer(rounded(x, 0.02))}).eval([DATA])
    assert_close(mnnconv.Session(path).run({"x": DATA}, outputs=["layer0"])["layer0"], expected, 1e-3)


def test_a_clipped_tensor_with_several_readers_survives_a_resize(path):
    def model(x):
        y = rounded(conv(x, 8), 0.01)
        return build.concat([last_layer(y), y.transpose((0, 1, 3, 2)), ops.Softmax(1)(y), y.slice(1, 2, 5)], 1)

    graph = write(path, model, (None, 8, 6, 6))
    for api in ("module", "session"):
        for batch in (1, 3, 2):
            data = randn(batch, 8, 6, 6)
            assert_close(stock().run(path, {"x": data}, api=api)["y"], graph.eval([data])[0], 5e-3)


@pytest.mark.parametrize("seed", range(60))
def test_random_networks_beyond_their_calibration(path, seed):
    graph, data, step = random_network(seed)
    schema.write(graph, path, source="ONNX")
    (expected,) = without_rounding(graph).eval([data * 3])
    assert np.abs(run_in_float(path, {"x": data * 3})["y"] - expected).max() < 4 * step


@pytest.mark.parametrize("entry", manifest("ONNX", quantized=True))
def test_real_models(path, entry):
    mnnconv.convert(entry["file"], path)
    runs = [manifest_inputs(entry, seed) for seed in range(12)]
    for name in entry["outputs"]:
        expected = [oracle.run(entry["file"], inputs, [name], Selection())[name] for inputs in runs]
        assert_close([run_in_float(path, inputs)[name] for inputs in runs], expected, 5e-2)


@pytest.mark.parametrize("entry", manifest("ONNX", quantized=True))
def test_layers_are_compared_at_the_scale_of_the_source(path, entry):
    mnnconv.convert(entry["file"], path)
    assert any("*2^" in name for name in schema.load(path).tensorName)
    assert mnnconv.verify(path, against=entry["file"], layers=True).passed


def test_what_the_quantizer_makes_has_no_clips(path, shared):
    photos = {"data": shared / "images" / "calibration", "mean": 0, "std": 1, "min_sqnr": 1}
    mnnconv.convert(shared / "models" / "tflite" / "resnet8_float.tflite", path, quantize=photos)
    net = schema.load(path)
    assert net.extraTensorDescribe
    assert clips(path) == 0
    assert not any("*2^" in name for name in net.tensorName)
