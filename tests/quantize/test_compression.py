import json

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import CheckError, InvalidModelError, UnsupportedError, UsageError
from mnnconv.ir import BOOL, F32, I32, Const, Graph, Type, Value, branch, build, named, ops
from mnnconv.quantize.rounding import to_blocks
from tests.support import assert_close, check_file, placeholders, randn, stock
from tests.support.int8 import conv

X = {"x": randn(1, 64, 5, 4)}
AS_ASKED = {"min_sqnr": 0}


def w(*shape, seed=0):
    return Const(randn(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5))


def network(x):
    with named("plain"):
        x = conv(x, 64, w=w(64, 64, 3, 3), act=ops.RELU)
    x = conv(conv(x, 64, groups=64, w=w(64, 1, 3, 3)), 32, groups=2, w=w(32, 32, 3, 3))
    up = ops.ConvTranspose(strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0)), output_pads=(0, 0))
    x = up(x, w(32, 16, 2, 2), randn(16)) + randn(1, 16, 10, 8)
    with named("dense"):
        return ops.Dense()(x.reshape(-1, 80), w(40, 80), randn(40))


def saved(folder, inputs, **outputs):
    schema.write(Graph(inputs, outputs), folder / "m.mnn", source="ONNX")
    return folder / "m.mnn"


@pytest.fixture
def path(tmp_path):
    (x,) = placeholders(X)
    return saved(tmp_path, [x], y=network(x))


@pytest.fixture
def small(tmp_path):
    return tmp_path / "small.mnn"


def bits_of(conversion):
    return {layer.name: layer.bits for layer in conversion.compression.layers}


@pytest.mark.parametrize(
    ("options", "size", "error"),
    [
        ({"fp16": True}, 0.52, 1e-3),
        ({"weight_quant_bits": 8}, 0.31, 0.015),
        ({"weight_quant_bits": 8, "weight_quant_asymmetric": False}, 0.30, 0.02),
        ({"weight_quant_bits": 8, "fp16": True}, 0.29, 0.015),
        ({"weight_quant_bits": 5, "weight_quant_block": 16}, 0.23, 0.1),
        ({"weight_quant_bits": 4, "weight_quant_block": 32, "hqq": True}, 0.19, 0.25),
        ({"weight_quant_bits": 3, "weight_quant_block": 32, "weight_quant_asymmetric": False}, 0.15, 0.6),
        ({"weight_quant_bits": 2}, 0.12, 1.5),
    ],
    ids=str,
)
def test_smaller_and_the_same_everywhere(path, small, options, size, error):
    exact = mnnconv.Session(path).run(X)["y"]
    report = mnnconv.convert(path, small, **options, **AS_ASKED).compression
    assert small.stat().st_size == report.bytes_after <= size * path.stat().st_size
    assert report.bytes_before == pytest.approx(path.stat().st_size, rel=0.02)
    assert [layer.bits for layer in report.layers] == [options.get("weight_quant_bits", 16)] * 5
    results = mnnconv.Session(small, backend="reference").run(X)
    assert_close(results["y"], exact, error)
    assert report.error == pytest.approx(np.linalg.norm(results["y"] - exact) / np.linalg.norm(exact), rel=0.6)
    check_file(small, X, results)
    assert_close(stock(memory="low").run(small, X)["y"], results["y"], 0.03)


def test_external_weights(path, small):
    conversion = mnnconv.convert(path, small, weight_quant_bits=8, fp16=True, save_external_data=True)
    assert small.stat().st_size < conversion.size / 4
    check_file(small, X, mnnconv.Session(small).run(X))


def test_packed_weights_shrink_further_and_never_grow(path, small, tmp_path, caplog):
    eight = mnnconv.convert(path, tmp_path / "8.mnn", weight_quant_bits=8)
    four = mnnconv.convert(eight.path, small, weight_quant_bits=4, **AS_ASKED)
    assert set(bits_of(four).values()) == {4}
    again = mnnconv.convert(small, tmp_path / "again.mnn", weight_quant_bits=8)
    assert again.size < 1.01 * four.size < 0.65 * eight.size
    assert "nothing was compressed" in caplog.text


def test_blocks_and_hqq_each_help():
    rows = randn(16, 256) ** 3

    def error(block, **options):
        return np.abs(to_blocks(rows, (1, block), 4, asymmetric=True, **options).floats() - rows).mean()

    assert error(32, hqq=True) < error(32) < error(256)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_constant_rows_are_exact(asymmetric):
    rows = np.float32([[0, 0, 0], [2, 2, 2]])
    assert_close(to_blocks(rows, (1, 3), 4, asymmetric=asymmetric, hqq=asymmetric).floats(), rows, 1e-6)


def test_what_halves_cannot_hold_stays_whole(tmp_path, small, caplog):
    (x,) = placeholders(X)
    positions = np.arange(70 * 20, dtype=np.float32).reshape(70, 5, 4)[:64] * 7
    outputs = {"a": conv(x, 4, w=Const(randn(4, 64, 3, 3) * 1e5)), "b": build.concat([x, Const(positions[None])], 1)}
    mnnconv.convert(saved(tmp_path, [x], **outputs), small, fp16=True)
    assert "too large" in caplog.text
    check_file(small, X, dict(zip(outputs, Graph([x], outputs).eval([X["x"]]), strict=True)), 1e-5)


@pytest.mark.parametrize(("bits", "tied", "share"), [(8, False, 0.28), (4, False, 0.2), (4, True, 0.2)])
def test_embedding_tables(tmp_path, small, bits, tied, share):
    ids, table = Value(Type(I32, (1, None)), "ids"), w(600, 128)
    rows = ops.Gather(0)(table, ids)
    source = saved(tmp_path, [ids], y=ops.Dense()(rows, table, np.zeros(600, F32)) if tied else rows)
    block = {"weight_quant_block": 32} if bits == 4 else {}
    conversion = mnnconv.convert(source, small, weight_quant_bits=bits, **block, **AS_ASKED)
    assert conversion.size < share * source.stat().st_size
    feeds = {"ids": np.int32([[0, 599, 17, -2]])}
    results = mnnconv.Session(small).run(feeds)
    assert_close(results["y"], mnnconv.Session(source).run(feeds)["y"], 2.5 / 2**bits)
    check_file(small, feeds, results)
    floats = [op.main.float32s for op in schema.load(small).oplists if op.type == "Const"]
    assert max(array.size for array in floats if array is not None) <= 600 * 4


def test_layers_in_a_conditional_are_compressed(tmp_path, small):
    x, flag = Value(Type(F32, (2, 128)), "x"), Value(Type(BOOL, ()), "flag")
    sides = [lambda seed=seed: [ops.Dense()(x, w(64, 128, seed=seed), np.zeros(64, F32))] for seed in (1, 2)]
    source = saved(tmp_path, [x, flag], y=branch(flag, *sides)[0])
    assert mnnconv.convert(source, small, weight_quant_bits=8).size < 0.32 * source.stat().st_size
    feeds = [{"x": randn(2, 128), "flag": np.array(side)} for side in (True, False)]
    check_file(small, feeds, [mnnconv.Session(source).run(each) for each in feeds], 0.02)


def with_a_fragile_layer(x, depth=3):
    """One input channel of "fragile" is always zero and has huge weights, which leave the others few steps."""
    outlying = w(16, 16).array.copy()
    outlying[:, 0] = 60
    with named("first"):
        x = ops.Dense()(x, w(16, 256).array * (np.arange(16) > 0)[:, None].astype(F32), np.zeros(16, F32))
    with named("fragile"):
        x = ops.Dense()(ops.Unary("tanh")(x), outlying, np.zeros(16, F32))
    for i in range(depth):
        with named(f"sturdy{i}"):
            x = ops.Dense()(ops.Unary("tanh")(x), w(128, x.shape[1], seed=i), np.zeros(128, F32))
    return x


ROWS = {"x": randn(8, 256)}


@pytest.fixture
def fragile(tmp_path):
    (x,) = placeholders(ROWS)
    return saved(tmp_path, [x], y=ops.Softmax(1)(with_a_fragile_layer(x)))


def test_a_fragile_layer_gets_more_bits(fragile, small, tmp_path):
    as_asked = mnnconv.convert(fragile, tmp_path / "asked.mnn", weight_quant_bits=8, **AS_ASKED)
    conversion = mnnconv.convert(fragile, small, weight_quant_bits=8)
    report = conversion.compression
    assert [name for name, bits in bits_of(conversion).items() if bits > 8] == ["fragile", "sturdy0"]  # the small one
    assert report.error < 0.015 < 0.15 < report.error_as_asked == as_asked.compression.error
    assert [output.name for output in report.judged] == ["logits of y"]
    assert conversion.size < 1.05 * as_asked.size
    check_file(small, ROWS, mnnconv.Session(fragile).run(ROWS), 0.01)


def test_it_is_found_among_more_layers_than_runs(tmp_path, small, monkeypatch):
    monkeypatch.setattr("mnnconv.quantize.bit_search._MOST_RUNS", 10)
    (x,) = placeholders(ROWS)
    conversion = mnnconv.convert(saved(tmp_path, [x], y=with_a_fragile_layer(x, 20)), small, weight_quant_bits=8)
    assert bits_of(conversion)["fragile"] > 8
    assert conversion.compression.error < conversion.compression.error_as_asked / 3


@pytest.fixture
def deep(tmp_path):
    (x,) = placeholders(ROWS)
    y = x
    for seed in range(16):
        y = ops.Dense()(ops.Unary("tanh")(y * 2), w(128, y.shape[1], seed=seed), np.zeros(128, F32))
    return saved(tmp_path, [x], y=y)


def test_a_severe_loss_writes_nothing(deep, small, tmp_path):
    with pytest.raises(CheckError, match="severe loss: the error of 'scores of y'") as raised:
        mnnconv.convert(deep, small, weight_quant_bits=2, compression_params_file=tmp_path / "layers.json")
    assert raised.value.report.error > 0.3
    assert list(tmp_path.iterdir()) == [deep]


def test_a_limit_of_the_users_replaces_the_default(deep, small):
    assert set(bits_of(mnnconv.convert(deep, small, weight_quant_bits=2, **AS_ASKED)).values()) == {2}
    conversion = mnnconv.convert(deep, small, weight_quant_bits=2, min_sqnr=25)
    assert 25 <= conversion.compression.outputs[0].sqnr_db < 32
    assert_close(mnnconv.Session(small).run(ROWS)["y"], mnnconv.Session(deep).run(ROWS)["y"], 0.08)


def test_the_users_data_decide(tmp_path, small):
    """The second half of the input matters only if it is as large as in the data."""
    (x,) = placeholders(ROWS)
    weights = w(64, 256).array * np.repeat(np.float32([1, 1e-3]), 128)
    source = saved(tmp_path, [x], y=ops.Softmax(1)(ops.Dense()(x, weights, np.zeros(64, F32))))
    np.save(data := tmp_path / "data.npy", randn(12, 8, 256) * np.repeat(np.float32([1, 1e3]), 128))
    options = {"weight_quant_bits": 8, "weight_quant_asymmetric": False}
    assert mnnconv.convert(source, small, **options).compression.error_as_asked < 0.02
    report = mnnconv.convert(source, small, **options, data=data, min_agreement=0.95).compression
    assert (report.samples, report.synthetic) == (6, False)
    assert report.error_as_asked > 0.3
    assert report.outputs[0].agreement >= 0.95


def test_scores_beside_boxes_are_judged_alone(tmp_path, small):
    (x,) = placeholders(ROWS)
    boxes = ops.Dense()(x, w(128, 256, seed=5), np.full(128, 3, F32)) * 320
    head = build.concat([boxes, ops.Unary("sigmoid")(with_a_fragile_layer(x))], 1)
    conversion = mnnconv.convert(saved(tmp_path, [x], y=head), small, weight_quant_bits=8)
    assert bits_of(conversion)["fragile"] > 8


def test_labels_and_selections_are_judged_by_their_scores(tmp_path, small):
    (x,) = placeholders(ROWS)
    scores = with_a_fragile_layer(x)
    kept = ops.GatherND()(scores, ops.NonZero()(ops.Binary("gt")(scores, 0.3)))
    source = saved(tmp_path, [x], label=ops.ArgReduce(1)(scores), kept=kept)
    report = mnnconv.convert(source, small, weight_quant_bits=8).compression
    assert report.error < 0.02 < 0.1 < report.error_as_asked


def test_float16_is_measured_too(tmp_path, small):
    """Weights that differ by little around a large common part, which the input cancels."""
    (x,) = placeholders(ROWS)
    centred = x - ops.Reduce("mean", (1,), keepdims=True)(x)
    with named("offset"):
        y = ops.Dense()(centred, w(8, 256) + 300, np.zeros(8, F32))
    source = saved(tmp_path, [x], y=y, z=ops.Dense()(x, w(128, 256), np.zeros(128, F32)))
    conversion = mnnconv.convert(source, small, fp16=True)
    assert sorted(bits_of(conversion).values()) == [16, 32]
    assert bits_of(conversion)["offset"] == 32


def test_a_model_that_cannot_be_run(tmp_path, small, caplog):
    x = Value(Type(F32, (None, None)), "x")
    source = saved(tmp_path, [x], y=ops.Dense()(x.reshape(1, 77), w(64, 77), np.zeros(64, F32)))
    assert mnnconv.convert(source, small, weight_quant_bits=8).compression.error is None
    assert "cannot be measured" in caplog.text
    with pytest.raises(CheckError, match=r"cannot be measured.*--data"):
        mnnconv.convert(source, small, weight_quant_bits=4)
    assert mnnconv.convert(source, small, weight_quant_bits=4, **AS_ASKED).compression.passed
    assert mnnconv.convert(source, small, weight_quant_bits=4, input_shape={"x": [1, 77]}).compression.error < 0.15


def test_a_parameter_file_is_written_then_obeyed(path, small, tmp_path):
    file = tmp_path / "layers.json"
    first = mnnconv.convert(path, tmp_path / "first.mnn", weight_quant_bits=5, compression_params_file=file)
    assert max(bits_of(first).values()) > 5
    mnnconv.convert(path, small, compression_params_file=file)
    assert small.read_bytes() == first.path.read_bytes()
    document = json.loads(file.read_text())
    weights = {layer["opName"]: layer["weight"][0] for layer in document["algo"][0]["quantParams"]["layer"]}
    weights["plain"]["bits"], weights["dense"]["bits"] = 4, 0
    file.write_text(json.dumps(document), "utf-16")
    bits = bits_of(mnnconv.convert(path, small, compression_params_file=file))
    assert bits["plain"] == 4
    assert "dense" not in bits


@pytest.mark.parametrize(
    ("layer", "error", "words"),
    [
        ({"op_name": "plane", "weight": [{"bits": 4}]}, UsageError, "'plain'"),
        ({"op_name": "plain", "weight": [{"bits": 9}]}, UsageError, "2 to 8 bits"),
        ({"op_name": "plain", "input": [{"scales": [0.1]}]}, UnsupportedError, "from training"),
        ("plain", InvalidModelError, "does not hold"),
    ],
)
def test_a_bad_parameter_file(path, small, tmp_path, layer, error, words):
    (file := tmp_path / "layers.json").write_text(json.dumps({"algo": [{"quant_params": {"layer": [layer]}}]}))
    with pytest.raises(error, match=words):
        mnnconv.convert(path, small, compression_params_file=file)
