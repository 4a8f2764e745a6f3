import itertools

import numpy as np
import pytest

from mnnconv.runtime.planning.view import View, merge_axes

MEMORY = np.arange(48, dtype=np.int32)


def elements(tensor):
    return MEMORY[tensor.offset + np.tensordot(tensor.strides, np.indices(tensor.shape), 1)]


@pytest.mark.parametrize("perm", list(itertools.permutations(range(4))), ids=str)
def test_a_reshape_is_a_view_exactly_when_numpy_makes_one(perm):
    tensor = View.empty((2, 1, 6, 4)).slice(2, None, None, -2).transpose(perm)
    array = MEMORY.reshape(2, 1, 6, 4)[:, :, ::-2].transpose(perm)
    np.testing.assert_array_equal(elements(tensor), array)
    for shape in [(24,), (6, 4), (2, 12), (4, 1, 6), (2, 3, 2, 2), (3, 8), (2, 2, 3, 2)]:
        view, expected = tensor.reshape(shape), array.reshape(shape)
        assert (view is not None) == np.shares_memory(expected, MEMORY)
        if view:
            np.testing.assert_array_equal(elements(view), expected)


def test_axes_merge_only_where_every_view_allows():
    assert merge_axes((2, 3, 1, 4), (12, 4, 99, 1)) == [[24, 1]]
    assert merge_axes((2, 3, 4), (12, 4, 1), (0, 0, 1)) == [[4, 1, 1], [6, 4, 0]]


def test_the_pitch_of_a_slice_of_channels():
    image = View.empty((2, 3, 8))
    assert image.slice(2, 1, 5).pitch == 8
    assert image.slice(1, 0, 2).pitch is None
    assert image.slice(2, 0, None, 2).pitch is None
