import json

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.inspection import stored_size
from mnnconv.ir import Const, Graph, build, named, ops
from mnnconv.quantize.compression import compress, rounded
from mnnconv.quantize.settings import Compression
from tests.support import assert_close, check_file, placeholders, randn
from tests.support.int8 import conv

X = {"x": randn(1, 64, 5, 4)}


def network(x):
    def w(*shape):
        return Const(randn(*shape) / np.float32(np.prod(shape[1:]) ** 0.5))

    with named("plain"):
        x = conv(x, 64, w=w(64, 64, 3, 3), act=ops.RELU)
    x = conv(conv(x, 64, groups=64, w=w(64, 1, 3, 3)), 32, groups=2, w=w(32, 32, 3, 3))
    up = ops.ConvTranspose(strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0)), output_pads=(0, 0))
    x = up(x, w(32, 16, 2, 2), randn(16)) + randn(1, 16, 10, 8)
    with named("dense"):
        return ops.Dense()(x.reshape(-1, 80), w(40, 80), randn(40))


@pytest.fixture
def path(tmp_path):
    (x,) = placeholders(X)
    schema.write(Graph([x], {"y": network(x)}), tmp_path / "m.mnn", source="ONNX")
    return tmp_path / "m.mnn"


@pytest.mark.parametrize(
    ("settings", "size", "error"),
    [
        ({"fp16": True}, 0.52, 1e-3),
        ({"bits": 8}, 0.30, 0.015),
        ({"bits": 8, "asymmetric": False}, 0.30, 0.02),
        ({"bits": 8, "fp16": True}, 0.29, 0.015),
        ({"bits": 5, "block": 16}, 0.23, 0.1),
        ({"bits": 4, "block": 32, "hqq": True}, 0.19, 0.25),
        ({"bits": 3, "block": 32, "asymmetric": False}, 0.15, 0.6),
        ({"bits": 2}, 0.12, 1.5),
    ],
    ids=str,
)
def test_smaller_and_the_same_everywhere(path, settings, size, error):
    exact = mnnconv.Session(path).run(X)["y"]
    report = compress(path, Compression(**settings))
    assert stored_size(path) == report.bytes_after <= size * report.bytes_before
    assert [layer.bits for layer in report.layers] == [settings.get("bits", 16)] * 5
    results = mnnconv.Session(path, backend="reference").run(X)
    assert_close(results["y"], exact, error)
    check_file(path, X, results)


def test_external_weights_stay_external(path):
    schema.save(schema.load(path), path, external_weights=True)
    compress(path, Compression(bits=8, fp16=True))
    assert path.stat().st_size < stored_size(path) / 4
    check_file(path, X, mnnconv.Session(path).run(X))


@pytest.mark.parametrize(("bits", "warns"), [(8, False), (6, False), (4, True)])
def test_severe_loss_is_told(path, caplog, bits, warns):
    compress(path, Compression(bits=bits))
    assert ("severe loss" in caplog.text) == warns


def test_blocks_and_hqq_each_help():
    rows = randn(16, 256) ** 3

    def error(rows, **options):
        return np.abs(rounded(rows, 4, asymmetric=True, **options).floats() - rows).mean()

    assert error(rows.reshape(-1, 32), hqq=True) < error(rows.reshape(-1, 32)) < error(rows)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_constant_rows_are_exact(asymmetric):
    rows = np.float32([[0, 0, 0], [2, 2, 2]])
    assert_close(rounded(rows, 4, asymmetric=asymmetric, hqq=asymmetric).floats(), rows, 1e-6)


def test_what_halves_cannot_hold_stays_whole(tmp_path, caplog):
    (x,) = placeholders(X)
    positions = np.arange(70 * 20, dtype=np.float32).reshape(70, 5, 4)[:64] * 7
    outputs = {"a": conv(x, 4, w=Const(randn(4, 64, 3, 3) * 1e5)), "b": build.concat([x, Const(positions[None])], 1)}
    graph = Graph([x], outputs)
    schema.write(graph, path := tmp_path / "m.mnn", source="ONNX")
    compress(path, Compression(fp16=True))
    assert "too large" in caplog.text
    check_file(path, X, dict(zip(outputs, graph.eval([X["x"]]), strict=True)), 1e-5)


def test_a_parameter_file_is_written_then_obeyed(path, tmp_path):
    original, file = path.read_bytes(), tmp_path / "layers.json"
    compress(path, Compression(bits=8, params_file=file))
    document = json.loads(file.read_text())
    weights = {layer["opName"]: layer["weight"][0] for layer in document["algo"][0]["quantParams"]["layer"]}
    weights["plain"]["bits"], weights["dense"]["bits"] = 5, 0
    file.write_text(json.dumps(document), "utf-16")
    path.write_bytes(original)
    bits = {layer.name: layer.bits for layer in compress(path, Compression(params_file=file)).layers}
    assert sorted(bits.values()) == [5, 8, 8, 8]
    assert bits["plain"] == 5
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
def test_a_bad_parameter_file(path, tmp_path, layer, error, words):
    (file := tmp_path / "layers.json").write_text(json.dumps({"algo": [{"quant_params": {"layer": [layer]}}]}))
    with pytest.raises(error, match=words):
        compress(path, Compression(params_file=file))
