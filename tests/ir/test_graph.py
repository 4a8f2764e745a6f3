import gc
import weakref

import numpy as np
import pytest

from mnnconv import UnsupportedError
from mnnconv.ir import (
    F32,
    I32,
    I64,
    Const,
    Graph,
    ShapeError,
    Type,
    Value,
    branch,
    build,
    constant,
    loop,
    named,
    ops,
    rewrite,
    specialize,
)
from tests.support import randn


def image(*shape):
    return Value(Type(F32, shape), "x")


def kinds(graph):
    return [type(node.op).__name__ for node in graph.nodes]


def test_constants_fold_as_ops_are_applied():
    y = (Const([1.0, 2.0]) * 3 + 1).reshape(2, 1)
    assert isinstance(y, Const)
    assert y.array.tolist() == [[4], [7]]


def test_a_large_fill_and_quantized_weights_stay_ops():
    fill = build.full((1024, 1024), 2)
    weights = ops.Dequantize()(np.int8([2, 4]), 0.5, np.int8(0))
    assert not isinstance(fill, Const)
    assert not isinstance(weights, Const)
    assert constant(weights).tolist() == [1, 2]
    assert constant(image(2) + weights) is None


def test_known_sizes_survive_shape_arithmetic_on_unknown_ones():
    x = image(None, 12, None, 5)
    shape = ops.Shape()(x).astype(I64)
    y = x.reshape(shape.slice(0, 0, 1), build.take(shape, 1) // 4, 4, -1)
    assert y.shape == (None, 3, 4, None)
    fixed = specialize(Graph([x], {"y": y}), [Type(F32, (2, 12, 7, 5))])
    assert kinds(fixed) == ["Reshape"]
    assert fixed.outputs["y"].shape == (2, 3, 4, 35)


def test_a_small_selection_from_a_tensor_of_unknown_size():
    assert ops.Select()(np.ones((3, 1), bool), image(None, 4), 0).shape == (3, 4)


def test_python_numbers_adopt_the_tensors_dtype_but_tensors_do_not_mix():
    counts = Value(Type(I64, (2,)))
    assert ((image(2) + 1).dtype, (counts + np.int32(1)).dtype) == (F32, I64)
    with pytest.raises(ShapeError, match="cannot mix float32 and int64"):
        image(2) + counts


def test_narrowing_a_constant_never_wraps():
    with pytest.raises(UnsupportedError, match="4294967296 does not fit"):
        Const(np.int64([1, 2**32])).astype(I32)


def test_a_rewrite_keeps_names_and_counts_readers():
    x = image(3)
    with named("act"):
        hidden = ops.Unary("tanh")(x)
    hidden.name = "hidden"
    seen = []

    def rule(node):
        seen.append([v.uses for v in node.inputs])
        return ops.Unary("sin")(*node.inputs) if node.op == ops.Unary("tanh") else None

    graph = rewrite(Graph([x], {"y": hidden * hidden, "h": hidden}), rule)
    first = graph.nodes[0]
    assert (first.op.kind, first.name, first.output.name) == ("sin", "act", "hidden")
    assert seen == [[1], [3, 3]]
    assert rewrite(graph, lambda node: None) is graph


def test_a_long_chain_needs_no_recursion_and_frees_its_weights_at_once():
    x, weights = image(2), randn(2)
    y = x + weights
    for _ in range(5000):
        y = -y
    graph = specialize(Graph([x], {"y": y}), [x.type])
    np.testing.assert_array_equal(graph.eval([np.zeros(2, F32)])[0], weights)
    alive = weakref.ref(weights)
    gc.disable()
    try:
        del y, graph, weights
        assert alive() is None
    finally:
        gc.enable()


def test_a_loop_captures_outer_values_and_relaxes_a_growing_shape():
    x = image(1, 2)
    doubled = x * 2
    grown, counters = loop(3, True, [x], lambda i, rows: (True, [build.concat([rows, doubled], 0)], [i]))
    assert (grown.shape, counters.shape) == ((None, 2), (3,))
    rows, counts = Graph([x], {"rows": grown, "counts": counters}).eval([np.ones((1, 2), F32)])
    assert (rows[:, 0].tolist(), counts.tolist()) == ([1, 2, 2, 2], [0, 1, 2])


def test_a_branch_on_a_size_disappears_once_the_size_is_known():
    x = image(None)
    (y,) = branch(ops.Binary("gt")(x.dim(0), 2), lambda: [x + 1], lambda: [-x])
    graph = Graph([x], {"y": y})
    assert [graph.eval([np.ones(n, F32)])[0][0] for n in (3, 2)] == [2, -1]
    assert kinds(specialize(graph, [Type(F32, (2,))])) == ["Unary"]


def test_a_rule_with_a_root_sees_only_those_ops_and_the_rest_still_follows():
    x, seen = Value(Type(F32, (2,)), "x"), []

    def rule(node):
        seen.append(node.op)
        return node.inputs[0]

    graph = rewrite(Graph([x], {"y": -(-x + 1)}), rule, ops.Binary)
    assert seen == [ops.Binary("add")]
    assert [node.op for node in graph.nodes] == [ops.Unary("neg")] * 2
