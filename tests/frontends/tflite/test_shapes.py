import numpy as np
import pytest

from tests.frontends.tflite.nets import Net, case, check, fed, integers, options, x
from tests.support import randn


@pytest.mark.parametrize(
    "net",
    [
        case("SHAPE", x(2, 3), opts=options("Shape", outType=4), out="int64"),
        case("RANK", x(2, 3, 1), out="int32"),
        case("RESHAPE", x(2, 3, 4), [4, -1]),
        case("RESHAPE", x(2, 3, 4), fed([2, -1, 2, 1, 2])),
        case("RESHAPE", x(2, 3, 4), opts=options("Reshape", newShape=[-1])),
        case("RESHAPE", x(1, 1), opts=options("Reshape", newShape=[0])),
        case("SQUEEZE", x(1, 3, 1, 2), opts=options("Squeeze")),
        case("SQUEEZE", x(1, 3, 1, 2), opts=options("Squeeze", squeezeDims=[-2])),
        *(case("EXPAND_DIMS", x(2, 3), axis) for axis in (0, [-1], 1)),
        case("TRANSPOSE", x(2, 3), [1, 0]),
        case("TRANSPOSE", x(2, 3, 4, 1, 2), [4, 0, -2, 1, 2]),
        *(
            case("CONCATENATION", x(2, 3, 2), randn(2, 3, 2, seed=1), opts=options("Concatenation", axis=axis))
            for axis in (0, 1, -1)
        ),
        *(case("PACK", x(2, 3), x(2, 3, seed=1), opts=options("Pack", valuesCount=2, axis=a)) for a in (0, 1, -1)),
        case("PACK", fed(4), 5, opts=options("Pack", valuesCount=2), out="int32"),
        case("UNPACK", x(3), opts=options("Unpack", num=3), out=["float32"] * 3),
        case("UNPACK", x(3, 2, 4), opts=options("Unpack", num=2, axis=-2), out=["float32"] * 2),
        case("SPLIT", -1, x(2, 6), opts=options("Split", numSplits=3), out=["float32"] * 3),
        case("SPLIT_V", x(7, 2), [2, -1, 1], 0, opts=options("SplitV", numSplits=3), out=["float32"] * 3),
        case("SPLIT_V", x(2, 7), fed([-1, 3]), -1, opts=options("SplitV", numSplits=2), out=["float32"] * 2),
        case("REVERSE_V2", x(2, 3, 4), [-1]),
        case("REVERSE_V2", x(2, 3, 4), [0, 1]),
        case("PAD", x(1, 2, 3, 4), [[0, 0], [1, 2], [0, 1], [0, 3]]),
        case("PAD", x(2, 1, 2, 1, 2), np.int64([[1, 0], [0, 1], [0, 0], [2, 0], [1, 1]])),
        case("PAD", x(2, 3), fed([[1, 0], [2, 1]])),
        case("PADV2", x(3), [[2, 1]], [1.5]),
        case("PADV2", fed(integers(2, 2)), [[0, 1], [1, 0]], fed(7), out="int32"),
        *(
            case("MIRROR_PAD", x(1, 3, 4, 2), [[0, 0], [2, 1], [0, 3], [0, 0]], opts=options("MirrorPad", mode=mode))
            for mode in (0, 1)
        ),
        case("TILE", x(2, 1, 3), [2, 3, 1]),
        case("TILE", x(2, 3), fed(np.int64([1, 2]))),
        case("BROADCAST_TO", x(3, 1), [2, 3, 4], version=2),
        case("BROADCAST_ARGS", fed([3, 1]), fed([2, 1, 4]), out="int32"),
        case("FILL", fed([2, 3]), 1.5),
        case("FILL", [2, 3], fed(7), out="int32"),
        case("RANGE", fed(9), 2, -3, out="int32"),
        case("RANGE", 0.5, fed(2.0), 0.4),
    ],
)
def test_shape_op(net):
    check(net)


def strided(begin, end, strides, shape=(4, 5, 6), **masks):
    return case("STRIDED_SLICE", x(*shape), begin, end, strides, opts=options("StridedSlice", **masks))


@pytest.mark.parametrize(
    "net",
    [
        case("SLICE", x(4, 5, 6), [1, 0, 2], [2, -1, 3]),
        case("SLICE", x(4, 5), fed([1, 2]), fed([-1, 2])),
        case("SLICE", x(2, 3, 2, 3, 2), np.int64([1, 1, 0, 0, 1]), np.int64([1, -1, 2, 2, -1])),
        strided([1], [-1], [2], shape=(9,)),
        strided([1, -4, 0], [3, 99, -2], [1, 2, 3]),
        strided([3, -1, 4], [0, -99, 1], [-1, -2, -1]),
        strided([1, 1, 1], [2, 2, 2], [1, -1, 2], beginMask=0b011, endMask=0b110),
        strided([1], [3], [1]),
        strided([-1, 0, 2], [0, 0, 3], [1, 1, 1], beginMask=2, endMask=2, shrinkAxisMask=0b101),
        strided([2, 1], [3, 4], [1, 1], beginMask=1, shrinkAxisMask=1),
        strided([2], [3], [1], shape=(4,), shrinkAxisMask=1),
        strided([0, 1], [0, 4], [1, 2], ellipsisMask=1),
        strided([1, 0, 0, 2], [2, 0, 0, 3], [1, 1, 1, 1], newAxisMask=2, ellipsisMask=4, shrinkAxisMask=8),
        strided([0, 1, 0], [0, 3, 0], [1, 1, 1], newAxisMask=0b101),
        strided([1, 2, 0], [2, 2, 4], [1, 1, 2], offset=True),
        strided([0, 1, 0, 1, 1], [2, 2, 1, 3, 0], [1, 1, 1, 1, -1], shape=(2, 3, 2, 3, 2), shrinkAxisMask=2),
        strided(fed([1, -2, 5]), fed([3, 0, 0]), [1, 1, -2], shrinkAxisMask=2),
        strided(fed([-1, 2, 0]), fed([0, 3, 4]), [1, 1, 1], shrinkAxisMask=3, endMask=4),
    ],
)
def test_slice(net):
    check(net)


def segments(kind):
    return case(f"UNSORTED_SEGMENT_{kind}", x(5, 2), fed([2, 0, -1, 2, 1]), 3)


@pytest.mark.parametrize(
    "net",
    [
        *(
            case("GATHER", x(2, 3, 4, 2), fed(integers(*shape, low=0, high=1)), opts=options("Gather", **fields))
            for shape, fields in [
                ((), {"axis": 1}),
                ((3, 2), {"axis": -2}),
                ((2, 5), {"axis": 1, "batchDims": 1}),
                ((2, 5, 2), {"axis": 2, "batchDims": 1}),
                ((2, 3, 5), {"axis": 3, "batchDims": -1}),
            ]
        ),
        case("GATHER", randn(5, 3), fed(np.int64([4, 0])), opts=options("Gather")),
        case("EMBEDDING_LOOKUP", fed([3, 0, 3]), randn(5, 4)),
        case("GATHER_ND", x(3, 4, 2), fed([[[2, 1], [0, 3]]])),
        *(case("ONE_HOT", fed([[0, 3], [-1, 9]]), 4, 2.0, -1.0, opts=options("OneHot", axis=a)) for a in (-1, 0, 1)),
        case("ONE_HOT", fed(np.int64([1, 2])), fed(3), 1, 0, opts=options("OneHot", axis=-1), out="int32"),
        case("REVERSE_SEQUENCE", x(2, 4, 3), fed([3, 1]), opts=options("ReverseSequence", seqDim=1)),
        case("REVERSE_SEQUENCE", x(4, 2, 3), np.int64([4, 2, 0]), opts=options("ReverseSequence", batchDim=2)),
        case("WHERE", fed(randn(3, 4) > 0), out="int64"),
        case("SCATTER_ND", fed([[1], [3], [1]]), x(3, 2), [5, 2]),
        case("SCATTER_ND", [[1, 0], [2, 2]], x(2), [3, 3]),
        case("SPARSE_TO_DENSE", fed([[0, 1], [2, 0]]), [3, 2], x(2), 0.5, opts=options("SparseToDense")),
        case("SPARSE_TO_DENSE", fed([1, 3]), [5], 7, 0, opts=options("SparseToDense"), out="int32"),
        case("SEGMENT_SUM", x(5, 2), fed([0, 0, 1, 2, 2])),
        *map(segments, ["SUM", "PROD", "MAX", "MIN"]),
        case("UNIQUE", fed([4, 1, 4, 2, 1]), opts=options("Unique", idxOutType=2), out=["int32", "int32"]),
        case("BUCKETIZE", fed([-1.0, 0.0, 0.7, 5.0]), opts=options("Bucketize", boundaries=[0, 0.5, 2]), out="int32"),
        case("MATRIX_DIAG", x(2, 3)),
        *(case("MATRIX_SET_DIAG", x(2, *shape), x(2, 3)) for shape in [(3, 4), (4, 3)]),
        case("DYNAMIC_UPDATE_SLICE", x(4, 5, 2), x(2, 1, 2), fed([1, 3, 0])),
        case("DYNAMIC_UPDATE_SLICE", x(4, 5), x(2, 3), fed([9, -2])),
    ],
)
def test_lookup(net):
    check(net)


@pytest.mark.parametrize(("shape", "lengths"), [((3, 1, 20), (1, 32)), ((2, 3, 10), (4, 8))])
def test_fourier_transform(shape, lengths):
    net = Net()
    spectrum = net.op("RFFT2D", x(*shape), lengths, out="complex64")
    flat = net.op("RESHAPE", spectrum, [shape[0], -1], out="complex64")
    again = net.op("CAST", net.op("CAST", flat), out="complex64")
    check(
        net.gives(
            net.op("COMPLEX_ABS", flat),
            net.op("COMPLEX_ABS", again),
            net.op("REAL", spectrum),
            net.op("IMAG", spectrum),
        )
    )
