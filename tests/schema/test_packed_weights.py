"""Packed weights keep their size and their values through the passes, the writer and the reader."""

import numpy as np
import pytest

import mnnconv
from mnnconv import passes, schema
from mnnconv.ir import F32, I8, I32, Const, Graph, ShapeError, Type, Value, build, constant, named, ops
from mnnconv.ir.packed import PackedWeights, fits_float16, is_blocked
from mnnconv.schema import packing
from tests.support import assert_close, check_file, placeholders, randn, stock
from tests.support.commands import save_onnx
from tests.support.int8 import conv

IMAGE, ROWS = {"x": randn(1, 64, 5, 4)}, {"x": randn(3, 96)}
UP = ops.ConvTranspose(strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0)), output_pads=(0, 0))


def packed(shape, block, bits=4, *, symmetric=False, seed=0):
    rng, half, grid = np.random.default_rng(seed), 1 << (bits - 1), ops.Dequantize.count_blocks(shape, block)
    scale = (rng.uniform(0.5, 1.5, grid) * rng.choice([-1, 1], grid) / half / 8).astype(F32)
    offset = np.zeros(grid, F32) if symmetric else rng.normal(0, 0.01, grid).astype(F32)
    return PackedWeights(rng.integers(-half, half, shape).astype(I8), scale, offset, block, bits).value()


def halves(*shape):
    return Const((randn(*shape) / 8).astype(np.float16))


def dense(x, w):
    return ops.Dense()(x, w, np.zeros(w.dim(0), F32))


def written(path, graph):
    schema.write(passes.optimize(graph), path, source="ONNX")
    return path.stat().st_size


def keeps_size(folder, inputs, outputs, feeds, most_bytes):
    """Right everywhere and no larger than `most_bytes`, and both again after a second conversion."""
    graph, first, second = Graph(inputs, outputs), folder / "first.mnn", folder / "second.mnn"
    expected = dict(zip(outputs, graph.eval(list(feeds.values())), strict=True))
    assert written(first, graph) <= most_bytes
    assert written(second, schema.read(first).graph) <= most_bytes
    check_file(first, feeds, expected)
    for name, array in mnnconv.Session(second).run(feeds).items():
        assert_close(array, expected[name], 1e-5)
    for name, array in stock(memory="low").run(first, feeds).items():
        assert_close(array, expected[name], 0.03)
    return first


def integer_layers(path):
    tables = [op.main for op in schema.load(path).oplists if "onvolution" in op.type]
    return [packing.unpack(table.quanParameter) for table in tables if packing.has_integers(table.quanParameter)]


def weights_of(path):
    return [packing.unpack_floats(op.main.quanParameter) for op in schema.load(path).oplists if "onvolution" in op.type]


def test_blocks_may_end_short_and_parameters_may_be_scalars():
    q = np.arange(15, dtype=np.uint8).reshape(3, 5)
    scale, zero = np.float32([[1, 2], [3, 4]]), np.uint8([[1, 0], [9, 14]])
    y = ops.Dequantize(bits=4, block=(2, 3))(q, scale, zero, np.float32(0.5))
    expected = [[-0.5, 0.5, 1.5, 6.5, 8.5], [4.5, 5.5, 6.5, 16.5, 18.5], [3.5, 6.5, 9.5, -3.5, 0.5]]
    np.testing.assert_array_equal(constant(y), expected)
    np.testing.assert_array_equal(PackedWeights.of(y).floats(), expected)
    with pytest.raises(ShapeError, match="blocks"):
        ops.Dequantize(bits=4, block=(2, 2))(q, scale, zero, np.float32(0))


MOVES = {
    "transpose": (lambda w: w.transpose((1, 0)), (32, 1)),
    "split rows": (lambda w: w.reshape(4, 6, 96).unsqueeze(1), (1, 1, 1, 32)),
    "split blocks": (lambda w: w.reshape(24, 6, 16), (1, 2, 16)),
    "flatten": (lambda w: w.reshape(-1), (32,)),
    "rows": (lambda w: w.slice(0, 20, 3, -2), (1, 32)),
    "columns": (lambda w: w.slice(1, 16, 80), (1, 16)),
    "gather": (lambda w: build.take(w, np.int32([5, -1, 0]), 0), (1, 32)),
    "concat": (lambda w: build.concat([w, packed((8, 96), (1, 48), 8)], 0), (1, 16)),
}


@pytest.mark.parametrize(("move", "block"), MOVES.values(), ids=MOVES)
def test_moved_weights_are_still_packed(move, block):
    moved = move(packed((24, 96), (1, 32)))
    found = PackedWeights.of(moved)
    assert found.block == block
    np.testing.assert_array_equal(found.floats(), constant(moved))


def test_float16_is_told_by_value():
    assert fits_float16(halves(300, 300).array.T)
    assert not fits_float16(np.append(halves(70000).array, np.float32(0.1)))
    assert not fits_float16(np.float32([1e5]))


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [False, True])
def test_integers_and_scales_reach_the_file_as_they_are(tmp_path, bits, symmetric):
    (x,), w = placeholders(ROWS), packed((128, 96), (1, 32), bits, symmetric=symmetric)
    most = 128 * 96 * bits // 8 + 128 * 3 * (4 if symmetric else 8) + 2500
    keeps_size(tmp_path, [x], {"y": dense(x, w)}, ROWS, most)
    (groups,) = integer_layers(tmp_path / "second.mnn")
    assert groups.bits == bits
    np.testing.assert_array_equal(groups.integers.ravel(), w.inputs[0].array.ravel())
    np.testing.assert_array_equal(groups.scale, w.inputs[1].array.ravel())


@pytest.mark.targets
def test_every_kind_of_layer(tmp_path):
    (x,) = placeholders(IMAGE)
    rows = x.reshape(-1, 80)
    outputs = {
        "plain": conv(x, 32, w=packed((32, 64, 3, 3), (1, 16, 3, 3))),
        "depthwise": conv(x, 64, groups=64, w=packed((64, 1, 3, 3), (1, 1, 3, 3), 8)),
        "grouped": conv(x, 32, groups=2, w=packed((32, 32, 3, 3), (1, 32, 3, 3))),
        "transposed": UP(x, packed((64, 24, 2, 2), (1, 24, 2, 2)), randn(24)),
        "short last block": dense(rows, packed((64, 80), (1, 32))),
        "halves": conv(x, 4, w=halves(4, 64, 3, 3)),
    }
    path = keeps_size(tmp_path, [x], outputs, IMAGE, 38_000)
    assert len(integer_layers(path)) == 6
    assert [node.op.groups for node in schema.read(path).graph.nodes if isinstance(node.op, ops.Conv)].count(2) == 1


def test_a_row_that_overruns_the_low_memory_kernel_on_arm(tmp_path):
    feeds = {"x": randn(3, 100)}
    graph = Graph(inputs := placeholders(feeds), {"y": dense(inputs[0], packed((40, 100), (1, 100)))})
    written(path := tmp_path / "m.mnn", graph)
    result = stock("neoverse-n1", "low", memory="low").run(path, feeds)
    assert_close(result["y"], graph.eval([feeds["x"]])[0], 0.03)


@pytest.mark.targets
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_tables_are_looked_up_before_they_are_expanded(tmp_path, bits):
    ids, feeds = Value(Type(I32, (None, None)), "ids"), {"ids": np.int32([[0, 499, -1], [7, 7, 3]])}
    table = packed((500, 70), (1, 32), bits)
    path = keeps_size(tmp_path, [ids], {"y": ops.Gather(0)(table, ids)}, feeds, 500 * (96 * bits // 8 + 24) + 6000)
    assert not any(node.output.fixed for node in schema.read(path).graph.nodes)


@pytest.mark.targets
def test_weights_that_no_convolution_can_hold_are_expanded_by_ops(tmp_path):
    (x,) = placeholders(ROWS)
    shared, y = packed((96, 96), (1, 32)), x
    for _ in range(6):
        y = dense(ops.Unary("abs")(y), shared)
    state = np.zeros((1, 1, 32), F32)
    w, r = packed((1, 128, 96), (1, 1, 96), 8), packed((1, 128, 32), (1, 1, 32), 8)
    outputs = {
        "shared": y,
        "blocks of outputs": dense(x, packed((128, 96), (16, 1), symmetric=True)),
        "blocks of 8": dense(x, packed((64, 96), (1, 8), 2, symmetric=True)),
        "recurrent": ops.LSTM().apply(x.unsqueeze(1), w, r, np.zeros((1, 128), F32), state, state)[0],
    }
    keeps_size(tmp_path, [x], outputs, ROWS, 54_000)


def test_weights_that_must_become_floats_are_named(tmp_path, caplog):
    (x,) = placeholders(IMAGE)
    with named("per tap"):
        y = conv(x, 16, w=packed((16, 64, 3, 3), (16, 64, 1, 1)))
    keeps_size(tmp_path, [x], {"y": y}, IMAGE, 40_000)
    assert "the integer weights of 'per tap' are stored as float32" in caplog.text


def test_a_batch_norm_folds_into_the_scales(tmp_path):
    (x,) = placeholders(IMAGE)
    y = conv(x, 32, w=packed((32, 64, 3, 3), (4, 32, 3, 3))) * randn(32, 1, 1) + randn(32, 1, 1, seed=1)
    path = keeps_size(tmp_path, [x], {"y": ops.RELU(y)}, IMAGE, 11_500)
    assert {"Scale", "BinaryOp", "ReLU"}.isdisjoint(op.type for op in schema.load(path).oplists)


def test_a_scale_stays_out_of_float16_weights(tmp_path):
    (x,) = placeholders(IMAGE)
    y = conv(x, 32, w=halves(32, 64, 3, 3)) * randn(32, 1, 1) + halves(1, 32, 5, 4)
    keeps_size(tmp_path, [x], {"y": y}, IMAGE, 2 * 32 * 64 * 9 + 5000)
    assert len(passes.optimize(Graph([x], {"y": y}), keep_float16=False).nodes) == 2


def test_projections_that_are_split_or_merged(tmp_path):
    (x,) = placeholders(ROWS)
    q, k, v = build.split(packed((192, 96), (1, 32)).transpose((1, 0)), 1, [64] * 3)
    merged = build.concat([packed((32, 96), (1, 32), seed=seed) for seed in (1, 2)], 0)
    outputs = {"q": ops.MatMul()(x, q) * 0.3, "k": ops.MatMul()(x, k), "v": ops.MatMul()(x, v), "m": dense(x, merged)}
    layers = [node for node in passes.optimize(Graph([x], outputs)).nodes if not node.output.fixed]
    assert [is_blocked(node.inputs[1]) for node in layers] == [True] * 4
    assert len(integer_layers(keeps_size(tmp_path, [x], outputs, ROWS, 256 * (48 + 24) + 5000))) == 4


NET = """net (float[N,32,6,6] x) => (float[N,64] y) {
    a = Conv <pads = [1,1,1,1]> (x, w1)
    b = Relu(a)
    c = ConvTranspose <strides = [2,2]> (b, w2)
    d = GlobalAveragePool(c)
    e = Flatten(d)
    y = MatMul(e, w3)
}"""


@pytest.mark.parametrize(
    "flags",
    [
        "--fp16",
        "--weightQuantBits 8",
        "--weightQuantBits 5 --weightQuantAsymmetric=0",
        "--weightQuantBits 4 --weightQuantBlock 16 --weightQuantScaleBit 16",
        "--weightQuantBits 2 --weightQuantBlock 32",
    ],
)
def test_stocks_files_when_they_are_cut_and_reshaped(tmp_path, flags):
    shapes = {"w1": (64, 32, 3, 3), "w2": (64, 96, 2, 2), "w3": (96, 64)}
    source = save_onnx(tmp_path / "m.onnx", NET, **{name: randn(*shape) / 16 for name, shape in shapes.items()})
    theirs, ours, feeds = tmp_path / "theirs.mnn", tmp_path / "ours.mnn", {"x": randn(1, 32, 8, 5)}
    stock().tool("mnnconvert", ["-f", "ONNX", "--modelFile", source, "--MNNModel", theirs, *flags.split()])
    conversion = mnnconv.convert(theirs, ours, input_shape={"x": [1, 32, 8, 5]}, output_name=["y", "b"])
    assert conversion.size <= 1.02 * theirs.stat().st_size
    expected = stock().run(theirs, feeds, outputs=["y", "b"])
    check_file(ours, feeds, expected)
    for before, after in zip(weights_of(theirs), weights_of(ours), strict=True):
        np.testing.assert_array_equal(after, before)
