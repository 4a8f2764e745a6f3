"""A quantized graph's file gives the graph's own numbers, in stock and read back, and runs what it should in int8."""

from collections import Counter

import numpy as np
import pytest

import mnnconv
from mnnconv import passes, schema
from mnnconv.ir import Const, Graph, Type, Value, build, ops
from tests.support import targets
from tests.support.checks import assert_close, check_file, stock
from tests.support.data import randn
from tests.support.int8 import conv, int8_ops, results_on_targets, rounded, weights

IMAGE = (2, 6, 9, 8)
UNIT = {"strides": (1, 1), "dilations": (1, 1)}


@pytest.fixture
def check(tmp_path):
    """Ties may round either way, so a few elements may be a step off; a wrong clip or zero point is far more.

    More are a step off where floats are float16, and in MNN 3.0.0, whose convolutions truncate their bias.
    """

    targets.active.remove(("3.0.0", "high"))  # it is checked below, with its own limit

    def run(function, shape=IMAGE, *, declared=None, source="ONNX", data=None, tolerance=6e-3):
        data = randn(*shape) if data is None else data
        x = Value(Type(data.dtype, declared or data.shape), "x")
        results = function(x)
        graph = Graph([x], {f"y{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])})
        path = tmp_path / "model.mnn"
        schema.write(graph, path, source=source)
        expected = dict(zip(graph.outputs, graph.eval([data]), strict=True))
        check_file(path, {"x": data}, expected, tolerance)
        for target, precision, results in results_on_targets(path, {"x": data}):
            limit = max(5 * tolerance, 0.03) if precision == "low" or target == "3.0.0" else tolerance
            for name, array in expected.items():
                assert_close(results[name], array, limit, f"{target}, {precision}: {name}")
        return path

    return run


def enter(x):
    return rounded(x, 0.0271, 9)


def layer(x, outputs=6, seed=0):
    return rounded(conv(x, outputs, seed=seed), 0.0313, -7)


@pytest.mark.parametrize("act", [None, ops.RELU, ops.RELU6, ops.Clip(-0.5, 1.0), ops.Clip(0.25, 1.0)], ids=str)
@pytest.mark.parametrize(
    ("groups", "outputs", "kinds"),
    [
        (1, 10, {"Convolution": 1}),
        (6, 6, {"ConvolutionDepthwise": 1}),
        (6, 12, {"ConvolutionDepthwise": 1}),
        (2, 8, {"Convolution": 2}),
    ],
)
def test_convolutions(check, act, groups, outputs, kinds):
    path = check(lambda x: rounded(conv(rounded(x * 4, 0.11, 9), outputs, groups=groups, act=act), 0.0713, -20))
    assert Counter(kind for kind in int8_ops(path) if kind.startswith("Convolution")) == kinds


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": 1},
        {"kernel": 1, "stride": 2},
        {"stride": 2, "pads": "same_upper"},
        {"stride": 2, "pads": "same_lower"},
        {"kernel": 5, "pads": ((0, 3), (2, 1))},
    ],
    ids=str,
)
@pytest.mark.parametrize("declared", [None, (None, 6, None, None)])
def test_windows(check, groups, options, declared):
    check(lambda x: rounded(conv(enter(x), 6, groups=groups, **options), 0.0313, -7), declared=declared)


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("shape", [(2, 6, 17), (1, 6, 4, 5, 4)])
def test_other_ranks(check, shape, groups):
    check(lambda x: rounded(conv(enter(x), 6, groups=groups), 0.0313, -7), shape)


@pytest.mark.parametrize(("shape", "declared"), [((3, 20), None), ((2, 5, 20), None), ((2, 5, 20), (None, None, 20))])
def test_dense_layers(check, shape, declared):
    def model(x):
        hidden = rounded(ops.Dense(ops.RELU)(enter(x), weights(24, 20), randn(24)), 0.0171, -128)
        return rounded(ops.Dense()(hidden, weights(7, 24), randn(7)), 0.0313, 3)

    path = check(model, shape, declared=declared)
    assert int8_ops(path).count("Convolution") == 2
    layers = [node for node in schema.read(path).graph.nodes if isinstance(node.op, ops.Dense)]
    assert [[type(x.op) for x in node.inputs[:2]] for node in layers] == [[ops.Dequantize] * 2] * 2


@pytest.mark.parametrize("kind", ["add", "sub", "mul"])
@pytest.mark.parametrize("act", [None, ops.RELU, ops.Clip(0.0, 1.0)], ids=str)
def test_arithmetic(check, kind, act):
    def model(x):
        y = ops.Binary(kind)(layer(x := enter(x)), x)
        return layer(rounded(act(y) if act else y, 0.0419, -40), seed=1)

    path = check(model)
    nodes = passes.tidy(schema.read(path).graph).nodes
    (node,) = [node for node in nodes if isinstance(node.op, ops.Binary)]
    assert all(isinstance(x.op, ops.Dequantize) for x in node.inputs)
    assert sum(isinstance(node.op, ops.Quantize) for node in nodes) == 4


MOVES = {
    "pad": lambda x: build.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)]),
    "pad channels": lambda x: build.pad(x, [(0, 0), (0, 3)]),
    "concat": lambda x: build.concat([x, layer(x, 5, seed=2)], 1),
    "slice": lambda x: x.slice(1, 1, 4).slice(2, step=2),
    "shuffle": lambda x: x.reshape(2, 2, 3, 9, 8).transpose((0, 2, 1, 3, 4)).reshape(*IMAGE),
}
FLOATS = {
    "maximum": ops.Pool(kind="max", window=(3, 3), pads=((1, 1), (1, 1)), **UNIT),
    "average": ops.Pool(kind="average", window=(3, 3), pads=((1, 1), (1, 1)), count_pads=True, **UNIT),
    "mean": ops.Reduce("mean", (2, 3), keepdims=True),
    "leaky": ops.LeakyRelu(0.1),
    "relu": ops.RELU,
    "sigmoid": ops.Unary("sigmoid"),
    "abs": ops.Unary("abs"),
    "softmax": ops.Softmax(1),
    "norm": ops.LayerNorm(2, 1e-5),
    "affine": lambda x: ops.ChannelAffine(1)(x, randn(6), randn(6, seed=1)),
    "prelu": lambda x: ops.PRelu(1)(x, randn(6)),
    "gate": lambda x: x * rounded(ops.Reduce("max", (2, 3), keepdims=True)(x), 0.0213),
    "square": lambda x: x / (x * x + 1),
    "filled pad": lambda x: build.pad(x, [(0, 0), (0, 0), (1, 1)], fill=9.0),
}


@pytest.mark.parametrize("name", MOVES)
def test_movement_stays_in_int8(check, name):
    path = check(lambda x: layer(rounded(MOVES[name](layer(enter(x))), 0.0313, -7), seed=1))
    assert [op.type for op in schema.load(path).oplists].count("BinaryOp") == 1  # the fence before the output


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("grid", [(0.0313, -7), (0.0057, 30)])
def test_float_ops_between_layers_borrow_nothing(check, name, grid):
    check(lambda x: layer(rounded(FLOATS[name](layer(enter(x))), *grid), seed=1), tolerance=0.012)


@pytest.mark.parametrize("name", [*MOVES, *FLOATS])
def test_a_float_that_is_also_quantized_stays_whole(check, name):
    def model(x):
        y = (MOVES | FLOATS)[name](layer(enter(x)))
        return y, y.reshape(2, -1), layer(rounded(y, 0.002), seed=1)

    check(model)


def test_rounding_and_clipping_between_float_ops_is_kept(check):
    path = check(lambda x: ops.Unary("tanh")(rounded(x * 3, 0.01, 100)), tolerance=1e-4)
    assert not schema.load(path).extraTensorDescribe


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("zero", [0, -37])
def test_bytes_at_the_edges_and_weights_with_a_zero_point(check, dtype, groups, zero):
    rng, shift = np.random.default_rng(0), 128 * (dtype == np.uint8)
    integers = (rng.integers(-128, 128, (6, 6 // groups, 3, 3)) + shift).astype(dtype)
    w = ops.Dequantize()(integers, np.float32(0.003), dtype(zero + shift))

    def model(q):
        x = ops.Dequantize()(q, np.float32(0.02), dtype(5 + shift)).transpose((0, 3, 1, 2))
        y = conv(x, 6, groups=groups, w=w).transpose((0, 2, 3, 1))
        return ops.Quantize()(y, np.float32(0.0517), dtype(shift - 11))

    path = check(model, data=(rng.integers(-128, 128, (1, 9, 8, 6)) + shift).astype(dtype), source="TFLITE")
    (table,) = [op.main for op in schema.load(path).oplists if op.type.startswith("Convolution")]
    assert table.weight is None
    assert any(kind.startswith("Convolution") for kind in int8_ops(path)) == (groups == 1 or zero == 0)


def test_depthwise_channels_with_tiny_weights(check):
    scale = np.float32([1e-12, 1e-8, 5e-7, 1e-5, 1e-3, 1e-2])
    w = ops.Dequantize(0)(weights(6, 1, 3, 3).inputs[0], scale, np.zeros(6, np.int8))
    check(lambda x: rounded(conv(rounded(x * 0.01, 1e-4), 6, groups=6, w=w), 0.0041, -100))


def test_a_quantized_table_is_stored_as_bytes(check):
    table = weights(500, 16)
    path = check(lambda x: build.take(table, x), data=np.int32([[3, 499, 0]]), tolerance=1e-6)
    assert path.stat().st_size < 0.4 * 500 * 16 * 4


@pytest.mark.parametrize("axis", [None, 1])
def test_transposed_convolutions(check, axis):
    scale, zero = (np.float32(0.002), np.int8(3)) if axis is None else (np.abs(randn(4)) / 300, np.zeros(4, np.int8))
    w = ops.Dequantize(axis)(weights(6, 4, 2, 2).inputs[0], scale, zero)
    op = ops.ConvTranspose(strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0)), output_pads=(0, 0))
    check(lambda x: layer(rounded(op(layer(enter(x)), w, randn(4)), 0.0213), seed=1))


def test_islands_on_both_sides_of_a_data_dependent_shape(check):
    def model(x):
        y = layer(enter(x))
        chosen = ops.NonZero()(Const(np.float32([0, 1])) * build.reduce("max", y, (1, 2, 3))).reshape(-1)
        return layer(rounded(build.take(y, chosen), 0.0313, -7), seed=1), layer(y, seed=2)

    check(model)


def test_converting_an_int8_file_again_changes_nothing(check, tmp_path):
    def model(x):
        y = rounded(conv(enter(x), 6, act=ops.RELU6), 0.05, -128)
        return layer(rounded(ops.RELU(y + layer(y)), 0.0419, -128), seed=1)

    path, again, inputs = check(model), tmp_path / "again.mnn", {"x": randn(*IMAGE)}
    mnnconv.convert(path, again)
    assert int8_ops(again) == int8_ops(path)
    np.testing.assert_array_equal(stock().run(again, inputs)["y0"], stock().run(path, inputs)["y0"])


def test_activations_are_spelled_out_for_backends_that_ignore_annotations(check):
    def model(x):
        y = rounded(conv(enter(x), 6), 0.02, -128)  # the range is the ReLU
        return rounded(y + layer(y), 0.0419, -128)

    net = schema.load(check(model))
    assert [op.main.common.relu for op in net.oplists if op.type == "Convolution"] == [True, False]
    assert [op.main.minValue for op in net.oplists if op.type == "ReLU6"][-1] == 0


@pytest.mark.parametrize("clip", [ops.RELU6, ops.Clip(-0.5, 1.0), ops.Clip(0.0, 1.0), ops.Clip(0.25)], ids=str)
@pytest.mark.parametrize("compute", [lambda x: conv(x, 6), lambda x: x * x], ids=["convolution", "product"])
def test_a_backend_that_ignores_annotations_still_clips(check, compute, clip):
    path = check(lambda x: rounded(clip(compute(rounded(x * 4, 0.11, 9))), 0.0713, -20))
    assert sum(isinstance(node.op, ops.Quantize) for node in schema.read(path).graph.nodes) == 2
    net = schema.load(path)
    net.extraTensorDescribe = []
    schema.save(net, path)
    y = stock().run(path, {"x": randn(*IMAGE)})["y0"]
    assert clip.low <= y.min() < y.max() <= clip.high


def test_a_range_that_ends_at_six_is_flagged_as_relu6(check):
    net = schema.load(check(lambda x: rounded(conv(rounded(x * 4, 0.11, 9), 6), 6 / 255, -128)))
    assert [op.main.common.relu6 for op in net.oplists if op.type == "Convolution"] == [True]
