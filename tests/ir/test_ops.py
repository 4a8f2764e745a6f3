"""Shape rules against NumPy meanings. The meanings themselves are tested against the frameworks, by each frontend."""

import numpy as np
import pytest

from mnnconv.ir import BOOL, F32, Const, Graph, ShapeError, Type, Value, inverse, ops
from tests.support import assert_close, randn

X = randn(4, 8, 6, 10)
WINDOW = {"strides": (2, 1), "dilations": (1, 2), "pads": ((1, 0), (2, 1))}
CASES = [
    (ops.Conv(**WINDOW, groups=2), randn(6, 4, 3, 2), randn(6)),
    (ops.Conv(**WINDOW | {"pads": "same_lower"}), randn(3, 8, 2, 3), randn(3)),
    (ops.ConvTranspose(**WINDOW, output_pads=(1, 0), groups=4), randn(8, 3, 3, 2), randn(12)),
    (ops.Pool(**WINDOW, kind="average", window=(3, 2), ceil=True),),
    (ops.Dense(), randn(7, 10), randn(7)),
    (ops.MatMul(True, True), randn(8, 3, 6)),
    (ops.ChannelAffine(2), randn(6), randn(6, seed=1)),
    (ops.PRelu(1), randn(8)),
    (ops.Binary("lt"), randn(6, 1)),
    (ops.Cast(BOOL),),
    (ops.Reduce("mean", (1, 3), keepdims=True),),
    (ops.Reduce("max", (0,)),),
    (ops.ArgReduce(2, "min", keepdims=True),),
    (ops.Softmax(1),),
    (ops.CumSum(3, exclusive=True, reverse=True),),
    (ops.TopK(2), 3),
    (ops.LayerNorm(2, 1e-5), randn(6, 10), randn(6, 10, seed=1)),
    (ops.GroupNorm(4, 1e-5),),
    (ops.LRN(4, 0.1, 0.75),),
    (ops.Reshape(), [0, -1, 5]),
    (ops.Unsqueeze((0, 3)),),
    (ops.Transpose((2, 0, 3, 1)),),
    (ops.Slice((3, 1), (-3, 2)), [-2, 1], [-99, 99]),
    (ops.Pad((3, 1), "reflect"), [[1, 2], [0, 3]], 0.0),
    (ops.Broadcast(), [2, 1, 1, 1, 1]),
    (ops.Tile(), [1, 2, 1, 3]),
    (ops.DepthToSpace(2, "crd"),),
    (ops.SpaceToDepth(2),),
    (ops.SpaceToBatch((2, 3)), [[1, 1], [0, 2]]),
    (ops.BatchToSpace((2, 2)), [[1, 0], [2, 3]]),
    (ops.Gather(2), [[0, -1]]),
    (ops.GatherND(1), [[[1, 2]]] * 4),
    (ops.ScatterND("add"), [[1, 2], [1, 2]], randn(2, 6, 10)),
    (ops.NonZero(),),
    (ops.Resize("cubic", "half_pixel"), [1.7, 0.55]),
    (ops.Resize("nearest", "align_corners"), [5, 13]),
    (ops.GridSample(), randn(4, 3, 5, 2)),
    (ops.Quantize(1), np.full(8, 0.1, F32), np.arange(8, dtype=np.int8)),
]


def run(op, x, parameters):
    return op.compute([x, *(Const(p).array for p in parameters)])


@pytest.mark.parametrize("shape", [X.shape, (None, 8, None, 10), (None,) * 4], ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case[0]).__name__)
def test_the_inferred_type_admits_the_result(case, shape):
    op, *parameters = case
    x = Value(Type(F32, shape))
    outputs = op.apply(x, *parameters)
    for value, array in zip(outputs, Graph.positional([x], outputs).eval([X]), strict=True):
        assert value.dtype == array.dtype
        assert value.type.admits(array.shape)
        assert value.type.static or None in shape or op == ops.NonZero()


PERM = (0, 2, 3, 1)


@pytest.mark.parametrize("case", [c for c in CASES if c[0].permuted(PERM)], ids=lambda case: type(case[0]).__name__)
def test_a_permuted_op_commutes_with_the_transpose(case):
    op, *parameters = case
    ahead = run(op.permuted(PERM), X.transpose(inverse(PERM)), parameters)
    for moved, expected in zip(ahead, run(op, X, parameters), strict=True):
        assert_close(moved.transpose(PERM), expected, 1e-6)


@pytest.mark.parametrize(
    ("op", "parameters", "message"),
    [
        (ops.Conv(**WINDOW), (randn(6, 4, 3, 2), randn(6)), "channel counts"),
        (ops.Pool(**WINDOW, kind="max", window=(9, 1)), (), "does not fit"),
        (ops.Reshape(), ([7, -1],), "cannot reshape"),
        (ops.Binary("add"), (randn(3),), "do not broadcast"),
        (ops.Gather(0), (4,), "do not fit"),
        (ops.Squeeze((1,)), (), "cannot squeeze"),
    ],
)
def test_inputs_that_do_not_fit_are_an_error(op, parameters, message):
    with pytest.raises(ShapeError, match=message):
        op(Value(Type.of(X)), *parameters)
