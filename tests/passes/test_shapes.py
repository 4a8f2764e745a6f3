import logging

import numpy as np
import pytest

from mnnconv import passes
from mnnconv.ir import BOOL, F32, I32, I64, U8, Const, Graph, Type, build, ops, specialize
from tests.passes.helpers import assert_same, conv, kinds, optimized, tensor, weights


def test_a_target_from_the_inputs_own_shape_becomes_a_constant():
    x = tensor(None, None, 12)
    shape = ops.Shape()(x).astype(I64)
    graph = optimized(x, ops.RELU(x).reshape(build.take(shape, 0), build.take(shape, 1), -1, 4))
    assert kinds(graph) == ["Clip", "Reshape"]
    assert graph.results[0].inputs[1].items == (0, 0, 3, 4)


def test_a_target_with_two_moved_sizes_stays_dynamic():
    x = tensor(None, None, 3)
    assert "Shape" in kinds(optimized(x, x.reshape(x.dim(1), x.dim(0), 3)))


def test_a_flattened_product_becomes_one_dense_layer():
    x = tensor(None, None, 6)
    y = ops.MatMul()(x.reshape(x.dim(0) * x.dim(1), 6), weights(6, 5)).reshape(x.dim(0), x.dim(1), 5)
    assert kinds(optimized(x, ops.RELU(y + weights(5)))) == ["Dense"]


@pytest.mark.parametrize(
    ("chain", "casts"), [((I32, I64, I32), 0), ((BOOL, F32, I32), 1), ((F32, I32, F32), 2), ((I32, U8, I32), 2)]
)
def test_only_a_lossless_cast_is_skipped(chain, casts):
    x = tensor(9, dtype=chain[0])
    assert len(optimized(x, x.astype(chain[1]).astype(chain[2])).nodes) == casts


def test_arithmetic_that_does_nothing_goes_unless_it_broadcasts():
    x = tensor(None, 1)
    assert kinds(optimized(x, (x * 1.0 + 0.0) * 0.8 / 0.8)) == []
    assert kinds(optimized(x, x + np.zeros(3, F32))) == ["add"]


def test_duplicates_merge_but_constants_that_differ_in_one_place_do_not():
    x, w = tensor(2, 40), weights(40, 40)
    other = w.copy()
    other[3, 1] += 1
    graph = optimized(x, *(ops.MatMul()(x, each) for each in (w, w.copy(), other)), level=0)
    assert kinds(graph) == ["Dense", "Dense"]


def test_tidy_finds_a_dense_layer_and_keeps_its_weights_for_every_shape():
    x = tensor(None, None, 6)
    y = conv(x.reshape(-1, 6, 1, 1), 5, 1).reshape(x.dim(0), x.dim(1), 5) * weights(5)
    graph = Graph([x], {"y": y})
    fixed = [passes.tidy(specialize(graph, [Type(F32, (n, 3, 6))])) for n in (2, 4)]
    assert_same(graph, passes.tidy(graph))
    assert [kinds(each) for each in (passes.tidy(graph), *fixed)] == [["Dense", "mul"]] * 3
    assert fixed[0].nodes[0].inputs[1] is fixed[1].nodes[0].inputs[1]


def test_a_long_chain_needs_no_recursion():
    x = y = tensor(None, 2)
    for _ in range(1500):
        y = ops.Unary("tanh")(y.transpose((1, 0)))
    assert kinds(optimized(x, y * Const(2.0))) == ["tanh"] * 1500 + ["mul"]


def test_sweeps_are_logged(caplog):
    x = tensor(2)
    with caplog.at_level(logging.DEBUG, "mnnconv.passes"):
        optimized(x, ops.RELU(x + 0.0))
    assert caplog.messages == ["rules: 2 -> 1 nodes (simplify_with_number x1)"]
