"""TF 1's eight-bit ops, with ranges that are constant and with ranges that a run computes."""

import numpy as np
import pytest
import tensorflow as tf

import mnnconv
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow import oracle
from tests.frontends.tensorflow.nets import raw
from tests.support import stock

WINDOW = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}


def check(net, folder, steps=1):
    """Bytes are within some steps, and few differ at all. Other numbers are within 1e-3 of their largest."""
    path = mnnconv.convert(net.save(), folder / "m.mnn", outputs=net.outputs).path
    expected = oracle.run(net.path, net.feeds, net.outputs, Selection())
    for results in (mnnconv.Session(path).run(net.feeds), stock().run(path, net.feeds)):
        for name, wanted in expected.items():
            error = np.abs(results[name].astype(float) - wanted)
            assert error.shape == wanted.shape, name
            if wanted.itemsize == 1:
                assert error.max() <= steps, name
                assert error.mean() <= 0.1 or steps > 1, name  # an error of half a step would give 0.5
            elif name.startswith("QuantizedAdd") and wanted.dtype == np.int32:  # two floats near 2^31 are rounded
                assert error.max() <= 256, name
            else:
                assert error.max() <= 1e-3 * np.abs(wanted).max(), name


def quantized(x, least=None, most=None):
    least, most = (tf.reduce_min(x), tf.reduce_max(x)) if least is None else (least, most)
    return raw.QuantizeV2(input=x, min_range=least, max_range=most, T=tf.quint8, mode="MIN_FIRST")


@pytest.fixture(params=[(-1.5, 2.2), (-1.9, 1.9), ()], ids=["constant", "symmetric", "computed"])
def ranged(request, static):
    """Makes a quantized input."""
    return lambda *shape: quantized(static.floats(*shape), *request.param)


def weights(net, *shape, low=-0.7):
    return quantized(tf.constant(net.weights(*shape, low=low)), low, 1.0)


def bounds(*tensors):
    return [bound for tensor in tensors for bound in tensor[1:]]


def op(kind, *inputs, **attributes):
    """Raw ops take their inputs only by name."""
    names = [argument.name for argument in tf.Graph().op_def_for_type(kind).input_arg]
    return getattr(raw, kind)(**dict(zip(names, inputs, strict=True)), **attributes)


def shrunk(sums):
    return op("QuantizeDownAndShrinkRange", *sums, out_type=tf.quint8)


def test_quantize(static, tmp_path):
    x = static.floats(30, 3)
    for dtype in (tf.quint8, tf.qint8):
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED"):
            static.expect(op("QuantizeV2", x, -1.3, 1.7, T=dtype, mode=mode))
    static.expect(
        op("QuantizeV2", x, -1.3, 1.7, T=tf.qint8, mode="SCALED", narrow_range=True, round_mode="HALF_TO_EVEN"),
        op("QuantizeV2", x, [-1.0, -2.0, 0.5], [1.0, 0.5, 2.0], T=tf.qint8, mode="SCALED", axis=1),
        op("QuantizeV2", x, [-1.0, -2.0, 0.5], [1.0, 0.5, 2.0], T=tf.quint8, axis=1),
        op("QuantizeV2", x, 0.0, 0.0, T=tf.quint8, ensure_minimum_range=0.5),
    )
    check(static, tmp_path)


def test_products_and_sums(static, ranged, tmp_path):
    image, rows, w, bias = ranged(2, 6, 6, 3), ranged(5, 3), weights(static, 3, 3, 3, 4), weights(static, 3)
    matrix = weights(static, 4, 3)
    statistics = [weights(static, 3, low=low) for low in (-1.0, 0.0, -1.0, -1.0)]
    norm = {"out_type": tf.qint32, "variance_epsilon": 0.1, "scale_after_normalization": True}
    for sums in (
        op("QuantizedConv2D", image[0], w[0], *bounds(image, w), strides=[1, 2, 2, 1], padding="SAME"),
        op("QuantizedMatMul", rows[0], matrix[0], *bounds(rows, matrix), transpose_b=True),
        op("QuantizedBiasAdd", image[0], bias[0], *bounds(image, bias), out_type=tf.qint32),
        op("QuantizedAdd", image[0], bias[0], *bounds(image, bias)),
        op("QuantizedMul", image[0], bias[0], *bounds(image, bias)),
        op("QuantizedBatchNormWithGlobalNormalization", *image, *tf.nest.flatten(statistics), **norm),
    ):
        used = op("RequantizationRange", *sums)
        static.expect(sums, used, shrunk(sums), op("Requantize", *sums, -2.0, 3.3, out_type=tf.quint8))
    check(static, tmp_path)


def test_ops_that_keep_bytes(static, ranged, tmp_path):
    x, other = ranged(2, 7, 7, 3), quantized(static.floats(2, 7, 7, 1, high=9), -3.0, 9.0)
    static.expect(
        op("QuantizedRelu", *x),
        op("QuantizedRelu6", *other),
        op("QuantizedMaxPool", *x, **WINDOW),
        op("QuantizedConcat", 3, *map(list, zip(x, other, strict=True))),
        op("QuantizedReshape", x[0], [2, -1], *x[1:]),
        op("QuantizedInstanceNorm", *x),
        op("Dequantize", *x, mode="MIN_FIRST"),
    )
    check(static, tmp_path)


def test_averages(static, ranged, tmp_path):
    """TensorFlow interpolates with 7-bit weights, and with oneDNN it rounds a pooling to the nearest."""
    x = ranged(1, 4, 5, 2)
    static.expect(op("QuantizedResizeBilinear", x[0], [7, 9], *x[1:], align_corners=True))
    static.expect(op("QuantizedAvgPool", *x, **WINDOW))
    check(static, tmp_path, steps=3)


def test_sums_stay_real_numbers_between_ops(static, ranged, tmp_path):
    x, w = ranged(1, 6, 6, 3), weights(static, 3, 3, 3, 4)
    sums = op("QuantizedConv2D", x[0], w[0], *bounds(x, w), strides=[1, 1, 1, 1], padding="VALID")
    static.expect(op("Dequantize", *op("QuantizedRelu", *shrunk(sums)), mode="MIN_FIRST"))
    assert all(y.dtype != np.int32 for node in static.load().nodes for y in node.outputs)
