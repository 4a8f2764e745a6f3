import numpy as np
import pytest

from mnnconv.ir import F32, I32, Graph, Type, Value, ops
from mnnconv.metrics.comparison import Tolerance, compare
from mnnconv.metrics.meter import ErrorMeter
from mnnconv.metrics.parts import OutputParts, region

SCALE, ZERO = np.float32(1 / 64), np.int8(0)
AFTER = {
    "nothing": lambda y: y,
    "transpose": lambda y: y.transpose([0, 2, 1]),
    "flatten": lambda y: y.transpose([0, 2, 1]).reshape(1, -1),
    "concat": lambda y: ops.Concat(2)(y, y * 2).unsqueeze(0),
    "elementwise": lambda y: ops.RELU(1.5 * y),
    "int8": lambda y: ops.Dequantize()(ops.Quantize()(y, SCALE, ZERO), SCALE, ZERO),
    "slice": lambda y: y.slice(1, 2).slice(2, 1, y.dim(2) - 1),
    "best rows": lambda y: ops.Gather(2)(
        y, ops.NonZero()(ops.Binary("gt")(y.slice(1, 0, 1), 0.5)).slice(1, 2).squeeze(1)
    ),
}


def head(after, length=None):
    """Its parts are of like scale, so only the graph shows them."""
    x, scores = Value(Type(F32, (1, 40, length)), "x"), Value(Type(F32, (1, 1, length)), "scores")
    return Graph([x, scores], {"y": after(ops.Concat(1)(x, scores))})


def arrays(length):
    rng = np.random.default_rng(length)
    return [rng.uniform(0.1, 1, (1, channels, length)).astype(F32) for channels in (40, 1)]


@pytest.mark.parametrize("length", [30, None])
@pytest.mark.parametrize("after", AFTER)
def test_a_concat_shows_its_parts_through_later_ops(after, length):
    graph, (x, scores) = head(AFTER[after], length), arrays(30)
    (expected,), (actual,) = graph.eval([x, scores]), graph.eval([x, scores * np.float32(1.1)])
    partition = OutputParts(graph).at([x.shape, scores.shape])["y"]
    result = compare("y", actual, expected, Tolerance(5e-2), partition)
    assert result.rel_l2 == pytest.approx(0.1, rel=0.1)
    assert "(from 'scores')" in result.failure


def test_parts_add_up_over_samples_of_different_shapes():
    graph, meter = head(AFTER["flatten"]), ErrorMeter()
    parts = OutputParts(graph)
    for length, factor in (10, 1), (20, 0), (10, 1):
        x, scores = np.ones((1, 40, length), F32), np.ones((1, 1, length), F32)
        partition = parts.at([x.shape, scores.shape])["y"]
        meter.add(*graph.eval([x, scores * factor]), *graph.eval([x, scores]), partition)
    assert meter.worst().rel_l2 == pytest.approx(0.5**0.5)


def test_lists_of_any_length_keep_their_columns():
    rows = Value(Type(I32, (9,)), "rows")
    table = ops.NonZero()(rows).astype(F32)
    found = ops.Concat(1)(table, table * 2)
    partition = OutputParts(Graph([rows], {"y": ops.Concat(0)(found, found)})).at([(9,)])["y"]
    assert partition.labels.tolist() == [[0, 1]]


def test_an_op_that_mixes_the_parts_ends_them():
    assert OutputParts(head(ops.Softmax(1), 5)).at([(1, 40, 5), (1, 1, 5)]) == {}


def test_a_part_that_cancels_to_rounding_noise_passes():
    graph, (x, noise) = head(AFTER["nothing"], 30), arrays(30)
    (expected,), (actual,) = (graph.eval([x * 320, (noise - 0.5) * scale]) for scale in (3e-5, -3e-5))
    assert compare("y", actual, expected, Tolerance(), OutputParts(graph).at([x.shape, noise.shape])["y"]).passed


@pytest.mark.parametrize(("factor", "passed"), [(1.2, True), (0, False)])
def test_between_int8_engines_a_part_of_like_scale_fails_only_if_it_is_lost(factor, passed):
    graph, (x, level) = head(AFTER["nothing"], 30), arrays(30)
    (expected,), (actual,) = (graph.eval([x * 9, -2 * level * scale]) for scale in (1, factor))
    partition = OutputParts(graph).at([x.shape, level.shape])["y"]
    assert compare("y", actual, expected, Tolerance(5e-2), partition, quantized=True).passed == passed


@pytest.mark.parametrize(
    ("mask", "text"),
    [
        ([[[0], [1], [1]]], "[:, 1:3]"),
        ([1, 0, 1, 1], "[(0, 2:4)]"),
        ([1, 0] * 5, "[(0, 2, 4, ...)]"),
        ([[1, 0], [0, 1]], ""),
    ],
)
def test_regions(mask, text):
    assert region(np.array(mask, bool)) == text
