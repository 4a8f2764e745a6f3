"""Each layer gets the scheme that suits it, and what runs the file is told which memory mode that takes."""

import subprocess
import sys

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import UsageError
from mnnconv.ir import build, named, ops
from mnnconv.quantize.costs import Costs
from mnnconv.quantize.placement import place
from mnnconv.quantize.schemes import Planner, Scheme
from mnnconv.quantize.smoothing import _factors
from tests.quantize.test_quantizer import dense, graph_of, layer, modes, sqnr, weights
from tests.support import check_file, randn
from tests.support.checks import stock
from tests.support.commands import mnnconv as command
from tests.support.int8 import int8_ops

WIDTH, TOKENS = 128, 24
SILU, GELU = ops.Unary("silu"), ops.Unary("gelu")


def norm(x, gamma=1):
    return ops.LayerNorm(x.rank - 1, 1e-5)(x, np.ones(WIDTH, np.float32) * gamma, np.zeros(WIDTH, np.float32))


def encoder(x):
    """The first norm has an outlier channel."""
    outlier = np.float32([80] + [1] * (WIDTH - 1))
    hidden = GELU(dense("up", norm(x, outlier), 2 * WIDTH, weights(2 * WIDTH, WIDTH) / outlier))
    x = x * 0.1 + dense("down", hidden, WIDTH)
    return norm(x + dense("mix", x, WIDTH))


def tokens(count, seed=9):
    return randn(count, 1, TOKENS, WIDTH, seed=seed)


@pytest.fixture
def run(tmp_path):
    def quantized(graph, samples, **options):
        schema.write(graph, tmp_path / "float.mnn", source="ONNX")
        np.save(data := tmp_path / "x.npy", samples)
        return mnnconv.quantize_model(tmp_path / "float.mnn", tmp_path / "int8.mnn", data=data, threads=1, **options)

    return quantized


def planner_of(graph):
    return Planner(Costs(graph, {}), (), may_be_dynamic=True)


def test_a_transformer_is_dynamic_and_the_report_tells_stocks_error(run, tmp_path):
    graph, others = graph_of(encoder, (1, None, WIDTH)), tokens(4, seed=1)
    np.save(tmp_path / "others.npy", others)
    report = run(graph, tokens(12), validation=tmp_path / "others.npy")
    assert (set(modes(report).values()), report.stock_memory) == ({"dynamic"}, "low")
    assert report.stock_normal_memory_seconds > 0
    (output,) = report.outputs
    assert output.agreement is None
    exact = np.concatenate([graph.eval([x])[0] for x in others])
    actual = np.concatenate([stock(memory="low").run(tmp_path / "int8.mnn", {"x": x})["y"] for x in others])
    assert output.rel_l2 == pytest.approx(np.linalg.norm(actual - exact) / np.linalg.norm(exact), rel=0.05)
    cosines = np.vecdot(actual, exact) / np.linalg.norm(actual, axis=2) / np.linalg.norm(exact, axis=2)
    assert 1 - output.cosine == pytest.approx(1 - cosines.mean(), rel=0.1)
    check_file(tmp_path / "int8.mnn", {"x": others[0]}, {"y": exact[:1]}, 0.03)


def test_the_commands_name_and_use_the_memory_mode(tmp_path):
    source, path = tmp_path / "float.mnn", tmp_path / "int8.mnn"
    schema.write(graph_of(encoder, (1, TOKENS, WIDTH)), source, source="ONNX")
    np.save(data := tmp_path / "x.npy", tokens(12))
    assert "Memory_Low" in command("quantize", source, "-o", path, "--data", data).out

    def bench(*flags):
        return command("bench", path, "--stock", "--runs", "1", "--json", *flags).json["stock"]["memory"]

    assert (bench(), bench("--stock-memory", "normal")) == ("low", "normal")
    np.save(sample := tmp_path / "sample.npy", tokens(1)[0])
    check = ("verify", path, "--against", path, "--input", sample, "--stock")
    assert command(*check).code == 0
    assert command(*check, "--max-rel-l2", "1e-3").code == 1
    assert command(*check, "--max-rel-l2", "1e-3", "--stock-memory", "normal").code == 0
    program = command("inspect", path).out.partition("# To run it in stock MNN:")[2]
    assert '{"memory": 2}' in program
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_a_norm_tames_its_outlier_channel_with_no_new_op(run, tmp_path):
    graph = graph_of(encoder, (1, TOKENS, WIDTH))
    assert sqnr(run(graph, tokens(12), equalize=False)) + 8 < sqnr(run(graph, tokens(12)))
    kinds = [[op.type for op in schema.load(tmp_path / name).oplists] for name in ("float.mnn", "int8.mnn")]
    assert kinds[0] == kinds[1]


def test_a_channel_that_was_silent_keeps_its_weights():
    rng = np.random.default_rng(0)
    peaks = np.float32([200, 0, 0, 0, 0.01, *[3] * 27])
    factors = _factors(peaks, rng.random((50, 32), np.float32) * peaks, rng.random((16, 32), np.float32), 1.1)
    assert factors[0] > 3
    assert (factors[1:] == 1).all()


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"scheme": "static"}, {"int8", "weights"}),
        ({"scheme": "weights"}, {"weights"}),
        ({"target_version": "3.0"}, {"int8", "weights"}),
    ],
)
def test_other_schemes_need_no_setting(run, tmp_path, options, found):
    report = run(graph_of(encoder, (1, TOKENS, WIDTH)), tokens(12), **options)
    assert (set(modes(report).values()), report.stock_memory) == (found, "normal")
    assert "mnnconv.memory" not in schema.read(tmp_path / "int8.mnn").metadata


def test_dynamic_layers_are_refused_for_an_old_release(run):
    with pytest.raises(UsageError, match=r"need MNN 3\.2\.0"):
        run(graph_of(encoder, (1, TOKENS, WIDTH)), tokens(12), scheme="dynamic", target_version="3.0")


def cross_stage(x):
    def unit(name, x, outputs, kernel):
        y = layer(name, x, outputs, kernel, act=None)
        with named(f"{name}/silu"):
            return SILU(y)

    first, second = build.split(unit("split", unit("stem", x, 16, 3), 128, 1), 1, [64, 64])
    third = second + unit("inner", second, 64, 3)
    return layer("head", unit("join", build.concat([first, second, third], 1), 64, 1), 8, 1, act=None)


def test_a_convolutional_network_is_static_through_its_activations(run, tmp_path):
    graph, x = graph_of(cross_stage, (1, 3, 12, 12)), randn(1, 3, 12, 12, seed=1)
    report = run(graph, randn(12, 3, 12, 12))
    assert report.stock_memory == "normal"
    assert (report.layers[0].name, report.layers[0].reason) == ("stem", "speed")
    assert {modes(report)[name] for name in ("inner", "inner/silu", "join")} == {"int8"}
    assert {"UnaryOp", "BinaryOp", "Concat"} <= set(int8_ops(tmp_path / "int8.mnn"))
    check_file(tmp_path / "int8.mnn", {"x": x}, {"y": graph.eval([x])[0]}, 0.06)


def test_a_thin_layer_between_float_ops_does_not_pay_for_its_conversions():
    def model(x):
        x = ops.Unary("sin")(layer("thin", x, 4, 1))
        return layer("last", layer("wider", layer("wide", x, 64), 64), 4, 1)

    planner = planner_of(graph_of(model, (1, 4, 32, 32)))
    assert [node.name for node in planner.placement(planner.choose("auto")).results] == ["wide", "wider"]


def test_the_noisy_layers_give_up_their_static_ranges_only_as_far_as_time_allows():
    def model(x):
        for name in ("a", "bb", "ccc", "dddd", "last"):
            x = layer(name, x, 64)
        return x

    planner = planner_of(graph := graph_of(model, (1, 64, 16, 16)))
    first, *rest = place(graph).results
    noises = {frozenset([first]): 0.05, frozenset(rest): 0.005}
    limit = planner.time_limit(Scheme())
    assert planner.relaxed(Scheme(), noises, 0.01, limit).unrounded == {first}
    assert planner.relaxed(Scheme(), noises, 0.001, limit).unrounded == {first}
    assert not planner.relaxed(Scheme(), noises, 0.1, limit).unrounded


def test_one_range_for_all_positions_is_given_up_where_it_ruins_the_faint_ones(run):
    def model(x):
        for name in ("a", "bb", "ccc", "dddd"):
            x = layer(name, x, WIDTH, 1, bias=np.zeros(WIDTH))
        return norm(layer("last", x, WIDTH, 1, bias=np.zeros(WIDTH)).transpose((0, 2, 3, 1)))

    graph, samples = graph_of(model, (1, WIDTH, 4, 4)), randn(12, WIDTH, 4, 4)
    samples[..., 0, 0] *= 30
    report = run(graph, samples)
    assert (set(modes(report).values()), report.stock_memory) == ({"dynamic"}, "low")
    assert sqnr(report) > sqnr(run(graph, samples, scheme="static", min_sqnr=0)) + 12
