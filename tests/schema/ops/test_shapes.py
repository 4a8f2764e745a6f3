import itertools
from typing import get_args

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, DTYPES, F32, I32, I64, INT_MAX, Const, build, ops
from tests.schema.cases import check, graph_of, ints, round_trip
from tests.support import randn


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_movement_of_every_dtype(dtype):
    def moves(x):
        return [
            x.transpose((2, 0, 1)),
            x.reshape(0, -1),
            x.unsqueeze(0, 3).squeeze(0),
            build.concat([x, x], 1),
            x.slice(2, 1, None, 2),
            build.take(x, [1, -1], 1),
            build.pad(x, [(1, 0), (0, 2)], fill=1),
            ops.Tile()(x, [2, 1, 3]),
            ops.Broadcast()(x.unsqueeze(1), [2, 1, 3, 1, 1]),
            ops.Select()(ints(4) > 0, x, x.slice(2, step=-1)),
            ops.Shape()(x),
        ]

    x = ints(2, 3, 4, low=0, high=127)
    check(moves, x > 60 if dtype == BOOL else x.astype(dtype))


def test_high_ranks_and_scalars():
    check(
        lambda x: [
            x.transpose((5, 3, 1, 0, 2, 4)),
            ops.Tile()(x, [1, 2, 1, 2, 2, 1]),
            *(x.slice(i, -1, 0, -1) for i in range(6)),
        ],
        randn(2, 3, 2, 2, 3, 2),
    )
    check(
        lambda x: [x.reshape(), x.reshape().reshape(1), x.squeeze(0, 1), ops.Broadcast()(x.reshape(), [2, 3])],
        randn(1, 1),
    )
    check(lambda x: [x.unsqueeze(0), ops.Shape()(x), x * 2.0], randn())


def test_empty_tensors():
    def empties(x, y):
        joined = build.concat([x, y], 0)
        return [
            x + 1.0,
            joined,
            x.transpose((1, 0)),
            ops.Reshape(True)(x, build.vector(3, x.dim(0))),
            ops.Shape()(x),
            y.slice(0, 1, 1),
        ]

    check(empties, randn(0, 3), randn(2, 3))


BOUNDS = [-INT_MAX, -9, -5, -2, -1, 0, 1, 4, 5, 9, 2**62]


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_slices_with_constant_bounds(step):
    def cuts(x):
        pieces = [
            ops.Slice((0,), (step,))(x, np.array([a]), np.array([b])) for a, b in itertools.product(BOUNDS, repeat=2)
        ]
        return build.concat([y for piece in pieces for y in (piece, np.zeros((1, 2), F32))], 0)

    check(cuts, randn(5, 2))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_with_bounds_as_inputs(step):
    pairs = np.array(
        [(0, 5), (-9, 3), (2, -9), (3, 3), (4, 1), (-1, -6), (9, 0), (5, 9), (-2, INT_MAX), (3, -INT_MAX)], I32
    )

    def cuts(x, pairs):
        bounds = [(build.take(pairs, i).slice(0, 0, 1), build.take(pairs, i).slice(0, 1, 2)) for i in range(10)]
        return [ops.Slice((1,), (step,))(x, *pair) for pair in bounds]

    assert check(cuts, randn(2, 5), pairs, unknown=False).module_reasons


def test_a_bound_beyond_int32_beside_one_from_a_shape():
    def cut(x):
        ends = build.concat([ops.Shape()(x).slice(0, 0, 1).astype(I64) - 1, Const(np.array([2**63 - 1]))], 0)
        return ops.Slice((0, 1), (1, 1))(x, np.array([0, 1]), ends)

    assert not check(cut, randn(3, 4)).module_reasons


@pytest.mark.parametrize("mode", get_args(ops.PadMode))
def test_pads(mode):
    widths = [
        [(1, 2)],
        [(0, 0), (0, 0), (2, 1), (1, 2)],
        [(1, 1), (0, 2), (1, 0), (2, 2)],
        [(0, 0), (1, 0), (0, 0), (0, 1)],
    ]
    check(lambda x: [build.pad(x, w, mode, fill) for w in widths for fill in (0, 1.5)], randn(3, 3, 4, 5))
    check(lambda x: build.pad(x, [(0, 0), (7, 5)], mode), randn(2, 3), unknown=False)
    check(
        lambda x, w, fill: ops.Pad((0, 2), mode)(x, w, fill),
        randn(2, 3, 4),
        ints(2, 2, low=0, high=5),
        randn(),
        unknown=False,
    )


@pytest.mark.parametrize(
    "bounds", [(0, 5, 1), (2, 11, 3), (5, 0, -2), (3, 3, 1), (5, 0, 1), (0, 5, -1), (-4, 3, 2)], ids=str
)
@pytest.mark.parametrize("dtype", [F32, I64])
def test_ranges(bounds, dtype):
    start, limit, step = (np.array(n * (0.7 if dtype == F32 else 1), dtype) for n in bounds)
    check(lambda a, b, c: [ops.Range()(a, b, c), ops.Range()(a, b, step)], start, limit, step, unknown=False)


def test_blocks():
    def blocks(x):
        spread = ops.SpaceToBatch((2, 3))(x, [[1, 1], [0, 0]])
        gathered = ops.BatchToSpace((2, 3))(spread, [[1, 0], [0, 2]])
        return [ops.DepthToSpace(2)(x), ops.DepthToSpace(2, "crd")(x), ops.SpaceToDepth(2)(x), spread, gathered]

    check(blocks, randn(2, 8, 4, 6))


@pytest.mark.parametrize("dtype", [F32, I32])
def test_gathers(dtype):
    x = (randn(3, 4, 5) * 50).astype(dtype)
    check(
        lambda x, i, j: [ops.Gather(axis)(x, k) for axis in range(3) for k in (i, j)],
        x,
        ints(2, 3, low=-3, high=2),
        np.int64(-2),
    )
    for shape in [(3, 4, 5), (2, 2, 3), (1, 4, 1)]:
        check(lambda x, i: [ops.GatherElements(axis)(x, i) for axis in range(3)], x, ints(*shape, low=-3, high=2))
    for batch_dims, shape in [
        (0, (1,)),
        (0, (3,)),
        (0, (4, 2)),
        (0, (2, 2, 1)),
        (1, (3, 1)),
        (1, (3, 2, 2)),
        (2, (3, 4, 2, 1)),
    ]:
        check(ops.GatherND(batch_dims), x, ints(*shape, low=-3, high=2), unknown=(0,) if len(shape) > 1 else False)


def test_a_gather_comes_back_as_one_op():
    assert round_trip(graph_of(ops.Gather(0), randn(5, 3), ints(4), unknown=True))[1] == ["Gather"]


@pytest.mark.parametrize("combine", ["replace", "add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", [F32, I32])
def test_scatters(combine, dtype):
    def data(*shape, seed=0):
        return (randn(*shape, seed=seed) * 9).astype(dtype)

    if (combine, dtype) == ("mul", I32):
        with pytest.raises(UnsupportedError, match="multiplies integers"):
            check(ops.ScatterElements(0, combine), data(3), [0], data(1))
        return
    last = 1 if combine == "replace" else 0
    check(ops.ScatterElements(1, combine), data(3, 4), np.array([[0, -1, last], [2, last, 0]]), data(2, 3))
    for indices in ([2], [[0], [-1], [last]], [[0, 1], [-1, 2], [last, 1]], [[[0], [2]]], [[0, 1, 1], [last, 1, -1]]):
        indices = np.array(indices)
        updates = data(*indices.shape[:-1], *(3, 4, 2)[indices.shape[-1] :], seed=1)
        check(ops.ScatterND(combine), data(3, 4, 2), indices, updates, unknown=False)


@pytest.mark.parametrize(
    "x", [np.array([[0, -1.5], [2, -0.0]], F32), np.zeros(3, I32), ints(2, 2, 3) > 0], ids=["f", "0", "b"]
)
def test_non_zero(x):
    assert check(lambda x: [ops.NonZero()(x), ops.NonZero()(x).transpose((1, 0)) + 1], x).module_reasons


def test_wrapping_an_axis_that_a_session_first_sees_empty():
    check(lambda x: build.pad(x.slice(0, 0, -2), [(1, 0)], "wrap"), randn(4, 3), unknown=(0,))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_table_of_bytes_stays_bytes_in_the_file(dtype, tmp_path):
    table, rows = ints(300, 100, low=0, high=255).astype(dtype), ints(5, low=0, high=299)
    check(lambda rows: ops.Gather(0)(table, rows), rows)
    schema.write(graph_of(lambda rows: ops.Gather(0)(table, rows), rows), tmp_path / "m.mnn", source="ONNX")
    assert (tmp_path / "m.mnn").stat().st_size < 1.1 * table.nbytes


def _packed(x):
    return ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))(x, randn(6, 3, 1, 1), randn(6))


SPARE_LANES = {
    "sigmoid": lambda x: ops.Unary("sigmoid")(_packed(x)),
    "sum with a number": lambda x: _packed(x) + 2.0,
    "slice": lambda x: _packed(x).slice(1, 0, 3),
    "pooled": lambda x: ops.Pool(kind="max", window=(2, 2), strides=(1, 1), dilations=(1, 1), pads="same_upper")(
        ops.Unary("exp")(_packed(x))
    ),
}


@pytest.mark.parametrize("name", SPARE_LANES)
@pytest.mark.parametrize("widths", [[(0, 0), (0, 3)], [(0, 0), (8, 1), (1, 0)]], ids=str)
def test_padding_channels_hides_the_spare_lanes_of_a_pack(name, widths):
    def padded(x):
        return ops.PRelu(1)(y := build.pad(SPARE_LANES[name](x), widths), randn(y.shape[1]))

    check(padded, randn(2, 3, 4, 5), unknown=(0, 2))
    assert "Concat" not in round_trip(graph_of(padded, randn(2, 3, 4, 5)))[1]


def test_padding_channels_stays_one_op_where_the_spare_lanes_are_zero():
    graph = graph_of(lambda x: build.pad(ops.RELU(_packed(x) + _packed(-x)), [(0, 0), (0, 3)]), randn(2, 3, 4, 5))
    kinds, _ = round_trip(graph)
    assert (kinds["Padding"], kinds["Concat"]) == (1, 0)
