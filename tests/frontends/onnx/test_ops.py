"""What the node tests leave out: old opsets, unknown sizes, and attributes in combination."""

import numpy as np
import pytest

from tests.frontends.onnx.models import Fixed, check, check_op, integers, parse
from tests.support import randn

X = randn(2, 3, 4, 5)
EVERY = (0, 1, 2, 3)
LARGEST = 2**63 - 1


def case(op, *inputs, **settings):
    return pytest.param(op, inputs, settings, id=op)


def positive(*shape):
    return np.abs(randn(*shape)) + 0.1


@pytest.mark.parametrize(
    ("op", "inputs", "settings"),
    [
        case("Softmax", X, opset=11),
        case("Softmax", X, axis=2, opset=7),
        case("LogSoftmax", X * 60, axis=-3, opset=11),
        case("Hardmax", X, opset=11),
        case("Clip", X, min=-0.5, opset=7),
        case("Dropout", X, ratio=0.3, opset=7),
        case("Pad", X, pads=[0, 0, 1, -1, 0, 1, -2, 2], value=3.0, opset=7),
        case("Slice", X, starts=[1, -3], ends=[LARGEST, -1], axes=[1, 3], opset=9),
        case("Slice", X, starts=[0, 1], ends=[1, 100], opset=9),
        case("Split", X, axis=3, split=[1, 4], outputs=2, opset=11),
        case("Split", X, axis=2, outputs=2, opset=7),
        case("Squeeze", X[:, :1], axes=[1], opset=11),
        case("Unsqueeze", X, axes=[-1, 0], opset=11),
        case("TopK", X, k=2, axis=1, outputs=2, opset=9),
        case("ReduceSum", X, axes=[-1, 1], keepdims=0, opset=11),
        case("ReduceLogSumExp", X * 100, axes=[1], keepdims=0, opset=13),
        case("ReduceL2", X, opset=13),
        case("Scatter", X, integers(2, 1, 4, 5, low=-3, high=2), randn(2, 1, 4, 5), axis=1, opset=9),
        case("BatchNormalization", X, *[Fixed(positive(3, 4, 5))] * 4, spatial=0, opset=7),
        case("MeanVarianceNormalization", X, across_channels=1, opset=8),
        case("MeanVarianceNormalization", X, normalize_variance=0, across_channels=0, opset=8),
        case("Affine", X, alpha=2.0, beta=-1.0, opset=8),
        case("ScaledTanh", X, alpha=2.0, beta=0.5, opset=8),
        case("ParametricSoftplus", X, alpha=2.0, beta=0.5, opset=8),
        case("Scale", X, scale=2.5, opset=8),
        case("DynamicSlice", X, np.array([1]), np.array([3]), [2], opset=9),
        case("ThresholdedRelu", X, alpha=0.5, opset=8),
    ],
)
def test_old_opsets(op, inputs, settings):
    check_op(op, *inputs, unknown=EVERY, **settings)


@pytest.mark.parametrize(
    ("op", "inputs", "settings"),
    [
        *(case("Flatten", X, axis=axis) for axis in (0, 1, 2, -1, 4)),
        case("Reshape", X, [0, -1, 5]),
        case("Shape", X, start=1, end=-1),
        case("Shape", X, start=3, end=1),
        case("Size", X),
        case("Slice", X, [-1, LARGEST], [-LARGEST, 0], [3, 1], [-2, -1]),
        case("Slice", X, [-100], [-LARGEST], [3], [-1]),
        case("Slice", X, np.array([1, -1]), np.array([3, -9]), [2, 3], [1, -1]),
        *(case("Pad", X, [0, 0, 2, -1, 0, 0, -1, 2], mode=mode) for mode in ("reflect", "edge", "wrap")),
        case("Pad", X, np.array([1, -1, -2, 2]), np.array(7, np.float32), [-1, 1]),
        case("Split", X, axis=3, num_outputs=3, outputs=3),
        case("Split", X, np.array([2, 3]), axis=-1, outputs=2),
        case("Expand", X[:, :1], [2, 1, 3, 1, 1]),
        case("Tile", X, [1, 2, 1, 2]),
        case("Trilu", X, -1, upper=0),
        case("EyeLike", randn(3, 4), k=1),
        case("DepthToSpace", randn(2, 8, 3, 2), blocksize=2, mode="CRD"),
        case("SpaceToDepth", randn(2, 3, 4, 6), blocksize=2),
        case("Gather", X, integers(2, 2, low=-4, high=3), axis=2),
        case("OneHot", integers(2, 3, low=-5, high=5), 4, [0.5, 2.0], axis=1),
        case("Compress", X, np.array([True, False, True]), axis=2),
        case("NonZero", integers(3, 4, low=-1, high=1)),
        case("ReverseSequence", X, np.array([1, 2, 2])),
        case("Unique", integers(7, 2, low=0, high=1), axis=0, outputs=4),
        case("Unique", integers(3, 4, low=-2, high=2), sorted=0, outputs=4),
        case("ArgMax", integers(3, 6, low=0, high=2).astype(np.float32), axis=1, select_last_index=1),
        case("CumSum", X, -2, exclusive=1, reverse=1),
        case("PRelu", X, Fixed(randn(3, 1, 1))),
        case("PRelu", X, Fixed(randn(5))),
        case("PRelu", X, Fixed(randn(4, 5))),
        case("PRelu", X, [0.2]),
        case("Clip", integers(3, 4), -2, LARGEST),
        case("Min", integers(3, 4), LARGEST),
        case("Pow", integers(3, 4, low=1), 2.0),
        case("Pow", X, 3),
        case("Div", integers(3, 4), -2),
        case("Celu", X, alpha=2.0),
        case("MatMul", X, Fixed(randn(5))),
        case("MatMul", integers(2, 3, 4, low=-3000, high=3000), integers(4, 2, low=-3000, high=3000)),
        case("Gemm", randn(4, 3), Fixed(randn(5, 4)), Fixed(randn(3, 1)), transA=1, transB=1, alpha=0.5, beta=2.0),
        case("InstanceNormalization", X, Fixed(randn(3)), Fixed(randn(3, seed=1))),
        case("GroupNormalization", randn(2, 6, 3), Fixed(randn(6)), Fixed(randn(6, seed=1)), num_groups=2),
        case("LayerNormalization", X, Fixed(randn(4, 5)), axis=2, outputs=3),
        case("LayerNormalization", X, Fixed(randn(5)), Fixed(randn(5, seed=1)), axis=2),
        case("LpNormalization", X * (X[:, :1] > 0), axis=1),
        case("RMSNormalization", X, Fixed(randn(5)), opset=23),
        case("Attention", X, randn(2, 1, 6, 5), randn(2, 1, 6, 2), randn(4, 6) > -1, opset=23),
        case(
            "Attention",
            randn(2, 4, 6),
            *[randn(2, 4, 6, seed=1)] * 2,
            q_num_heads=2,
            kv_num_heads=2,
            is_causal=1,
            opset=23,
        ),
        case("RotaryEmbedding", randn(2, 3, 4, 6), *[Fixed(randn(9, 3))] * 2, integers(2, 4, low=0, high=8), opset=23),
        case("DFT", randn(2, 6, 3, 1), opset=17, onesided=1),
        case("DFT", randn(2, 3, 5, 2), 8, inverse=1),
        case("STFT", randn(2, 40, 1), 5, Fixed(randn(16))),
    ],
)
def test_unknown_sizes(op, inputs, settings):
    check_op(op, *inputs, unknown=EVERY, **settings)


def test_determinant():
    check_op("Det", randn(2, 5, 5), unknown=(0,))


def test_mel_filter_bank():
    model = parse("""g (float[2,33] x) => (float[2,8] y)
    <int64 bands = {8}, int64 length = {64}, int64 rate = {16000}, float low = {20}, float high = {7600}> {
        filters = MelWeightMatrix(bands, length, rate, low, high)
        y = MatMul(x, filters)
    }""")
    check(model, {"x": randn(2, 33)})


def test_non_max_suppression_of_no_box():
    boxes, scores = positive(1, 6, 4), positive(1, 2, 6)
    check_op("NonMaxSuppression", boxes, scores, [LARGEST], [0.2], [0.3], center_point_box=1, unknown=(1,))
    check_op("NonMaxSuppression", boxes, scores, [3], [0.2], [99.0])


def test_shape_arithmetic_as_exporters_write_it():
    model = parse("""g (float[n,6,h] x) => (float[n,?,?] y)
    <int64[1] half = {2}, int64[1] rest = {-1}, int64[1] zero = {0}, int64[1] two = {2}> {
        batch = Shape <end = 1> (x)
        length = Shape <start = 2> (x)
        middle = Div(length, half)
        cut = Slice(x, zero, middle, two)
        shape = Concat <axis = 0> (batch, rest, middle)
        y = Reshape(cut, shape)
    }""")
    check(model, {"x": randn(1, 6, 4)}, {"x": randn(3, 6, 7)})


def test_outputs_that_are_inputs_constants_or_the_same():
    model = parse("""g (float[2] x, int64 unused) => (float[2] a, float[2] b, float[2] c, int64[2] d) {
        a = Identity(x)
        b = Relu(x)
        c = Identity(b)
        d = Constant <value_ints = [1, 2]> ()
    }""")
    check(model, {"x": randn(2), "unused": np.array(3)})


def test_functions_with_attributes_and_defaults():
    model = parse("""g (float[n,3] x) => (float[n,3] y) {
        a = local.Twice <slope = 0.5> (x)
        y = local.Leak(a)
    }
    <domain: "local", opset_import: ["" : 18]>
    Leak <alpha: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Twice <slope> (x) => (y) {
        a = local.Leak <alpha: float = @slope> (x)
        y = Add(a, a)
    }""")
    check(model, {"x": randn(2, 3)})


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bsd,dhk->bshk", [(2, 3, 4), (4, 5, 2)]),
        ("bshk,hkd->bsd", [(2, 3, 4, 5), (4, 5, 2)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("i,ij,j", [(3,), (3, 4), (4,)]),
        ("bij,bj->bi", [(2, 3, 4), (2, 4)]),
        ("ij,j->i", [(3, 4), (4,)]),
        ("i, j -> ji", [(3,), (4,)]),
        ("iji->j", [(3, 2, 3)]),
        ("ij,jk->k", [(2, 1), (3, 4)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [randn(*shape, seed=i) for i, shape in enumerate(shapes)]
    check_op("Einsum", *operands, equation=equation, unknown=(0,))
