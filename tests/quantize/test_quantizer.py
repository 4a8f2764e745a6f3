"""Each part of the method earns its place on a network built to need it, and the files agree with stock."""

import re

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import CheckError, UnsupportedError, UsageError
from mnnconv.ir import F32, I32, Const, Graph, Type, Value, branch, build, named, ops
from mnnconv.quantize import bias_correction, compensation, ranges, rounding
from mnnconv.quantize.layer_inputs import LayerInputs, span_of
from mnnconv.quantize.placement import readers_of
from mnnconv.quantize.quantizer import quantize
from mnnconv.quantize.settings import METHODS, Quantization
from tests.support import check_file, randn
from tests.support.checks import stock
from tests.support.int8 import conv, int8_ops

SHAPE = (1, 4, 8, 8)


def weights(*shape, seed=0):
    return randn(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def layer(name, x, outputs=8, kernel=3, *, groups=1, act=ops.RELU, w=None, bias=None):
    w = weights(outputs, x.shape[1] // groups, *[kernel] * (x.rank - 2), seed=len(name)) if w is None else w
    with named(name):
        y = conv(x, outputs, kernel, groups=groups, act=act, w=Const(w))
        return y if bias is None else y.op(*y.inputs[:2], np.float32(bias))


def dense(name, x, outputs, w=None):
    with named(name):
        return ops.Dense()(x, weights(outputs, x.shape[-1], seed=len(name)) if w is None else w, randn(outputs) / 9)


def head(x):
    return ops.Softmax(1)(dense("classes", x.reshape(1, -1), 10) * 3)


def residual(x):
    pool = ops.Pool(kind="max", window=(2, 2), strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0)))
    x = pool(layer("stem", x))
    x = ops.RELU(x + layer("block/project", layer("block/depthwise", x, groups=8, act=ops.RELU6), 8, 1, act=None))
    return head(layer("mix", build.concat([x, layer("side", x, 4)], 1), 8, groups=2))


def graph_of(function, shape=SHAPE, dtype=F32):
    x = Value(Type(dtype, shape), "x")
    results = function(x)
    return Graph([x], results if isinstance(results, dict) else {"y": results})


@pytest.fixture
def run(tmp_path):
    def quantized(graph, samples=None, **options):
        np.save(tmp_path / "x.npy", randn(40, *SHAPE[1:]) if samples is None else samples)
        result = quantize(graph, Quantization(data=tmp_path / "x.npy", threads=1, **options), tmp_path)
        schema.write(result.graph, tmp_path / "int8.mnn", source="ONNX", saturate=False)
        return result.report

    return quantized


def modes(report):
    return {layer.name: layer.mode for layer in report.layers}


def sqnr(report):
    return report.outputs[0].sqnr_db


@pytest.mark.parametrize("method", METHODS)
def test_a_residual_network(run, tmp_path, method):
    graph, inputs = graph_of(residual), {"x": randn(*SHAPE, seed=5) * 0.8}
    report = run(graph, method=method)
    assert [layer.mode for layer in report.layers] == ["int8"] * 6 + ["weights"]
    assert (report.calibration_samples, report.judged_samples, report.held_out) == (32, 8, True)
    assert sqnr(report) > 24
    check_file(tmp_path / "int8.mnn", inputs, {"y": graph.eval([inputs["x"]])[0]}, 0.08)
    assert {"Convolution", "ConvolutionDepthwise", "Concat"} <= set(int8_ops(tmp_path / "int8.mnn"))
    assert "Softmax" not in int8_ops(tmp_path / "int8.mnn")


def test_the_same_data_give_the_same_file(run, tmp_path):
    files = [(run(graph_of(residual)), (tmp_path / "int8.mnn").read_bytes())[1] for _ in range(2)]
    assert files[0] == files[1]


def test_the_report_tells_the_files_own_error(run, tmp_path):
    graph, samples = graph_of(residual), randn(6, *SHAPE[1:], seed=3)
    np.save(tmp_path / "other.npy", samples)
    (output,) = run(graph, validation=tmp_path / "other.npy").outputs
    session = mnnconv.Session(tmp_path / "int8.mnn")
    actual, exact = np.concatenate([[session.run({"x": x})["y"], graph.eval([x])[0]] for x in samples[:, None]], 1)
    assert output.rel_l2 == pytest.approx(np.linalg.norm(actual - exact) / np.linalg.norm(exact), rel=0.01)
    assert output.agreement == np.mean(actual.argmax(1) == exact.argmax(1))


def test_equalising_rescues_small_channels(run):
    sizes = np.geomspace(1, 0.01, 8).astype(F32)[:, None, None, None]

    def model(x):
        x = layer("uneven", x, w=weights(8, 4, 3, 3) * sizes, bias=np.zeros(8))
        return layer("depthwise", x, groups=8, w=weights(8, 1, 3, 3) / sizes)

    assert sqnr(run(graph_of(model), spare=False)) > sqnr(run(graph_of(model), equalize=False, spare=False)) + 12


def test_outlier_channels_around_dense_layers(run, tmp_path):
    outlier = np.float32([60] + [1] * 31)

    def model(x):
        x = ops.Unary("tanh")(x) * outlier
        y = dense("up", x, 32, weights(32, 32) / outlier * outlier[:, None])
        return dense("out", ops.Unary("sin")(y / outlier) + x / outlier, 8)

    graph, samples = graph_of(model, (1, None, 32)), randn(20, 1, 9, 32)
    assert sqnr(run(graph, samples, equalize=False, spare=False)) + 12 < sqnr(run(graph, samples, spare=False))
    inputs = {"x": randn(1, 5, 32)}
    check_file(tmp_path / "int8.mnn", inputs, {"y": graph.eval([inputs["x"]])[0]}, 0.08)


def test_bias_correction_removes_a_shift(run):
    graph, samples = graph_of(lambda x: dense("a", x, 16), (1, 64)), randn(100, 64) + 5
    options = {"compensate": False, "weight_limit": 7}
    assert sqnr(run(graph, samples, **options)) > sqnr(run(graph, samples, bias_correction=False, **options)) + 10


def test_drift_counts_only_where_the_activation_passes_it():
    exact = randn(1, 20000, 2) - np.float32(1.5)
    hidden = np.where(exact < -1, np.float32(0.5), np.float32(0))
    np.testing.assert_allclose(bias_correction.shift(ops.RELU, exact, exact + hidden), 0)
    np.testing.assert_allclose(bias_correction.shift(ops.RELU, exact, exact + hidden - 0.05), 0.05, rtol=0.1)


@pytest.mark.parametrize(
    ("after", "gate"),
    [
        (lambda x, y: ops.Unary("silu")(y), ops.RELU),
        (lambda x, y: ops.RELU6(y), ops.RELU6),
        (lambda x, y: ops.RELU(x + y), None),
        (lambda x, y: x + y, ops.Clip(-np.inf, np.inf)),
    ],
)
def test_what_gates_a_layer(after, gate):
    graph = graph_of(lambda x: after(x, layer("a", x, 4, act=None)))
    assert bias_correction.gate(graph.nodes[0], readers_of(graph)) == gate


@pytest.mark.parametrize(("groups", "count"), [(1, 100), (3, 9), (1, 1300)])
def test_compensated_rounding_beats_the_nearest(groups, count):
    w = randn(groups, 8, count)
    mixing = randn(groups, count // 4, count, seed=1)
    seen, unseen = (randn(groups, 1500, count // 4, seed=seed) @ mixing for seed in (2, 3))

    def error(rounded):
        assert 120 < np.abs(rounded.integers).max() <= 127
        return np.linalg.norm(unseen @ (rounded.floats().reshape(w.shape) - w).mT)

    inputs = LayerInputs(seen, span_of(count), centred=False)
    assert error(compensation.to_int8(w, inputs, 127)) < 0.8 * error(rounding.nearest(w.reshape(-1, count), 127))


@pytest.mark.parametrize("method", ranges.METHODS)
def test_a_lone_outlier_is_clipped_and_an_even_spread_is_not(method):
    def chosen(counts):
        return ranges.METHODS[method](ranges.Histogram(-1.0, 3.0, counts))

    bell = np.rint(1e7 * np.exp(-(np.linspace(-1, 3, 2048) ** 2) / 0.02))
    bell[-1] = 1
    low, high = chosen(bell)
    assert -1 <= low < -0.3
    assert 0.3 < high < 1
    assert chosen(np.full(2048, 100.0)) == pytest.approx((-1, 3), abs=0.01)


def fragile(x):
    """One tensor carries its signal as a small ripple on a large offset, which no scaling of channels can help."""
    x = layer("offset", x, 4, 1, act=None, bias=np.full(4, 150.0))
    w = weights(4, 4, 1, 1)
    x = layer("removed", x, 4, 1, w=w, bias=-150 * w.sum((1, 2, 3)))
    for name in ("a", "bb", "ccc", "dddd", "eeeee"):
        x = layer(name, x, 32)
    return head(x)


def test_a_dominant_tensor_is_spared_even_if_an_offset_hides_its_noise(run):
    graph = graph_of(lambda x: fragile(x).inputs[0] + 1000)
    spared, whole = run(graph, scheme="static"), run(graph, spare=False)
    assert {layer.name: layer.reason for layer in spared.layers if layer.mode == "float"} == {
        "offset": "sensitive",
        "removed": "sensitive",
    }
    assert "float" not in modes(whole).values()
    assert sqnr(spared) > sqnr(whole) + 4


def test_a_target_takes_the_fewest_layers(run):
    graph = graph_of(fragile)
    assert "float" not in modes(run(graph, scheme="static", min_sqnr=5)).values()
    wanted = sqnr(run(graph, spare=False)) + 4
    report = run(graph, scheme="static", min_sqnr=wanted)
    assert report.passed
    assert sqnr(report) >= wanted
    assert [name for name, mode in modes(report).items() if mode == "float"] == ["offset", "removed"]
    assert min(report.layers, key=lambda layer: layer.output_sqnr_db).name == "offset"


def test_an_agreement_target_holds_on_other_data(run, tmp_path):
    graph = graph_of(fragile)
    report = run(graph, randn(100, *SHAPE[1:]), min_agreement=0.95)
    assert report.passed
    assert report.outputs[0].expected_agreement >= 0.95
    session, others = mnnconv.Session(tmp_path / "int8.mnn"), randn(200, *SHAPE, seed=9)
    assert np.mean([session.run({"x": x})["y"].argmax() == graph.eval([x])[0].argmax() for x in others]) >= 0.95


def test_a_target_out_of_reach_writes_nothing(tmp_path):
    schema.write(graph_of(residual), source := tmp_path / "m.mnn", source="ONNX")
    np.save(samples := tmp_path / "x.npy", randn(12, *SHAPE))
    with pytest.raises(CheckError, match="short of 120 dB"):
        mnnconv.quantize_model(source, tmp_path / "out.mnn", data=samples, min_sqnr=120)
    assert not (tmp_path / "out.mnn").exists()
    assert mnnconv.quantize_model(source, tmp_path / "out.mnn", data=samples, skip="stem").layers[0].mode == "float"


def test_skipping(run, tmp_path):
    report = run(graph_of(residual), skip=["block/*", "classes"])
    assert [layer.name for layer in report.layers if layer.reason] == ["block/depthwise", "block/project", "classes"]
    tables = {op.name: op.main for op in schema.load(tmp_path / "int8.mnn").oplists}
    assert tables["block/project"].weight is not None
    assert tables["stem"].weight is None
    with pytest.raises(UsageError, match=r"no layer 'steam' to skip.*'stem'"):
        run(graph_of(residual), skip=["steam"])
    with pytest.raises(UsageError, match="every layer is skipped"):
        run(graph_of(residual), skip=["*"])


def test_embeddings_and_shared_weights(run, tmp_path):
    shared = Const(weights(64, 64))

    def model(ids):
        x = build.take(Const(randn(1100, 64)), ids)
        for step in range(6):
            x = ops.Unary("tanh")(dense(f"step{step}", x, 64, shared))
        return x

    graph, samples = graph_of(model, (1, None), I32), np.random.default_rng(0).integers(0, 1100, (12, 7))
    report = run(graph, samples)
    assert set(modes(report).values()) == {"weights"}
    assert report.int8_bytes < 0.3 * report.float_bytes
    check_file(tmp_path / "int8.mnn", {"x": samples[:1]}, {"y": graph.eval([samples[:1]])[0]}, 0.04)


def test_dead_layers_and_narrow_integers(run, tmp_path):
    def model(x):
        dead = layer("dead", x, w=np.zeros((8, 4, 3, 3), F32), bias=-np.ones(8))
        return head(layer("after", dead, groups=8) + layer("alive", x))

    assert sqnr(run(graph_of(model), weight_limit=31, activation_limit=63)) > 18
    net = schema.load(tmp_path / "int8.mnn")
    infos = {entry.index: entry.quantInfo for entry in net.extraTensorDescribe}
    assert all(info.zero == 0 and info.scale > 0 for info in infos.values())
    results = [infos[i] for op in net.oplists for i in op.outputIndexes if i in infos and op.type != "ReLU6"]
    assert [(info.min, info.max) for info in results[-4:]] == [(0, 63)] * 3 + [(-63, 63)]
    inputs = {"x": randn(*SHAPE)}
    check_file(tmp_path / "int8.mnn", inputs, mnnconv.Session(tmp_path / "int8.mnn").run(inputs), 0.02)


def test_layers_in_a_branch_stay_float(run, caplog):
    def model(x):
        x = layer("outer", x)
        (y,) = branch(ops.Binary("gt")(build.reduce("mean", x), 0.2), lambda: [layer("inner", x)], lambda: [x])
        return head(y)

    assert modes(run(graph_of(model))) == {"outer": "int8", "classes": "weights"}
    assert "stay in float" in caplog.text


def test_what_cannot_be_quantized(run, tmp_path):
    with pytest.raises(UnsupportedError, match="nothing to quantize"):
        run(graph_of(lambda x: x * 2))
    with pytest.raises(UsageError, match="NaN or infinity on this data"):
        run(graph_of(lambda x: head(layer("a", ops.Unary("log")(x)))))
    with pytest.raises(UsageError, match="takes 10 or more"):
        run(graph_of(residual), randn(4, *SHAPE), min_sqnr=20)
    with pytest.raises(UsageError, match="--min-sqnr"):
        run(graph_of(lambda x: dense("a", x.reshape(1, -1), 1)), min_agreement=0.9)
    assert not run(graph_of(residual), randn(4, *SHAPE)).held_out
    with pytest.raises(UsageError, match="quantized already"):
        run(schema.read(tmp_path / "int8.mnn").graph)


def test_the_real_mobilenet_in_stock(shared, tmp_path):
    from mnnconv import image

    source, files = shared / "images/classifier/mobilenet_v1_0.25_224.tflite", shared / "images"
    preprocessing = {"mean": 127.5, "scale": 1 / 127.5}
    report = mnnconv.quantize_model(source, tmp_path / "int8.mnn", data=files / "calibration", **preprocessing)
    assert report.int8_bytes <= 0.3 * report.float_bytes
    session = mnnconv.Session(mnnconv.convert(source, tmp_path / "float.mnn").path)
    same = []
    for file in sorted((files / "evaluation").glob("*.jpg"))[::2]:
        inputs = {"input": image.transform(image.read(file), layout="nhwc", **preprocessing)}
        (exact,), (actual,) = session.run(inputs).values(), stock().run(tmp_path / "int8.mnn", inputs).values()
        same.append(exact.argmax() == actual.argmax())
    assert np.mean(same) >= 0.9


def detector(x):
    """A head that joins large boxes to faint scores. One feature is an outlier that only the boxes read."""
    gains = np.float32([300, *[1] * 7]).reshape(8, 1, 1, 1)
    features = ops.Unary("abs")(layer("stem", x, w=weights(8, 4, 3, 3) * gains, act=None))
    hidden = layer("neck", features, 8, 1, w=np.eye(8, dtype=F32).reshape(8, 8, 1, 1), act=None)
    classes = weights(6, 8, 1, 1) * np.float32([0, *[6] * 7]).reshape(1, 8, 1, 1)
    scores = ops.Unary("sigmoid")(layer("classes", hidden, 6, 1, w=classes, act=None, bias=[-30] * 6))
    scores.name = "scores"
    return build.concat([layer("boxes", hidden, 4, 1, act=None) + 300, scores], 1)


def test_a_target_applies_to_the_scores_beside_the_boxes(run):
    rough = run(graph_of(detector), min_sqnr=-100, equalize=False)
    assert re.match(r"\[:, [4-9]", rough.outputs[0].part)
    assert sqnr(rough) < 6
    met = run(graph_of(detector), min_sqnr=20, equalize=False)
    assert (met.passed, modes(met)["neck"]) == (True, "float")


def test_layers_stay_in_float_where_int8_would_lose_a_part(run, tmp_path):
    graph, x = graph_of(detector), randn(*SHAPE, seed=5)
    report = run(graph, equalize=False, spare=False)
    assert report.passed
    assert "neck" in [layer.name for layer in report.layers if layer.reason == "loss"]
    scores, (expected,) = stock().run(tmp_path / "int8.mnn", {"x": x})["y"][:, 4:], graph.eval([x])
    assert np.linalg.norm(scores - expected[:, 4:]) < 0.3 * np.linalg.norm(expected[:, 4:])


def test_a_severe_loss_writes_nothing_unless_a_limit_allows_it(tmp_path):
    """The one layer has a large weight for a tiny feature, so the weights that matter round to zero."""
    w = np.concatenate([np.full((8, 1), 1e4, F32), randn(8, 15)], 1)
    schema.write(graph_of(lambda x: dense("only", x, 8, w), (1, 16)), source := tmp_path / "m.mnn", source="ONNX")
    np.save(data := tmp_path / "x.npy", randn(40, 16) * np.float32([1e-6, *[1] * 15]))
    with pytest.raises(CheckError, match="severe loss: the error of 'y'"):
        mnnconv.quantize_model(source, tmp_path / "int8.mnn", data=data, equalize=False)
    assert not (tmp_path / "int8.mnn").exists()
    assert mnnconv.quantize_model(source, tmp_path / "int8.mnn", data=data, equalize=False, min_sqnr=-10).passed
