"""Dense layers that multiply packed weights as integers."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.ir import F32, Graph, Type, Value, inline, limits, ops
from mnnconv.ir.packed import PackedWeights
from mnnconv.runtime.cpu.blocks import with_block_layers
from mnnconv.schema import external
from tests.runtime.cpu import harness
from tests.support import assert_close, randn
from tests.support.commands import mnnconv as command
from tests.support.commands import save_dense


def weights(columns, depth, bits=4, block=32, half=True, offsets=True, size=1.0, seed=0):
    rng = np.random.default_rng(seed)
    integers = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (columns, depth), np.int8)
    grid = (columns, -(-depth // block))
    scale = rng.uniform(0.5, 1, grid) * rng.choice([-1, 1], grid) * size / 2**bits
    scale, offset = (x.astype("f2" if half else F32).astype(F32) for x in (scale, rng.normal(0, size / 8, grid)))
    return PackedWeights(integers, scale, offset * offsets, (1, block), bits, half)


def dense(x, columns, act=None, **form):
    return ops.Dense(act)(x, weights(columns, x.shape[-1], **form).value(), randn(columns) * form.get("size", 1))


def on_grid(*shape):
    """Rows that rounding leaves as they are, in blocks of any multiple of 4: each quad holds its row's peak."""
    rng = np.random.default_rng(1)
    steps = rng.integers(-127, 128, shape)
    steps[..., ::4] = rng.choice([-127, 127], steps[..., ::4].shape)
    return (steps * 2.0 ** rng.integers(-9, -5, (*shape[:-1], 1))).astype(F32)


def packed(function, *arrays):
    graph = with_block_layers(harness.trace(function, *arrays))
    return lambda *inputs: inline(graph, inputs)


@pytest.fixture
def check_exact(check):
    """The kernel gives the op's NumPy meaning, which on these inputs is the float product."""

    def run(function, *arrays):
        expected = harness.trace(function, *arrays).eval(arrays)
        for actual, wanted in zip(
            harness.trace(packed(function, *arrays), *arrays).eval(arrays), expected, strict=True
        ):
            assert_close(actual, wanted, 2e-6)
        return check(packed(function, *arrays), *arrays)

    return run


FORMS = [
    (1, 64, 128, {"block": 64}),
    (17, 33, 96, {"half": False}),
    (3, 5, 100, {"block": 20, "offsets": False}),
    (30, 70, 100, {"bits": 8, "block": 48, "half": False, "offsets": False}),
    (1, 40, 300, {"bits": 8, "block": 300}),
    (2, 8, 400, {"block": 200, "bits": 5}),
    (5, 32, 384, {"bits": 3, "block": 192}),
    (13, 16, 32, {"bits": 6, "block": 16, "size": 1e-3}),  # its scales are subnormal in float16
    (110, 8, 8, {"block": 8}),
]


def test_every_form_of_weights(check_exact):
    for rows, columns, depth, form in FORMS:
        steps = check_exact(lambda x: dense(x, columns, **form), on_grid(rows, depth))  # noqa: B023
        assert steps == [f"{4 if form.get('bits', 4) <= 4 else 8}-bit blocks"]


def test_the_largest_products_do_not_saturate(check_exact):
    for bits in 4, 8:
        top = PackedWeights(np.full((32, 128), 2 ** (bits - 1) - 1, np.int8), *np.ones((2, 32, 1), F32), (1, 128), bits)
        x = np.repeat(np.array([[127], [-127]] * 3, F32), 128, 1)
        check_exact(lambda x: ops.Dense()(x, top.value(), np.zeros(32, F32)), x)  # noqa: B023


def test_inputs_are_rounded_block_by_block(check):
    x = randn(6, 64) * np.repeat(np.array([1e3, 1e-3, 0, 1e-35], F32), 16)
    x[1, :16], x[2, 3], x[3, 40] = 0, np.nan, np.inf
    layer = packed(lambda x: dense(x, 8, block=16, size=1e3), x)
    check(layer, x)
    (actual,) = harness.trace(layer, x).eval([x])
    (exact,) = harness.trace(lambda x: dense(x, 8, block=16, size=1e3), x).eval([x])
    assert np.isnan(actual[2:4]).all()
    assert_close(actual[1], exact[1], 1e-2)


@pytest.mark.parametrize("rows", [1, 14])
def test_layers_with_one_input_share_a_call(check_exact, rows):
    def projections(x):
        return [dense(x, 40, seed=1), dense(x, 8, bits=8), dense(x, 33, seed=2), dense(x, 9), dense(x, 8, block=16)]

    def gated(x, residual):
        up, gate = dense(x, 40, bits=8), dense(x, 40, seed=1)
        return [up * ops.Unary("silu")(gate), ops.Unary("gelu")(dense(x, 40, seed=2) + residual)]

    x = on_grid(1, rows, 64)
    assert check_exact(projections, x) == ["4-bit, 8-bit, 4-bit blocks", "4-bit blocks", "4-bit blocks"]
    assert check_exact(gated, x, randn(1, rows, 40)) == [
        "gated 4-bit, 8-bit blocks + silu",
        "4-bit blocks + add + gelu",
    ]


def test_a_residual_is_fused_across_a_reshape(check_exact):
    steps = check_exact(lambda x, other: dense(x, 40).reshape(2, 3, 40) + other, on_grid(6, 32), randn(2, 3, 40))
    assert steps == ["4-bit blocks + add"]


def test_stages_that_the_kernel_lacks_run_by_themselves(check_exact):
    def layers(x):
        return [ops.Unary("tanh")(dense(x, 8, ops.RELU6)), ops.Unary("gelu_tanh")(dense(x, 8, seed=1))]

    assert check_exact(layers, on_grid(2, 32)) == ["4-bit blocks + clip", "element-wise", "4-bit blocks + gelu_tanh"]


def write(path, function, depth, **options):
    x = Value(Type(F32, (None, depth)), "x")
    schema.write(Graph([x], {"y": function(x)}), path, source="ONNX", **options)
    return path


@pytest.mark.parametrize("form", [{}, {"bits": 8, "half": False}, {"offsets": False}, {"bits": 5}, {"block": 192}])
def test_a_session_rounds_only_when_it_is_allowed_to(tmp_path, form):
    path = write(tmp_path / "model.mnn", lambda x: dense(x, 48, **form), 192)
    exact, rounding = mnnconv.Session(path), mnnconv.Session(path, activations="int8")
    for rows in 1, 5, 30, 200, 0:
        x = {"x": on_grid(rows, 192)}
        assert_close(rounding.run(x)["y"], exact.run(x)["y"], 2e-6)
    x = {"x": randn(3, 192)}
    expected = x["x"] @ weights(48, 192, **form).floats().T + randn(48)
    assert_close(exact.run(x)["y"], expected, 2e-6)
    assert_close(rounding.run(x)["y"], expected, 1e-2)
    assert ["blocks" in step.kernel for step in (*rounding.profile(x), *exact.profile(x))] == [True, False]


def test_weights_stay_packed_and_the_file_is_released(tmp_path, monkeypatch):
    def layers(x):
        return dense(ops.LayerNorm(1, 1e-5)(x, randn(2048), randn(2048)), 1024, block=64)

    path, read_whole, files = write(tmp_path / "model.mnn", layers, 2048), external.read_whole, []

    def remembering(*arguments):
        data = read_whole(*arguments)
        files.append(weakref.ref(data.obj))
        return data

    monkeypatch.setattr(external, "read_whole", remembering)
    tracemalloc.start()
    session = mnnconv.Session(path, activations="int8")
    session.run({"x": randn(1, 2048)})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    gc.collect()
    assert peak < 1024 * 2048  # beside the file and its new layout, less than a byte for each weight
    assert [file() for file in files] == [None]


def test_nibbles_are_within_the_limit_on_computed_constants(tmp_path, monkeypatch):
    path = write(tmp_path / "model.mnn", lambda x: dense(x, 48), 192)
    monkeypatch.setattr(limits, "MAX_FOLDED", 1000)
    assert mnnconv.Session(path).run({"x": randn(1, 192)})["y"].shape == (1, 48)


def test_other_backends_refuse_the_option(tmp_path):
    with pytest.raises(mnnconv.UsageError, match="only to the cpu backend"):
        mnnconv.Session(tmp_path / "model.mnn", "reference", activations="int8")


def test_the_commands_take_the_option(tmp_path):
    source, model, flag = save_dense(tmp_path / "dense.onnx"), tmp_path / "dense.mnn", ("--activations", "int8")
    mnnconv.convert(source, model, weight_quant_bits=8)
    (step,) = command("bench", model, *flag, "--profile", "--runs", 1, "--json").json["profile"]
    assert step["kernel"] == "8-bit blocks"
    errors = [
        mnnconv.verify(model, source, max_rel_l2=0.02, activations=kind).worst_rel_l2 for kind in ("float", "int8")
    ]
    assert errors[0] < errors[1]
    assert command("verify", model, "--against", source, "--layers", *flag).failed(2, "--activations")
