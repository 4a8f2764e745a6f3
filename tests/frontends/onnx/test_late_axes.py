"""Axes that are inputs, and sequences whose length is: one file serves every value."""

import numpy as np
import pytest

from tests.frontends.onnx.models import check, parse, single
from tests.support import randn

X = randn(2, 3, 4)


def check_runs(op, x, *runs, **settings):
    """Each run gives the inputs after `x`."""
    runs = [[None if item is None else np.asarray(item) for item in run] for run in runs]
    model, feeds = single(op, x, *runs[0], **settings)
    check(model, *(feeds | {f"x{i}": item for i, item in enumerate(run, 1) if item is not None} for run in runs))


@pytest.mark.parametrize("keepdims", [0, 1])
def test_reductions(keepdims):
    check_runs("ReduceL2", randn(2, 3, 1, 4, 2), [[0]], [[-2]], [[4]], keepdims=keepdims)
    check_runs("ReduceMax", X, [[0, 2]], [[-1, 1]], keepdims=keepdims, unknown=(0,))


def test_running_sums_and_transforms():
    check_runs("CumSum", X, [0], [1], [-1], reverse=1)
    check_runs("DFT", randn(2, 3, 4, 2), [None, 1], [None, -2])


def test_unit_axes():
    check_runs("Unsqueeze", X, [[0, 4]], [[-2, 1]])
    check_runs("Squeeze", randn(1, 3, 1, 1), [[0, 2]], [[-1, 0]])


def test_slices_and_pads():
    big = 2**31 - 1
    check_runs("Slice", X, [[1], [big], [0]], [[-3], [-1], [-1]])
    check_runs("Slice", X, [[0, 20], [9, -big], [1, 2], [2, -1]], [[-1, 1], [0, 2], [-1, 0], [-2, 1]])
    check_runs("Pad", X, [[1, 2], None, [0]], [[2, -1], None, [-1]])


REPEAT_INTERLEAVE = """g (float[2,n] x, int64[n] repeats) => (y)
<int64 zero = {0}, int64[1] two = {2}, int64[2] rows = {2, -1}, bool go = {1}> {
    shape = Shape(repeats)
    ones = ConstantOfShape <value = int64[1] {1}> (shape)
    counts = SplitToSequence <axis = 0> (repeats, ones)
    columns = SplitToSequence <axis = 1> (x, ones)
    length = SequenceLength(columns)
    empty = SequenceEmpty()
    pieces = Loop(length, go, empty) <body = b (int64 i, bool on, seq(float[]) made) => (again, more) {
        count = SequenceAt(counts, i)
        column = SequenceAt(columns, i)
        size = Concat <axis = 0> (two, count)
        piece = Expand(column, size)
        more = SequenceInsert(made, piece)
        again = Identity(on)
    }>
    y = ConcatFromSequence <axis = 1> (pieces)
}"""


def test_repeat_interleave():
    runs = ({"x": randn(2, len(counts)), "repeats": np.int64(counts)} for counts in ([1, 3, 2], [0, 2, 0, 1, 4], [2]))
    check(parse(REPEAT_INTERLEAVE), *runs)


def test_pieces_of_a_length_that_is_an_input():
    model = parse("""g (float[n,2] x, int64 each) => (last, count, whole) <int64 end = {-1}> {
        pieces = SplitToSequence(x, each)
        last = SequenceAt(pieces, end)
        count = SequenceLength(pieces)
        whole = ConcatFromSequence <axis = 0> (pieces)
    }""")
    check(model, {"x": randn(7, 2), "each": np.array(3)}, {"x": randn(4, 2), "each": np.array(2)})
