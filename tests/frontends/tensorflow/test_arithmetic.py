import itertools

import numpy as np
import tensorflow as tf

from tests.frontends.tensorflow.nets import raw

SHAPES = [(5,), (2, 3), (2, 3, 4), (2, 1, 3, 5), (2, 2, 1, 3, 2)]
BROADCASTS = [((5,), ()), ((2, 3), (3,)), ((2, 1, 4), (3, 1)), ((), (1, 2, 3, 4)), ((2, 1, 3, 1, 2), (2, 1, 4, 1))]


def named(names):
    return [getattr(raw, name) for name in names.split()]


def test_functions_of_one_float(static):
    domains = {
        (
            -3,
            3,
        ): "Abs Asinh Atan Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Neg Rint Round Sigmoid Sign Sin Sinh Square Tanh",
        (0.1, 4): "Inv Log Log1p Reciprocal Rsqrt Sqrt",
        (-0.99, 0.99): "Acos Asin Atanh Erfinv Tan",
        (1, 5): "Acosh",
    }
    shapes = itertools.cycle(SHAPES)
    for (low, high), names in domains.items():
        static.expect([op(x=static.floats(*next(shapes), low=low, high=high)) for op in named(names)])
    static.expect(raw.Round(x=static.given([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])))
    special = static.given([np.nan, np.inf, -np.inf, 0.0, 3e38])
    static.expect([op(x=special) for op in named("IsNan IsInf IsFinite")])
    static.check()


def test_activations(net):
    for shape in SHAPES:
        x = net.floats(*shape, low=-8, high=8)
        net.expect([op(features=x) for op in named("Relu Relu6 Elu Selu Softplus Softsign LeakyRelu")])
        net.expect(tf.nn.leaky_relu(x, 0.01), tf.nn.softmax(x), tf.nn.log_softmax(x * 30), tf.nn.softmax(x, 0))
        net.expect(tf.nn.gelu(x), tf.nn.gelu(x, approximate=True), tf.nn.silu(x), tf.nn.l2_normalize(x, -1))
        net.expect(raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=3.0))
        net.expect(raw.ClipByValue(t=x, clip_value_min=net.given(-2.0), clip_value_max=net.given(0.5)))
    net.expect(tf.nn.relu(net.ints(7)), tf.nn.relu6(net.ints(7)))
    net.check()


def test_functions_of_two_floats(net):
    names = "Add AddV2 Sub Mul Div RealDiv FloorDiv FloorMod Mod TruncateDiv TruncateMod Maximum Minimum Atan2"
    names += " SquaredDifference Less LessEqual Greater GreaterEqual Equal NotEqual"
    for op, (left, right) in zip(named(names) * 2, itertools.cycle(BROADCASTS)):
        net.expect(op(x=net.floats(*left), y=net.floats(*right)))
    for left, right in BROADCASTS:
        net.expect(raw.Pow(x=net.floats(*left, low=0.1), y=net.floats(*right)))
    a, b = net.given([0.0, 0.0, 2.0, 3.0]), net.given([0.0, 1.5, 0.5, 3.000001])
    net.expect([op(x=a, y=b) for op in named("Xdivy Xlogy Xlog1py ApproximateEqual")])
    net.expect(raw.DivNoNan(x=b, y=a), raw.MulNoNan(x=b / a, y=a), tf.linalg.cross(net.floats(2, 3), net.floats(2, 3)))
    terms = [net.floats(2, 3) for _ in range(3)]
    net.expect(tf.add_n(terms), raw.AccumulateNV2(inputs=terms, shape=[2, 3]))
    net.check()


def test_integers_and_bools(static):
    names = "AddV2 Sub Mul Div FloorDiv FloorMod Mod TruncateDiv TruncateMod Maximum Minimum Less Equal"
    for dtype in (np.int32, np.int64):
        a, b = static.ints(4, 1, 6, dtype=dtype), static.given([[-3], [2], [7]], dtype)
        static.expect([op(x=a, y=b) for op in named(f"{names} BitwiseAnd BitwiseOr BitwiseXor")])
        static.expect([op(x=a) for op in named("Abs Neg Sign Square Invert Round")])
        small = static.ints(6, low=0, high=4, dtype=dtype)
        static.expect([op(x=a, y=small) for op in named("LeftShift RightShift Pow")])
    p, q = static.bools(3, 1), static.bools(2, 3, 4)
    static.expect(p & q, p | q, ~q, p ^ q, tf.equal(p, q))
    static.expect(raw.Bucketize(input=static.floats(3, 4), boundaries=[-1, 0, 0.5]))
    static.check()


def test_casts(static):
    types = [np.float32, np.int32, np.int64, np.uint8, np.int8, bool]
    for source, target in itertools.permutations(types, 2):
        static.expect(tf.cast(static.given(np.array([0, 0.7, 1, 2.5, 100]).astype(source)), target))
    static.expect(tf.cast(static.given([-2.7, -0.2, -0.0]), tf.int32), tf.cast(static.given([-0.0, -1.0]), tf.bool))
    static.expect(tf.cast(tf.cast(static.floats(3), tf.float64) * 3, tf.float32))
    static.check()


def test_selection(net):
    a, b = net.floats(3, 2, 3), net.floats(3, 2, 3)
    net.expect([raw.Select(condition=net.bools(*shape), x=a, y=b) for shape in [(), (3,), (3, 2, 3)]])
    net.expect(tf.where(net.bools(3), a, 0.5), tf.where(net.bools(2, 1), net.ints(3), net.ints(4, 1, 1)))
    net.check()


def test_matrix_products(net):
    for ta, tb in itertools.product([False, True], repeat=2):
        left, right = (3, 4)[:: -1 if ta else 1], (4, 5)[:: -1 if tb else 1]
        for b in (net.floats(*right), net.weights(*right)):
            net.expect(raw.MatMul(a=net.floats(*left), b=b, transpose_a=ta, transpose_b=tb))
        net.expect(raw.MatMul(a=net.ints(*left), b=net.ints(*right), transpose_a=ta, transpose_b=tb))
        net.expect(raw.BatchMatMul(x=net.floats(2, *left), y=net.floats(2, *right), adj_x=ta, adj_y=tb))
        net.expect(raw.BatchMatMulV2(x=net.floats(2, 1, *left), y=net.floats(3, *right), adj_x=ta, adj_y=tb))
        net.expect(
            raw.BatchMatMulV3(x=net.floats(2, *left), y=net.weights(*right), Tout=tf.float32, adj_x=ta, adj_y=tb)
        )
    q = net.floats(2, 5, 3, 4)
    net.expect(
        tf.einsum("aecd,abcd->acbe", q, q), tf.einsum("abc,cde->abde", net.floats(2, 3, 4), net.weights(4, 2, 3))
    )
    net.expect(tf.einsum("...ij->...ji", q), tf.tensordot(q, net.weights(4, 6), 1))
    net.check()


def test_reductions(net):
    axes = [(0, [0]), (1, -1), (1, []), (2, [0, 2]), (3, [1, 2]), (3, [-1]), (4, [-2, 1]), (4, [0, 1, 2, 3, 4])]
    for (position, axis), keep in itertools.product(axes, [False, True]):
        x, p = net.floats(*SHAPES[position]), net.bools(*SHAPES[position])
        net.expect([op(input=x, axis=axis, keep_dims=keep) for op in named("Sum Mean Prod Max Min EuclideanNorm")])
        net.expect([op(input=p, axis=axis, keep_dims=keep) for op in named("Any All")])
    n = net.ints(3, 4)
    net.expect([op(input=n, axis=1) for op in named("Sum Mean Prod Max Min")], tf.nn.l2_loss(net.floats(2, 3)))
    net.check()


def test_ranking_and_scans(net):
    for shape, axis in zip(SHAPES, [0, -2, 1, -1, 3], strict=True):
        x = net.floats(*shape)
        net.expect(tf.argmax(x, axis), tf.argmin(x, axis, tf.int32), tf.argmax(net.ints(*shape), axis))
        net.expect(tf.math.top_k(x, 2), tf.argsort(x, axis))
        for exclusive, reverse in itertools.product([False, True], repeat=2):
            net.expect(tf.cumsum(x, axis, exclusive, reverse), tf.math.cumprod(x, axis, exclusive, reverse))
    x = net.floats(3, 6)
    net.expect(tf.math.top_k(x, net.given(3), index_type=tf.int64), tf.math.top_k(net.ints(2, 9, low=0, high=3), 4))
    net.expect(raw.NthElement(input=x, n=1), raw.NthElement(input=x, n=2, reverse=True))
    net.expect(tf.math.in_top_k(net.given([0, 5, 2]), x, 3))
    rows, values = net.given([[1.0, 2, 2, 5], [0, 0, 3, 4]]), net.given([[2.0, 6, 0], [0, 3, 3.5]])
    net.expect(tf.searchsorted(rows, values), tf.searchsorted(rows, values, "right", tf.int64))
    net.check()


def test_segments(net):
    x, ids = net.floats(6, 3), net.given([0, 0, 1, 3, 3, 3])
    net.expect(
        [op(data=x, segment_ids=ids) for op in named("SegmentSum SegmentMean SegmentProd SegmentMax SegmentMin")]
    )
    for op in named("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin"):
        net.expect(op(data=x, segment_ids=net.given([2, 0, -1, 1, 0, 2]), num_segments=3))
    for op in named("SparseSegmentSum SparseSegmentMean"):
        net.expect(op(data=x, indices=net.given([5, 0, 0, 2, 1, 4]), segment_ids=ids))
    net.expect(raw.Bincount(arr=ids, size=3, weights=tf.zeros([0], tf.int32)))
    net.expect(raw.Bincount(arr=ids, size=5, weights=net.floats(6)))
    net.check()


def test_signals(net):
    x = net.floats(2, 3, 12)
    spectrum = tf.signal.rfft(x, [16])
    net.expect(tf.abs(spectrum), tf.math.real(spectrum), tf.math.imag(tf.math.conj(spectrum)), tf.shape(spectrum))
    net.expect(tf.signal.irfft(spectrum * spectrum), tf.abs(tf.signal.stft(net.floats(2, 40), 12, 5)))
    z = tf.complex(x, net.floats(12))
    net.expect(tf.math.angle(tf.signal.fft(z)), tf.math.real(tf.signal.ifft(tf.transpose(z, [1, 0, 2]))))
    net.expect(tf.math.imag(tf.pad(tf.expand_dims(tf.reshape(z, [6, 12]), 0), [[0, 0], [1, 0], [0, 2]])))
    samples = net.floats(700, 2)
    power = raw.AudioSpectrogram(input=samples, window_size=200, stride=120, magnitude_squared=True)
    net.expect(power, raw.AudioSpectrogram(input=samples, window_size=64, stride=64))
    net.expect(raw.Mfcc(spectrogram=power, sample_rate=16000, filterbank_channel_count=20))
    net.check()
