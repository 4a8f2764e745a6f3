"""Compressed weights and the early int8 ops are read as stock reads them."""

import json

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir import F32, Graph, Type, Value, ops
from mnnconv.schema import packing
from mnnconv.schema import tables as t
from tests.support import assert_close, randn
from tests.support.checks import stock
from tests.support.commands import save_onnx
from tests.support.data import manifest, manifest_inputs
from tests.support.int8 import conv

X = {"x": randn(1, 32, 5, 4)}
INTEGERS = np.random.default_rng(0).integers(-128, 128, (4, 288)).astype(np.int8)
SCALE = np.float32([0.01, 0.02, 0.005, 0.03])


def with_weights(path, packed):
    x = Value(Type(F32, X["x"].shape), "x")
    schema.write(Graph([x], {"y": conv(x, 4)}), path, source="ONNX")
    net = schema.load(path)
    (table,) = [op.main for op in net.oplists if op.type == "Convolution"]
    table.quanParameter = packed
    schema.save(net, path)
    return path


def same_as_stock(path, inputs=X, tolerance=1e-4):
    expected = stock().run(path, inputs)
    assert all(np.abs(array).max() > 0 for array in expected.values())
    for name, array in mnnconv.Session(path).run(inputs).items():
        assert_close(array, expected[name], tolerance)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("offset", [None, np.float32([0.1, -0.2, 0, 0.05])], ids=["symmetric", "asymmetric"])
def test_every_width(tmp_path, bits, offset):
    groups = packing.Groups(INTEGERS >> (8 - bits), SCALE, offset, bits)
    packed = packing.pack(groups)
    assert packed.buffer.size == 6 + 2**bits + INTEGERS.size * bits // 8
    assert_close(packing.unpack_floats(packed), groups.floats().ravel(), 1e-6)
    same_as_stock(with_weights(tmp_path / "m.mnn", packed))


def test_more_weights_in_a_row_than_16_bits_count():
    groups = packing.Groups(np.resize(INTEGERS, (1, 70000)), SCALE[:1])
    np.testing.assert_array_equal(packing.unpack(packing.pack(groups)).integers, groups.integers)


def fields(numbers, bits):
    return np.packbits(np.unpackbits(np.uint8(numbers)[:, None], axis=1)[:, 8 - bits :]).tobytes()


def stream(*parts):
    return np.frombuffer(b"\x02" + np.uint16([4, 288]).tobytes() + b"".join(parts), np.int8)


TABLE = b"\x05" + np.int8([-7, -2, 0, 1, 6]).tobytes()
ENTRIES = (
    np.uint32(100).tobytes() + b"\x04" + fields(np.arange(100) % 13 + 1, 4) + TABLE + fields(np.arange(100) % 5, 3)
)
PAIRS = np.stack([np.float32([-0.05, -0.1, -0.02, -0.09]), SCALE], 1).ravel()
FORMS = {
    "short table": {"type": 1, "buffer": stream(TABLE, fields(np.arange(1152) % 5, 3)), "alpha": SCALE},
    "sparse": {"type": 2, "buffer": stream(ENTRIES), "alpha": SCALE},
    "sparse asymmetric": {"type": 2, "buffer": stream(ENTRIES), "alpha": PAIRS, "readType": 4, "aMin": -4},
    "raw": {"type": 4, "buffer": INTEGERS.ravel(), "alpha": SCALE, "quantScale": 0.5},
    "early raw": {"type": 4, "buffer": INTEGERS.ravel(), "alpha": PAIRS, "quantScale": 0.0},
    "halves": vars(packing.pack_halves(randn(1152))),
    "half scales": vars(packing.pack(packing.Groups(INTEGERS, SCALE)))
    | {"alpha": None, "scaleStorage": "FP16", "alphaFp16": SCALE.astype("<f2").view("<u2")},
    "float sparse": {"index": np.uint32([3, 50, 700, 1151]), "alpha": SCALE, "weightSize": 1152},
}


@pytest.mark.parametrize("form", [form for form in FORMS if form != "float sparse"])
def test_forms_that_we_only_read(tmp_path, form):
    same_as_stock(with_weights(tmp_path / "m.mnn", t.IDSTQuan(**{"quantScale": 1.0} | FORMS[form])))


def test_sparse_floats_are_zeros_but_for_their_entries():
    """Stock runs these only with the block statistics that its own converter adds."""
    weights = packing.unpack_floats(t.IDSTQuan(**FORMS["float sparse"]))
    assert (weights.size, np.flatnonzero(weights).tolist()) == (1152, [3, 50, 700, 1151])
    np.testing.assert_array_equal(weights[weights != 0], SCALE)


@pytest.mark.parametrize(
    ("form", "damage"),
    [
        ("short table", {"buffer": FORMS["short table"]["buffer"][:-9]}),
        ("short table", {"buffer": stream(TABLE, fields(np.full(1152, 7), 3))}),
        ("short table", {"alpha": None}),
        ("short table", {"alpha": np.ones(5, F32)}),
        ("sparse", {"buffer": np.frombuffer(b"\x02\xff\xff\xff\xff" + ENTRIES, np.int8)}),
        ("float sparse", {"weightSize": 2**32 - 1}),
        ("float sparse", {"weightSize": 36}),
    ],
)
def test_damage_is_refused(tmp_path, form, damage):
    with pytest.raises(InvalidModelError, match="Convolution op"):
        schema.read(with_weights(tmp_path / "m.mnn", t.IDSTQuan(**FORMS[form] | damage)))


def test_an_unknown_form_is_unsupported(tmp_path):
    with pytest.raises(UnsupportedError, match="type 9"):
        schema.read(with_weights(tmp_path / "m.mnn", t.IDSTQuan(**FORMS["raw"] | {"type": 9})))


@pytest.mark.parametrize("entry", manifest("MNN", quantized=True))
def test_a_file_of_the_first_quantizer(entry):
    inputs = manifest_inputs(entry)
    expected = stock().run(entry["file"], inputs, api="session")
    for name, array in mnnconv.Session(entry["file"]).run(inputs).items():
        assert_close(array, expected[name], 5e-2)


NET = """net (float[1,3,12,12] x) => (float[1,5] y, float[1,8,12,12] z) {
    a = Conv <pads = [1,1,1,1]> (x, w1)
    b = Relu(a)
    c = Conv <pads = [1,1,1,1], group = 8> (b, w2)
    d = Add(c, b)
    e = AveragePool <kernel_shape = [2,2], strides = [2,2]> (d)
    f = Conv(e, w3)
    g = Concat <axis = 1> (f, e)
    h = Flatten(g)
    y = MatMul(h, w4)
    z = Sigmoid(c)
}"""


@pytest.mark.parametrize("method", ["KL", "EMA"])
def test_files_of_stocks_quantizer(tmp_path, method):
    from PIL import Image

    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (576, 5)}
    source = save_onnx(tmp_path / "m.onnx", NET, **{name: randn(*shape) / 4 for name, shape in shapes.items()})
    plain, int8, config, images = (tmp_path / name for name in ("m.mnn", "int8.mnn", "config.json", "images"))
    stock().tool("mnnconvert", ["-f", "ONNX", "--modelFile", source, "--MNNModel", plain])
    images.mkdir()
    for i in range(8):
        Image.fromarray(np.random.default_rng(i).integers(0, 256, (12, 12, 3), np.uint8)).save(images / f"{i}.png")
    preprocessing = {"format": "RGB", "width": 12, "height": 12, "mean": [128] * 3, "normal": [1 / 128] * 3}
    settings = {"path": str(images), "feature_quantize_method": method, "winogradOpt": False, "batch_size": 2}
    config.write_text(json.dumps(preprocessing | settings))
    stock().tool("mnnquant", [plain, int8, config])
    assert any(isinstance(node.op, ops.Quantize) for node in schema.read(int8).graph.nodes)
    same_as_stock(int8, {"x": np.tanh(randn(1, 3, 12, 12))}, 2e-2)
