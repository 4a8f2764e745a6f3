import itertools

import numpy as np
import tensorflow as tf

from mnnconv.ir import I8, ops
from tests.frontends.tensorflow.nets import kinds, raw, v1
from tests.support import check_model

fake = tf.quantization


def test_fake_quantization(static):
    x = static.floats(2, 3, 5, 4, low=-3, high=3)
    ranges = [(-1.0, 2.0), (0.3, 2.5), (-2.0, -0.5), (-1.0, 1.0)]
    for (least, most), bits, narrow in itertools.product(ranges, [4, 8, 16], [False, True]):
        static.expect(fake.fake_quant_with_min_max_vars(x, least, most, bits, narrow))
    static.expect(fake.fake_quant_with_min_max_args(x), fake.fake_quant_with_min_max_vars(x, 0.0, 0.0))
    static.expect(fake.fake_quant_with_min_max_vars(x, static.given(-0.7), static.given(1.9)))
    least, most = np.float32(ranges).T
    static.expect(
        [fake.fake_quant_with_min_max_vars_per_channel(x, least, most, 8, narrow) for narrow in (False, True)]
    )
    static.check()


def test_quantize_and_dequantize(static):
    x = static.floats(2, 3, 5, low=-3, high=3)
    for signed, narrow, bits in itertools.product([False, True], [False, True], [5, 8, 12]):
        options = {"signed_input": signed, "narrow_range": narrow, "num_bits": bits, "range_given": True}
        static.expect(raw.QuantizeAndDequantizeV2(input=x, input_min=-2.0 * signed, input_max=1.5, **options))
    whole = {"input": x, "input_min": -1.0, "input_max": 2.0}
    static.expect(raw.QuantizeAndDequantizeV4(**whole, range_given=True, round_mode="HALF_UP"))
    static.expect(raw.QuantizeAndDequantizeV2(**whole), raw.QuantizeAndDequantizeV3(**whole, num_bits=6))
    static.check()


def test_quantize_and_dequantize_by_channel(static):
    """TensorFlow's kernel for the CPU takes only one range, so it gives the answer a channel at a time."""
    x, least, most = static.floats(2, 3, 5, low=-3, high=3), [-1.0, -2.0, -3.0], [2.0, 1.0, 3.0]
    expected = {}
    for given in (False, True):
        static.expect(raw.QuantizeAndDequantizeV2(input=x, input_min=least, input_max=most, range_given=given, axis=1))
        with v1.Session(graph=tf.Graph()) as session:
            channels = zip(static.feeds["x"].swapaxes(0, 1), least, most, strict=True)
            parts = [fake.quantize_and_dequantize_v2(*channel, range_given=given) for channel in channels]
            expected[static.outputs[-1]] = np.stack(session.run(parts), 1)
    check_model(static.save(), static.feeds, expected)


def test_a_layer_trained_for_quantization_keeps_its_scales(static):
    x = fake.fake_quant_with_min_max_vars(static.floats(1, 8, 8, 4), -1.0, 3.0)
    w = fake.fake_quant_with_min_max_vars(static.weights(3, 3, 4, 8), -1.0, 1.0, narrow_range=True)
    y = tf.nn.relu6(tf.nn.bias_add(tf.nn.conv2d(x, w, 1, "SAME"), static.weights(8)))
    static.expect(fake.fake_quant_with_min_max_vars(y, 0.0, 6.0))
    graph = static.load()
    assert kinds(graph).count("Quantize") == 2
    ends = [node.inputs for node in graph.nodes if isinstance(node.op, ops.Dequantize)]
    assert [(q.dtype, zero.items) for q, _, zero in ends] == [(I8, (-64,)), (I8, (0,)), (I8, (-128,))]
    np.testing.assert_allclose([scale.array for _, scale, _ in ends], [4 / 255, 2 / 254, 6 / 255], rtol=1e-6)
    static.check(tolerance=1e-2)  # integer kernels round the bias, which can move a result by one step of 255


def quantized(values, dtype):
    return tf.constant(np.array(values, dtype.name[1:]).view(dtype.as_numpy_dtype), dtype)


def test_constants_stored_as_bytes(static):
    x = static.floats(3, 4)
    for dtype, mode in itertools.product([tf.quint8, tf.qint8, tf.quint16], ["MIN_COMBINED", "MIN_FIRST", "SCALED"]):
        limits = np.iinfo(dtype.name[1:])
        stored = np.linspace(limits.min, limits.max, 12).reshape(3, 4).astype(int)
        q = quantized(stored, dtype)
        static.expect(
            x * fake.dequantize(q, -0.37, 1.21, mode), x * fake.dequantize(q, -3.0, 1.0, mode, narrow_range=True)
        )
    q = quantized([[-128, 5, 127, 0]] * 3, tf.qint8)
    static.expect(x * fake.dequantize(q, [-1.0, -2, -3], [3.0, 2, 1], "SCALED", axis=0))
    static.expect(x * fake.dequantize(quantized([0, 0, 0, 0], tf.quint8), 0.5, 0.5, "MIN_FIRST"))
    assert set(kinds(static.load())) == {"Binary"}
    static.check()
