"""A file runs in the oldest release that it says it needs, and `--targetVersion` gives one for an older release."""

from dataclasses import replace

import numpy as np
import pytest

import mnnconv as api
from mnnconv import schema
from mnnconv.ir import F32, build, ops
from mnnconv.ir.packed import PackedWeights
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import from_blob, to_blob
from mnnconv.schema.compatibility import requirements
from mnnconv.schema.releases import OLDEST, Release
from mnnconv.stock.client import StockError
from tests.schema.cases import graph_of, round_trip
from tests.support import assert_close, check_graph, randn, stock
from tests.support.commands import mnnconv
from tests.support.int8 import conv, int8_ops, rounded
from tests.support.targets import OLDER_RELEASES

IMAGE = randn(1, 6, 5, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mnn"


def written(path, function, x=IMAGE, unknown=False, **options):
    """The file's requirements, and the result that it should give."""
    graph = graph_of(function, x, unknown=unknown)
    return schema.write(graph, path, source="ONNX", **options).requirements, graph.eval([x])[0]


def assert_runs_everywhere(path, expected, x=IMAGE, tolerance=1e-4):
    assert not schema.read(path).requirements
    assert_close(api.Session(path).run({"x0": x})["y0"], expected, tolerance)
    for build_ in (*OLDER_RELEASES, None):
        assert_close(stock(build_).run(path, {"x0": x})["y0"], expected, tolerance, str(build_))


def gru(x):
    parameters = randn(2, 12, 3), randn(2, 12, 4), randn(2, 12), randn(2, 12, seed=1), randn(2, 2, 4)
    return ops.GRU(linear_before_reset=False).apply(x, *parameters)[0]


def with_zero_point(x, layer="conv"):
    rng = np.random.default_rng(0)
    x, shape = rounded(x, 0.0271, 9), (7, 6, 3, 3) if layer == "conv" else (7, 4)
    w = ops.Dequantize()(rng.integers(0, 256, shape, np.uint8), np.float32(0.001), np.uint8(90))
    return rounded(conv(x, 7, w=w) if layer == "conv" else ops.Dense()(x, w, randn(7)), 0.0213, -7)


def half_scales(x):
    integers, scale = np.random.default_rng(0).integers(-8, 8, (40, 120), np.int8), np.full((40, 1), 0.125, F32)
    packed = PackedWeights(integers, scale, scale / 2, (1, 120), 4)
    return ops.Dense()(x.reshape(1, -1), replace(packed, half_scales=True).value(), randn(40))


def test_silu_is_one_op_only_for_a_target_that_has_it(path):
    silu = ops.Unary("silu")
    assert_runs_everywhere(path, written(path, silu)[1])
    assert [node.op for node in schema.read(path).graph.nodes] == [silu]
    (needed,), expected = written(path, silu, release=Release(3, 1))
    assert (needed.release, needed.feature) == ((3, 0, 1), "SiLU as one op")
    assert_close(stock("3.2.0").run(path, {"x0": IMAGE})["y0"], expected)
    with pytest.raises(StockError):
        stock("3.0.0").run(path, {"x0": IMAGE})


def test_a_gru_without_linear_before_reset(path):
    x = randn(5, 2, 3)
    _, expected = written(path, gru, x)
    assert_runs_everywhere(path, expected, x)

    net = schema.load(path)  # as stock's converter writes it
    for op in net.oplists:
        if isinstance(op.main, t.Blob) and list(op.main.dims) == [1, 36]:
            op.main = to_blob(from_blob(op.main)[:, :12])
    assert [each.release for each in schema.save(net, path).requirements] == [(3, 2, 2)]
    assert_close(api.Session(path).run({"x0": x})["y0"], expected)


@pytest.mark.parametrize("kind", ["sum", "prod"])
def test_reductions_of_an_empty_axis(path, kind):
    def reduced(x):
        return build.reduce(kind, x, [1])

    empty = np.zeros((3, 0, 2), F32)
    assert_runs_everywhere(path, written(path, reduced, empty, unknown=(1,))[1], empty)
    graph = graph_of(reduced, empty, unknown=(1,))
    assert round_trip(graph)[1] == ["Reduce"]
    assert "Concat" not in round_trip(graph, release=Release(3, 4))[0]


@pytest.mark.parametrize("unknown", [False, (0,)], ids=str)
@pytest.mark.parametrize(
    "padded",
    [
        lambda x: build.pad(conv(x, 16), [(0, 0), (0, 4)]),
        lambda x: build.pad(conv(x, 6), [(0, 1)]),
        lambda x: build.pad(conv(x, 6).reshape(0, -1), [(0, 0), (0, 9)]),
        lambda x: build.pad(ops.Dense()(x.reshape(0, 6, 20), randn(8, 20), randn(8)), [(0, 0), (0, 3)]),
    ],
    ids=["channels", "batch", "flat", "sequence"],
)
def test_zeros_after_the_last_element_of_a_packed_tensor(path, padded, unknown):
    """The memory of a result is often zeros by chance, so each file is also checked for the guard."""
    assert_runs_everywhere(path, written(path, padded, unknown=unknown)[1])
    assert [op.main.opType for op in schema.load(path).oplists if op.type == "BinaryOp"] == ["MUL"]
    assert not any(isinstance(node.op, ops.Binary) for node in schema.read(path).graph.nodes)


@pytest.mark.parametrize("layer", ["conv", "dense"])
def test_int8_weights_with_a_zero_point(path, layer):
    def model(x):
        return with_zero_point(x, layer)

    (needed,), expected = written(path, model)
    assert (needed.release, needed.feature) == ((3, 2, 4), "an int8 convolution whose weights have a zero point")
    assert written(path, model, release=Release(3, 2, 4))[0] == (needed,)
    written(path, model, release=Release(3, 2))
    assert_runs_everywhere(path, expected, tolerance=6e-3)
    assert "Convolution" in int8_ops(path)


def test_float16_scales_are_widened_for_an_older_target(path):
    (needed,), expected = written(path, half_scales)
    assert needed.release == (3, 6, 0)
    written(path, half_scales, release=OLDEST)
    assert_runs_everywhere(path, expected)


@pytest.mark.parametrize(
    ("kind", "table", "inputs", "release"),
    [
        ("Stft", None, 1, "3.0.2"),
        ("RoPE", None, 1, "3.6.1"),
        ("GatherV2", t.Input(), 1, "3.6.1"),
        ("GatherV2", None, 2, None),
        ("BinaryOp", t.BinaryOp(opType="MUL_SILU"), 2, "3.6.1"),
        ("Shape", t.ShapeParam(hasEnd=True), 1, "3.5.0"),
        ("Shape", t.ShapeParam(), 1, None),
        ("Attention", t.AttentionParam(kv_shared_layer_index=0), 3, "3.6.0"),
        ("Attention", t.AttentionParam(), 3, None),
        ("Convolution3D", t.Convolution3D(common=t.Convolution3DCommon(pads=[0, 0, 0, 1, 1, 1])), 1, "3.0.4"),
        ("Convolution3D", t.Convolution3D(common=t.Convolution3DCommon(pads=[1] * 6)), 1, None),
    ],
)
def test_ops_and_fields_that_only_stock_writes(kind, table, inputs, release):
    op = t.Op(type=kind, main=table, name="it", inputIndexes=[0] * inputs, outputIndexes=[1])
    for net in (t.Net(oplists=[op]), t.Net(subgraphs=[t.SubGraphProto(nodes=[op])])):
        assert [(str(each.release), each.ops) for each in requirements(net)] == (
            [(release, ("it",))] if release else []
        )


@pytest.fixture
def old_int8_file(path):
    """As mnnconv 0.1.0 wrote it, with no `symmetricQuan`."""
    _, expected = written(path, lambda x: rounded(conv(rounded(x, 0.0271, 9), 8), 0.0213, -7))
    net = schema.load(path)
    (layer,) = [op for op in net.oplists if op.type == "Convolution"]
    layer.name, layer.main.symmetricQuan = "first", None
    schema.save(net, path)
    return expected


def test_inspect_gives_the_oldest_release_and_why(path, old_int8_file):
    feature = "an int8 convolution without symmetricQuan"
    assert f"3.2.4 or later, for {feature} (3.2.4; op 'first')" in " ".join(mnnconv("inspect", path).out.split())
    document = mnnconv("inspect", path, "--json").json
    assert document["oldest_release"] == "3.2.4"
    assert document["release_reasons"] == [{"release": "3.2.4", "feature": feature, "ops": ["first"]}]
    written(path, ops.RELU)
    document = mnnconv("inspect", path, "--json").json
    assert (document["oldest_release"], document["release_reasons"]) == ("3.0.0", [])


def test_conversion_says_which_release_and_a_target_writes_an_old_file_anew(path, old_int8_file):
    again = path.with_name("again.mnn")
    assert "this file needs MNN 3.2.4 or later" in mnnconv("convert", path, "-o", again).err
    assert mnnconv("convert", path, "-o", again, "--json").json["oldest_release"] == "3.2.4"
    conversion = api.convert(path, again, target_version=3.6)
    assert (conversion.oldest_release, conversion.release_reasons[0].ops) == ("3.2.4", ("first",))
    assert again.read_bytes() == path.read_bytes()

    ran = mnnconv("convert", path, "-o", again, "--targetVersion", "3.0")
    assert (ran.code, ran.err) == (0, "")
    assert_runs_everywhere(again, old_int8_file, tolerance=6e-3)

    api.convert(path, path.with_name("python.mnn"), target_version="3.0")
    assert path.with_name("python.mnn").read_bytes() == again.read_bytes()
    manifest = path.with_name("models.toml")
    manifest.write_text('[[model]]\nsource = "model.mnn"\noutput = "toml.mnn"\ntarget_version = 3.0\n')
    assert mnnconv("build", manifest, "--json").json["models"][0]["oldest_release"] == "3.0.0"
    assert path.with_name("toml.mnn").read_bytes() == again.read_bytes()


def test_an_op_that_the_target_lacks_is_refused_by_name(path):
    written(path, ops.RELU)
    net, out = schema.load(path), path.with_name("out.mnn")
    (op,) = [op for op in net.oplists if op.type == "ReLU"]
    op.type, op.main, op.name = "Stft", None, "spectrum"
    schema.save(net, path)
    assert mnnconv("convert", path, "-o", out, "--targetVersion", "3.0").failed(4, "Stft", "3.0.2", "'spectrum'")
    assert not out.exists()
    assert mnnconv("convert", path, "-o", out, "--targetVersion", "3.1").code == 0


@pytest.mark.parametrize(
    ("version", "code", "words"), [("2.9", 4, "3.0.0"), ("3.x", 2, "not a release"), ("3.0.0.1", 2, "3.2.4")]
)
def test_targets_that_are_refused(path, version, code, words):
    written(path, ops.RELU)
    assert mnnconv("convert", path, "-o", path.with_name("out.mnn"), "--targetVersion", version).failed(code, words)


def test_a_running_sum_of_a_view_after_a_resize():
    graph = graph_of(ops.CumSum(1, reverse=True), randn(1, 2, 12), unknown=True)
    check_graph(graph, [{"x0": randn(1, 2, 12)}, {"x0": randn(2, 3, 4)}])
