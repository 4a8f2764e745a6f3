"""The faults of stock's int8 kernels, on each kind of core and in older releases. Errors are in output steps."""

import importlib

import numpy as np
import onnx
import pytest

import mnnconv
from fuzzing.int8_networks import random_network
from mnnconv import schema
from mnnconv.frontends.selection import Selection
from mnnconv.ir import F32, Graph, Type, Value, constant, ops
from mnnconv.ir.build import concat, split
from mnnconv.quantize.dynamic import rounded_at_run_time
from mnnconv.schema.int8.activations import TABULATED, within_table
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.releases import OLDEST
from mnnconv.stock.client import Stock
from tests.frontends.onnx.models import parse, reference
from tests.support import assert_close, manifest, manifest_inputs, randn, stock
from tests.support.int8 import INT8_TARGETS, conv, int8_ops, results_on_targets, rounded, weights

STEP = 0.0313


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mnn"


def write(path, function, data, declared=None, **options):
    """Give the graph's own result."""
    x = Value(Type(F32, declared or data.shape), "x")
    graph = Graph([x], {"y": function(x)})
    schema.write(graph, path, source="ONNX", **options)
    return graph.eval([data])[0]


def errors(path, data, expected, step=STEP):
    """By target, our runtime included."""
    inputs = {"x": data}
    results = {("ours", "high"): mnnconv.Session(path).run(inputs), ("3.6.1", "high"): stock().run(path, inputs)}
    results |= {(build, precision): outputs for build, precision, outputs in results_on_targets(path, inputs)}
    return {target: np.rint(np.abs(outputs["y"] - expected) / step) for target, outputs in results.items()}


def assert_within(steps, found):
    assert {target: error.max() for target, error in found.items() if not error.max() <= steps} == {}


def layers(path):
    return [op.main for op in schema.load(path).oplists if op.type.startswith("Convolution")]


@pytest.mark.parametrize(
    ("shape", "declared", "outputs", "stored"),
    [
        ((1, 16, 3, 3), None, 2, 8),
        ((3, 16, 1, 5), None, 12, 16),
        ((1, 16, 3, 3), (1, 16, None, None), 9, 16),
        ((1, 16, 7), None, 20, 24),
        ((1, 16, 3, 3), None, 13, 13),
        ((1, 16, 3, 4), (None, 16, 3, 4), 12, 12),
        ((1, 16), None, 2, 8),
        ((3, 16), (None, 16), 1001, 1008),
        ((1, 5, 16), (None, None, 16), 10, 16),
        ((2, 16), None, 10, 10),
    ],
)
def test_an_odd_position_meets_no_short_block_of_channels(path, shape, declared, outputs, stored):
    def model(x):
        x = rounded(x, 0.0271, 9)
        y = conv(x, outputs) if shape[1] == 16 and x.rank > 2 else ops.Dense()(x, weights(outputs, 16), randn(outputs))
        return rounded(y, STEP, -7)

    data = randn(*shape)
    assert_within(1, errors(path, data, write(path, model, data, declared)))
    assert [table.common.outputCount for table in layers(path)] == [stored]
    nodes = schema.read(path).graph.nodes
    assert [node.inputs[1].shape[0] for node in nodes if isinstance(node.op, ops.Conv | ops.Dense)] == [outputs]
    assert not any(isinstance(node.op, ops.Slice) and node.inputs[0].dtype == F32 for node in nodes)


@pytest.mark.parametrize("kind", ["add", "sub", "mul"])
@pytest.mark.parametrize("shape", [(7,), (3, 5), (1, 5, 7), (3, 1, 3, 3), (1, 3, 1, 3, 3), (2, 6)], ids=str)
def test_arithmetic_reaches_the_last_element(path, shape, kind):
    def model(x):
        return rounded(ops.Binary(kind)(rounded(x, 0.0271, 9), rounded(x * 0.5 + 1, 0.0213, -40)), STEP, -7)

    data = randn(*shape)
    assert_within(2, errors(path, data, write(path, model, data)))
    assert ("BinaryOp" in int8_ops(path)) == (len(shape) > 1)


@pytest.mark.parametrize(
    "second",
    [
        ops.Unary("sin"),
        lambda y: ops.PRelu(1)(y, randn(8)),
        lambda y: rounded(conv(y, 16, groups=8), STEP).slice(1, 0, 8),
    ],
    ids=["unary", "prelu", "depth multiplier"],
)
def test_two_float_readers_of_an_int8_tensor_survive_a_resize(path, monkeypatch, second):
    """Stock's fault is a use after free, which shows only where the C library overwrites what is freed."""
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165")

    def model(x):
        y = rounded(conv(rounded(x, 0.0271, 9), 8), STEP, -7)
        return ops.Unary("tanh")(y) + second(y)

    with Stock() as process:
        runs = [
            (data, write(path, model, data, (None, 8, None, None))) for data in (randn(1, 8, 4, 4), randn(2, 8, 6, 5))
        ]
        for data, expected in runs:
            assert_close(process.run(path, {"x": data})["y"], expected, 1e-2)


@pytest.mark.parametrize("zero", [-128, -7, 0, 90])
def test_a_depthwise_bias_is_rounded_and_not_truncated(path, zero):
    """Here an output step is about 30 units of the accumulator, so each lost unit shows in 3% of the results."""
    rng = np.random.default_rng(0)
    integers, scale = rng.integers(-3, 4, (64, 1, 3, 3), np.int8), rng.uniform(0.002, 0.003, 64)
    integers[:, 0, 0, 0] = 100
    w, bias = ops.Dequantize(0)(integers, scale, np.zeros(64, np.int8)), randn(64) / 2 - zero * STEP
    op = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)), groups=64)
    data = randn(1, 64, 16, 16) * 4
    expected = write(path, lambda x: rounded(op(rounded(x, 0.41, 9), w, bias), STEP, zero), data)
    found = errors(path, data, expected)
    assert {target: error.mean() for target, error in found.items() if "high" in target and error.mean() > 0.01} == {}
    (node,) = [node for node in schema.read(path).graph.nodes if isinstance(node.op, ops.Conv)]
    np.testing.assert_allclose(constant(node.inputs[2]), bias, rtol=1e-6, atol=1e-7)


def test_a_depthwise_bias_of_the_first_release_is_read_as_it_stands(path):
    write(path, lambda x: rounded(conv(rounded(x, 0.0271, 9), 6, groups=6), STEP, -7), randn(1, 6, 4, 4))
    net = schema.load(path)
    (table,) = [op.main for op in net.oplists if op.type == "ConvolutionDepthwise"]
    table.symmetricQuan = None
    schema.save(net, path)
    (node,) = [node for node in schema.read(path).graph.nodes if isinstance(node.op, ops.Conv)]
    np.testing.assert_array_equal(constant(node.inputs[2]), table.bias)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize(
    ("largest", "scale"), [(0, 1.0), (1, 0.3), (127, 1e-12)], ids=["zeros at scale 1", "ternary", "dead"]
)
def test_channels_whose_scale_does_not_suit_the_accumulator(path, groups, largest, scale):
    integers = np.random.default_rng(0).integers(-largest, largest, (8, 8 // groups, 3, 3), np.int8, endpoint=True)
    w, data = ops.Dequantize()(integers, np.float32(scale), np.int8(0)), randn(1, 8, 6, 6)
    expected = write(path, lambda x: rounded(conv(rounded(x, 0.5), 8, groups=groups, w=w), STEP, -7), data)
    assert_within(1, errors(path, data, expected))
    assert any(kind.startswith("Convolution") for kind in int8_ops(path))


@pytest.mark.parametrize("groups", [1, 8])
def test_tiny_weights_that_matter(path, groups):
    w = ops.Dequantize()(weights(8, 8 // groups, 3, 3).inputs[0], np.float32(2e-7), np.int8(0))
    op = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)), groups=groups)
    data = randn(1, 8, 6, 6) * 300
    expected = write(path, lambda x: rounded(op(rounded(x, 8.0), w, np.zeros(8)), 5e-4), data)
    assert_within(1, errors(path, data, expected, 5e-4))
    assert any(kind.startswith("Convolution") for kind in int8_ops(path))


@pytest.mark.parametrize(("channels", "groups"), [(32, 1), (512, 512)])
def test_external_weights(path, channels, groups):
    def model(x):
        return rounded(conv(rounded(x, 0.0271, 9), channels, groups=groups), STEP, -7)

    data = randn(1, channels, 4, 4)
    assert_within(1, errors(path, data, write(path, model, data, external_weights=True)))
    assert path.with_suffix(".mnn.weight").stat().st_size > 4096


@pytest.mark.parametrize("seed", [*range(98), 269, 468])
def test_random_networks(path, seed):
    """A tie that rounds the other way may grow to a few steps in later layers. A fault is tens of steps."""
    graph, data, step = random_network(seed)
    schema.write(graph, path, source="ONNX" if seed % 3 else "TFLITE", release=OLDEST if seed % 2 else None)
    found = errors(path, data, graph.eval([data])[0], step)
    assert_within(4, found)
    assert max(error.mean() for error in found.values()) < 0.6


@pytest.mark.parametrize("entry", [*manifest("ONNX", quantized=True), *manifest("TFLITE", quantized=True)])
@pytest.mark.parametrize("target_version", [None, "3.0"])
def test_real_models(path, entry, target_version):
    """Twelve inputs are judged together, as one tie that falls the other way can move a score by several steps.

    On single inputs of the uint8 MobileNet, LiteRT's own kernel sets differ by 0.01 to 0.08.

    Many more fall the other way in float16, and in MNN 3.0.0, whose convolutions truncate their bias.
    """
    mnnconv.convert(entry["file"], path, target_version=target_version)
    needs_later = "uint8" in entry["name"] and not target_version
    assert [str(each.release) for each in schema.read(path).requirements] == (["3.2.4"] if needs_later else [])
    oracle = importlib.import_module(f"mnnconv.frontends.{entry['framework'].lower()}.oracle")
    runs = [manifest_inputs(entry, seed) for seed in range(12)]
    expected = [oracle.run(entry["file"], inputs, entry["outputs"], Selection()) for inputs in runs]
    for on_target in zip(*(results_on_targets(path, inputs) for inputs in runs), strict=True):
        build, precision, _ = on_target[0]
        limit = 0.15 if precision == "low" or build == "3.0.0" else 5e-2
        for name in entry["outputs"]:
            got, wanted = [results[name] for _, _, results in on_target], [results[name] for results in expected]
            assert_close(got, wanted, limit, f"{build}, {precision}: {name}")


def test_the_output_of_quantize(path, tmp_path):
    """Rounding falls differently in each engine, so each is compared with the float model."""
    shapes = {"w": (12, 3, 3, 3), "d": (12, 1, 3, 3), "p": (20, 12, 1, 1), "a": (20, 36), "b": (36, 10)}
    text = """g (float[n,3,9,9] x) => (float[n,10] y) {
        first = Conv <pads = [1, 1, 1, 1]> (x, w)
        gate = Sigmoid(first)
        silu = Mul(first, gate)
        depthwise = Conv <group = 12, pads = [1, 1, 1, 1]> (silu, d)
        sum = Add(depthwise, first)
        pointwise = Conv(sum, p)
        relu = Relu(pointwise)
        mean = ReduceMean <axes = [2, 3], keepdims = 0> (relu)
        product = MatMul(mean, a)
        hidden = Relu(product)
        y = MatMul(hidden, b)
    }"""
    source, samples, inputs = tmp_path / "model.onnx", tmp_path / "samples.npy", {"x": randn(3, 3, 9, 9)}
    onnx.save(parse(text, 17, **{name: randn(*shape) / 4 for name, shape in shapes.items()}), source)
    np.save(samples, randn(64, 3, 9, 9))
    mnnconv.quantize_model(source, path, data=samples)
    assert sum(kind.startswith("Convolution") for kind in int8_ops(path)) >= 3
    assert not schema.read(path).requirements
    (expected,) = reference(source, [inputs])
    for build, precision, results in results_on_targets(path, inputs):
        assert_close(results["y"], expected["y"], 2e-2, f"{build}, {precision}")


@pytest.mark.parametrize("act", [ops.RELU, ops.RELU6], ids=["relu", "relu6"])
def test_a_last_pair_of_positions_is_clamped(path, act):
    data = randn(1, 16, 2, 3) * 3
    expected = write(path, lambda x: rounded(conv(rounded(x, 0.0471, 9), 8, act=act), STEP, -90), data)
    assert_within(1, errors(path, data, expected))


@pytest.mark.parametrize(
    ("op", "shape", "declared"),
    [*((op, (1, 8, 3, 5), None) for op in TABULATED), (ops.Unary("gelu"), (3, 4, 16), (None, 4, 16))],
)
def test_an_activation_is_looked_up_in_a_table(path, op, shape, declared):
    """The layer's results reach far below the first entry. A step in them moves the activation by less than one."""
    grid = within_table(Grid(0.0193, 20))

    def model(x):
        x = rounded(x, 0.0471, 9)
        y = conv(x, 13) if x.rank == 4 else ops.Dense()(x, weights(24, 16), randn(24))
        return rounded(op(grid.rounded(y)), STEP, -70)

    data = randn(*shape) * 3
    found = errors(path, data, write(path, model, data, declared))
    assert_within(1, found)
    assert ("3.0.0", "high") in found
    assert "UnaryOp" in int8_ops(path)


@pytest.mark.parametrize(("low", "width"), [(-128, 5), (-127, 2)], ids=["whole range", "last pair"])
def test_an_activation_whose_input_may_miss_the_table_is_float(path, low, width):
    def model(x):
        return rounded(ops.Unary("tanh")(Grid(0.0193, 20, low).rounded(conv(rounded(x, 0.0471, 9), 8))), STEP)

    data = randn(1, 8, 3, width) * 3
    assert_within(1, errors(path, data, write(path, model, data, saturate=False)))
    assert all(op.main.tableInt8 is None for op in schema.load(path).oplists if op.type == "UnaryOp")


def test_a_run_stays_in_int8_through_silu_a_split_a_sum_and_a_concatenation(path):
    def unit(x, outputs, seed):
        return rounded(ops.Unary("silu")(within_table(Grid(0.03, 0)).rounded(conv(x, outputs, seed=seed))), STEP, -90)

    def model(x):
        first, second = split(unit(rounded(x, 0.0271, 9), 16, 0), 1, [8, 8])
        total = rounded(rounded(second, STEP, -90) + unit(rounded(second, STEP, -90), 8, 1), STEP, -90)
        return unit(rounded(concat([first, second, total], 1), STEP, -90), 8, 2)

    data = randn(1, 8, 5, 7)
    assert_within(2, errors(path, data, write(path, model, data)))
    kinds = [op.type for op in schema.load(path).oplists if op.type not in ("Input", "Const")]
    assert [kinds.count(kind) for kind in ("UnaryOp", "BinaryOp", "Concat")] == [3, 2, 1]  # with the fence at the end
    assert [int8_ops(path).count(kind) for kind in ("UnaryOp", "BinaryOp", "Concat")] == [3, 1, 1]


@pytest.mark.parametrize("kernel", [0, 1, 3], ids=["dense", "pointwise", "windowed"])
def test_low_memory_mode_gives_each_position_a_scale(path, kernel):
    """One position is 100 times as large as the others. MNN 3.0.0 has one scale for all, which ruins those."""
    data = randn(1, 32, 6, 7) if kernel else randn(1, 42, 32)
    (data[0, :, 0, 0] if kernel else data[0, 0])[:] *= 100
    far = np.s_[..., 3:, 3:] if kernel else np.s_[:, 1:]
    exact = write(path, lambda x: conv(x, 24, kernel) if kernel else ops.Dense()(x, weights(24, 32), randn(24)), data)
    (simulated,) = rounded_at_run_time(schema.read_graph(path)).eval([data])
    results = {target: stock(*target, memory="low").run(path, {"x": data})["y"] for target in INT8_TARGETS}
    results["3.6.1", "high"] = stock(memory="low").run(path, {"x": data})["y"]
    ratios = {
        t: np.linalg.norm((y - exact)[far]) / np.linalg.norm((simulated - exact)[far]) for t, y in results.items()
    }
    assert [target for target, ratio in ratios.items() if not 0.5 < ratio < 1.5] == [("3.0.0", "high")]
