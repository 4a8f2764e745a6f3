"""Stock's sparse form of float weights."""

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings
from tests.support import check_file, randn
from tests.support.checks import assert_close
from tests.support.commands import mnnconv, save_onnx
from tests.support.layers import conv, dense, graph_of


def thinned(block, share=0.1):
    """It keeps that share of the runs of `block` outputs, and leaves the second and the last run empty."""

    def edit(w, bias):
        keeps = np.random.default_rng(0).random((-(-len(w) // block), *w.shape[1:])) < share
        keeps[[1, -1]] = False
        w *= keeps.repeat(block, 0)[: len(w)]

    return edit


def blocks(path):
    """The block size of each convolution, or 0 for a dense one."""
    forms = [op.main.sparseParameter for op in schema.load(path).oplists if op.type.startswith("Convolution")]
    return [next(arg.i for arg in form.args if arg.key == "sparseBlockOC") if form else 0 for form in forms]


CASES = {
    "single weights": (lambda x: conv(x, 61, edit=thinned(1)), [1]),
    "blocks": (lambda x: conv(x, 24, 3, edit=thinned(4, 0.3)), [4]),
    "blocks and a rest": (lambda x: conv(x, 23, edit=thinned(4, 0.3)), [4]),
    "dense layer": (lambda x: dense(x.reshape(70, -1), 42, edit=thinned(1)), [1]),
    "too few rows": (lambda x: dense(x.reshape(2, -1), 18, edit=thinned(1)), [0]),
    "too few zeros": (lambda x: conv(x, 24, edit=thinned(1, 0.5)), [0]),
    "only zeros": (lambda x: conv(x, 8, edit=thinned(1, 0)), [0]),
    "groups": (lambda x: conv(conv(x, 12, 3, groups=12, edit=thinned(1)), 24, 3, groups=2, edit=thinned(1)), [0, 0]),
}


@pytest.mark.parametrize("case", CASES)
def test_sparse_weights_give_the_same_results(tmp_path, case):
    model, expected = CASES[case]
    graph, x, path = graph_of(model, (2, 12, 7, 5)), randn(2, 12, 7, 5), tmp_path / "sparse.mnn"
    schema.write(graph, path, source="ONNX", sparse=True)
    assert blocks(path) == expected
    check_file(path, {"x": x}, {"y": graph.eval([x])[0]})


def test_stocks_low_memory_mode_takes_them(tmp_path):
    graph, x, path = graph_of(CASES["blocks"][0], (2, 12, 7, 5)), randn(2, 12, 7, 5), tmp_path / "sparse.mnn"
    schema.write(graph, path, source="ONNX", sparse=True)
    with Stock(StockSettings(memory="low")) as stock:
        assert_close(stock.run(path, {"x": x})["y"], graph.eval([x])[0])


@pytest.mark.parametrize("flags", [[], ["--saveExternalData"]])
def test_the_flag_shrinks_a_file(tmp_path, flags):
    w, x = randn(128, 96) * (randn(128, 96, seed=1) > 1.3), randn(50, 128)
    source = save_onnx(tmp_path / "m.onnx", "m (float[50,128] x) => (float[50,96] y) { y = MatMul(x, w) }", w=w)
    ran = mnnconv("convert", source, "--detectSparseSpeedUp", "--json", *flags)
    assert ran.json["size_bytes"] < w.nbytes / 4
    check_file(tmp_path / "m.mnn", {"x": x}, {"y": x @ w})


def test_the_flag_says_when_it_finds_nothing(tmp_path):
    source = save_onnx(tmp_path / "m.onnx", "m (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }", w=randn(8, 8))
    assert "all are dense" in mnnconv("convert", source, "--detectSparseSpeedUp").err
