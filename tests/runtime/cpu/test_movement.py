import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mnnconv.errors import InvalidModelError
from mnnconv.ir import BOOL, F32, I32, U8, Const, build, ops
from tests.runtime.cpu.harness import interleaved, trace
from tests.support import randn


def numbered(*shape, dtype=F32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [F32, I32, U8], ids=str)
def test_transposes(check, dtype):
    for shape in [(2, 35, 17), (3, 1, 130), (70, 2, 67)]:
        check(lambda x: [x.transpose(perm) for perm in itertools.permutations(range(3))], numbered(*shape, dtype=dtype))


def _transpose(x, draw):
    return x.transpose(draw(st.permutations(range(x.rank))))


def _slice(x, draw):
    axis = draw(st.integers(0, x.rank - 1))
    return x.slice(axis, draw(st.integers(0, x.shape[axis] - 1)), None, draw(st.sampled_from([1, 2, -1])))


def _reshape(x, draw):
    size = x.type.size
    first = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    second = draw(st.sampled_from([n for n in range(1, size + 1) if size // first % n == 0]))
    return x.reshape(first, second, -1)


def _concat(x, draw):
    return build.concat(draw(st.permutations([x, -x, x * x])), draw(st.integers(0, x.rank - 1)))


def _broadcast(x, draw):
    return ops.Broadcast()(x.unsqueeze(1), [2, *x.shape[1:]])


def _take(x, draw):
    return build.take(x, draw(st.sampled_from([[0], [-1, 0], [[0, -1]]])), draw(st.integers(0, x.rank - 1)))


def _sum(x, draw):
    return x + build.reduce("max", x, draw(st.sets(st.integers(0, x.rank - 1), min_size=1)), keepdims=True)


@settings(max_examples=20)
@given(st.data())
def test_chains_of_views(check, data):
    def chain(x):
        values = [x]
        for move in data.draw(st.lists(st.sampled_from(MOVES), min_size=2, max_size=5)):
            values.append(move(values[-1], data.draw))
        return [values[-1], data.draw(st.sampled_from(values))]

    check(chain, randn(2, 3, 6))


MOVES = [_transpose, _slice, _reshape, _concat, _broadcast, _take, _sum]


def test_a_channel_shuffle_is_one_copy(check):
    def shuffle(x):
        return x.reshape(2, 2, 29, 3, 4).transpose((0, 2, 1, 3, 4)).reshape(2, 58, 3, 4)

    assert check(interleaved(shuffle), numbered(2, 3, 4, 58)) == ["copy"]


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
def test_pad(check, mode):
    for dtype in (F32, U8, BOOL):
        x = numbered(3, 4, 19, dtype=dtype)
        check(lambda x: build.pad(x.transpose((0, 2, 1)), [(2, 0), (1, 18), (3, 2)], mode, fill=7), x)


def test_tile(check):
    check(lambda x: ops.Tile()(x.transpose((1, 0, 2)), [2, 1, 3]), numbered(3, 4, 5))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather(check, axis):
    indices = np.array([[0, -1, 2], [-3, 1, 1]], I32)
    for dtype in (F32, U8):
        x = numbered(4, 3, 21, dtype=dtype)
        check(lambda x, i: [build.take(x, i, axis), build.take(x.transpose((2, 0, 1)), i, axis)], x, indices)
        check(lambda i, x=x: build.take(Const(x), i, axis), np.array(2, I32))
        check(lambda x: [build.take(x, -2, axis), build.take(x, indices.astype(np.int64), axis)], x)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_gather_and_scatter_by_coordinates(check, depth):
    x, indices = numbered(4, 3, 21), np.array([[[0, 2, -1], [-1, 0, 5]], [[2, -2, 20], [0, 2, 20]]], I32)[..., :depth]
    check(ops.GatherND(), x, indices)
    updates = randn(2, 2, *x.shape[depth:])
    check(lambda x, i, updates: [ops.ScatterND()(x, i, updates), x * 2.0], x, indices, updates)
    check(lambda x: ops.ScatterND()(-x, indices.astype(np.int64), updates), x)


@pytest.mark.parametrize("index", [5, -6, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_is_an_error(backend, index):
    good = np.zeros(40, I32)
    program = backend.compile(trace(lambda i: build.take(Const(randn(5, 9)), i), good))
    with pytest.raises(InvalidModelError, match="out of range"):
        program.run([np.append(good[1:], np.int32(index))])
    np.testing.assert_array_equal(program.run([good])[0], randn(5, 9)[good])


def test_outputs_are_fresh_arrays(backend):
    x = randn(3, 4)
    graph = trace(lambda x: [x, y := -x, y, y.reshape(12), Const(randn(2))], x)
    results = backend.compile(graph).run([x])
    for actual, expected in zip(results, graph.eval([x]), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, *results], 2))
