import numpy as np
import pytest

from mnnconv.data.inputs import Inputs
from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.ir import BOOL, F32, I64, U8, Graph, Type, Value, ops
from tests.support import randn


def value(name, *shape, dtype=F32):
    return Value(Type(dtype, shape), name)


def passing(*inputs):
    return Graph.positional(inputs, inputs)


def shapes(graph, **options):
    return [array.shape for array in Inputs(**options).make(graph).values()]


def test_dynamic_sizes_are_usual_ones():
    graph = passing(value("nchw", None, 3, None, None), value("nhwc", None, None, None, 3), value("text", None, None))
    assert shapes(graph) == [(1, 3, 224, 224), (1, 224, 224, 3), (1, 64)]
    assert shapes(graph, shapes={"text": (None, 5)})[2] == (1, 5)


def test_open_sizes_follow_those_given():
    graph = passing(value("ids", None, None), value("mask", None, None), value("image", None, 3, 8, 8))
    assert shapes(graph, shapes={"ids": (2, 9)}) == [(2, 9), (2, 9), (2, 3, 8, 8)]
    assert shapes(passing(value("photo", None, None, 3))) == [(224, 224, 3)]


def test_sizes_that_the_graph_refuses_are_passed_over():
    x, state = value("x", None, None, None, None), value("state", 2, None, 4)
    y = ops.MatMul()(x, randn(3, 4))
    joined = ops.Concat(0)(ops.Reduce("sum", (1, 2))(y).reshape(1, -1, 4), state)
    assert shapes(Graph([x, state], {"y": joined})) == [(1, 224, 224, 3), (2, 1, 4)]


def test_when_no_size_fits_it_asks_for_one():
    x = value("x", 1, None)
    with pytest.raises(UsageError, match="--inputShape"):
        shapes(Graph([x], {"y": ops.MatMul()(x, randn(77, 2))}))


def test_integers_stay_within_the_tables_that_they_index():
    ids, kinds = value("ids", 8, 64, dtype=I64), value("kinds", 8, 64, dtype=I64)
    y = ops.Gather(0)(randn(30, 2), ids.reshape(-1).astype(np.int32)), ops.Gather(0)(randn(2, 2), kinds)
    made = Inputs().make(Graph.positional([ids, kinds], y))
    assert [(a.dtype, set(a.flat)) for a in made.values()] == [(I64, set(range(30))), (I64, {0, 1})]


def test_masks_settings_and_pixels():
    rate = value("rate", dtype=I64)
    others = value("attention_mask", 1, 4, dtype=I64), value("keep_prob"), value("train", dtype=BOOL)
    pixels = value("pixels", 64, 64, dtype=U8)
    made = Inputs().make(Graph([rate, *others, pixels], {"y": ops.Binary("eq")(rate, 8000)}))
    assert [array.tolist() for array in made.values()][:4] == [8000, [[1, 1, 1, 0]], 1, False]
    assert (made["pixels"].min(), made["pixels"].max()) == (0, 255)


def test_a_range_with_no_name_is_for_the_floats():
    made = Inputs(ranges={"": (5, 6)}).make(passing(value("x", 9), value("n", 9, dtype=I64)))
    assert made["x"].min() >= 5 > made["n"].max()
    with pytest.raises(UsageError, match="300 does not fit in uint8"):
        Inputs(ranges={"x": (300, 300)}).make(passing(value("x", 1, dtype=U8)))


def test_arrays_by_name_or_by_position(tmp_path):
    graph = passing(value("a", 2), value("b/c:0", None))
    a, b = np.array([1, 2], ">f8"), np.asfortranarray([3.0])
    np.savez(tmp_path / "named.npz", **{"b/c:0": b, "a": a})
    np.savez_compressed(tmp_path / "ordered.npz", a, b)
    for name in "named.npz", "ordered.npz":
        made = Inputs([("", tmp_path / name)]).make(graph)
        assert [(n, x.dtype, x.tolist()) for n, x in made.items()] == [("a", F32, [1, 2]), ("b/c:0", F32, [3])]


def test_wrong_files(tmp_path):
    graph, path = passing(value("left", 2), value("right", 2)), tmp_path / "x.npy"
    np.save(path, randn(2))
    for files, words in [([("", path)], "say which"), ([("lft", path)], "'left'"), ([("left", path)] * 2, "twice")]:
        with pytest.raises(UsageError, match=words):
            Inputs(files).make(graph)
    whole = path.read_bytes()
    np.save(path, np.array([{}]), allow_pickle=True)
    for content, words in [(path.read_bytes(), "Python objects"), (whole[:-2], "cut short"), (b"1,2", "not an .npy")]:
        path.write_bytes(content)
        with pytest.raises(InvalidModelError, match=words):
            Inputs([("left", path)]).make(graph)


def test_a_guessed_scalar_is_announced(caplog):
    Inputs(ranges={"given": (3, 3)}).make(passing(value("x", 2), value("min_size"), value("given")))
    assert caplog.messages == ["input 'min_size' is taken to be 0.5; --range NAME:VALUE sets it"]
