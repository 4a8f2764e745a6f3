import numpy as np
import pytest

from mnnconv.ir import ops
from tests.runtime.cpu.harness import check_packed_here, interleaved, trace
from tests.runtime.cpu.int8.graphs import (
    STEP,
    bias,
    computing,
    conv,
    dequantize,
    in_int8,
    quantize,
    random_bytes,
    rounded,
    weights,
)
from tests.support import int8, randn


def test_dense_in_every_tile(check):
    for outputs in (1, 7, 16, 24, 45, 64, 83, 130):
        for rows in (1, 17, 203):
            layer = in_int8(lambda x, n=outputs: ops.Dense()(x, weights(n, 19), bias(n)))
            assert computing(check(layer, random_bytes(rows, 19))) == ["int8 gemm"]


GEOMETRIES = [
    ((1, 3, 17, 19), {"outputs": 20, "kernel": (3, 3), "stride": 2, "act": ops.RELU}),
    ((2, 3, 15, 14), {"outputs": 70, "kernel": (7, 7), "stride": 2, "pads": "same_lower"}),
    ((2, 9, 8, 7), {"outputs": 11, "kernel": (3, 2), "dilation": 2, "pads": ((0, 3), (5, 1))}),
    ((1, 33, 9, 9), {"outputs": 40, "kernel": (1, 1), "stride": 2, "act": ops.Clip(-0.3, 0.6)}),
    ((1, 1, 4, 4), {"outputs": 6, "kernel": (1, 1)}),
    ((3, 40, 4, 5), {"outputs": 17, "kernel": (4, 5), "pads": ((0, 0), (0, 0))}),
    ((2, 6, 31), {"outputs": 9, "kernel": (5,), "stride": 3}),
    ((2, 5, 4, 6, 5), {"outputs": 7, "kernel": (2, 3, 3)}),
    ((1, 24, 7, 6), {"outputs": 24, "kernel": (3, 3), "groups": 6}),
    ((2, 14, 5, 6), {"outputs": 70, "kernel": (3, 3), "stride": 2, "groups": 2}),
    ((1, 5, 6, 6), {"outputs": 15, "kernel": (3, 3), "groups": 5}),
    ((1, 4, 6, 6), {"outputs": 36, "kernel": (1, 2), "groups": 2}),
    ((1, 6, 3, 4, 5), {"outputs": 6, "kernel": (3, 3, 3), "groups": 6}),
]


def test_geometry(check):
    for shape, options in GEOMETRIES:
        x, layer = random_bytes(*shape), in_int8(lambda x, options=options: conv(x, **options))
        for kernels in (check(layer, x), check(interleaved(layer), np.moveaxis(x, 1, -1))):
            assert computing(kernels) in (["int8 gemm"], ["int8 direct"], ["int8 grouped"])


DEPTHWISE = [
    ((1, 32, 9, 14), {"kernel": (3, 3), "act": ops.RELU6}),
    ((2, 19, 8, 7), {"kernel": (3, 3), "stride": 2}),
    ((1, 124, 5, 15), {"kernel": (3, 3)}),
    ((1, 110, 6, 13), {"kernel": (3, 3), "stride": 2, "pads": ((1, 1), (1, 1))}),
    ((1, 2, 7, 5), {"kernel": (5, 5)}),
    ((1, 111, 7, 8), {"kernel": (5, 5)}),
    ((1, 119, 6, 9), {"kernel": (5, 5), "stride": 2}),
    ((1, 108, 3, 4), {"kernel": (7, 7)}),
    ((1, 21, 11, 10), {"kernel": (9, 2), "stride": 3}),
    ((1, 17, 6, 9), {"kernel": (3, 3), "dilation": 4}),
    ((1, 8, 2, 3), {"kernel": (2, 1), "pads": ((3, 4), (9, 11))}),
    ((2, 20, 23), {"kernel": (9,)}),
    ((1, 70, 1, 1), {"kernel": (3, 3)}),
]


def test_depthwise(check):
    for shape, options in DEPTHWISE:
        layer = in_int8(lambda x, options=options: conv(x, x.shape[1], groups=x.shape[1], **options))
        assert computing(check(interleaved(layer), np.moveaxis(random_bytes(*shape), 1, -1))) == ["int8 depthwise"]
    check(in_int8(lambda x: conv(x, 6, (3, 3), groups=6)), random_bytes(1, 6, 5, 7))


@pytest.mark.parametrize(("groups", "kernel"), [(1, (3, 3)), (4, (3, 3)), (20, (3, 3)), (20, (5, 2))], ids=str)
def test_weights_with_zero_points(check, groups, kernel):
    for dtype, zero in ((np.uint8, 128), (np.uint8, 121), (np.uint8, 0), (np.int8, np.arange(20) * 13 - 128)):

        def layer(q, dtype=dtype, zero=zero):
            y = conv(dequantize(q, -100), 20, kernel, groups=groups, dtype=dtype, zero=zero)
            return quantize(y, scale=4 * STEP, dtype=dtype)

        (step,) = computing(check(layer, random_bytes(1, 20, 5, 6, dtype=dtype)))
        assert step.startswith("int8")


def test_extreme_bytes_do_not_saturate(check):
    w = np.int8([[127] * 256, [-128] * 256, [127, -128] * 128])
    x = np.uint8([[255] * 256, [0] * 256, [255, 0] * 128])

    def layer(q):
        return ops.Dense()(dequantize(q, -128, 1), dequantize(w, 0, 1), np.zeros(3, np.float32))

    check(layer, x, tolerance=0)
    check(lambda q: quantize(layer(q), scale=2.0**-20), x)  # beyond 32 bits, in steps


def test_float_results(check):
    for options in ({"outputs": 45}, {"outputs": 22, "groups": 22}, {"outputs": 6, "groups": 2}):
        layer = interleaved(lambda q, options=options: conv(dequantize(q), kernel=(3, 3), act=ops.RELU6, **options))
        (kernel,) = computing(check(layer, random_bytes(1, 5, 7, 22), tolerance=0))
        assert kernel.endswith("to float")


def test_matmul_with_constant_weights(check):
    x, by_column = random_bytes(2, 5, 30), ops.Dequantize(1)(random_bytes(30, 2), np.float32([0.5, 2]), np.int8([0, 9]))
    for op, w in ((ops.MatMul(), by_column), (ops.MatMul(transpose_b=True), weights(21, 30))):
        kernels = check(lambda q, op=op, w=w: op(dequantize(q), w), x, tolerance=0)
        assert computing(kernels) == ["int8 gemm to float"]


@pytest.mark.parametrize("channels", [5, 32, 90])
def test_residual_is_added_after_the_first_rounding(check, channels):
    def block(x):
        x = rounded(conv(x, channels, (1, 1), act=ops.RELU), -128)
        y = rounded(conv(rounded(conv(x, 8, (1, 1))), channels, (3, 3)), 11, STEP / 2)
        y = rounded(ops.RELU(x + y))
        return rounded(conv(y, channels, (1, 1))) + y

    kernels = computing(check(interleaved(in_int8(block)), random_bytes(1, 7, 9, 8)))
    assert kernels == ["int8 gemm", "int8 gemm", "int8 direct + add", "int8 gemm + add"]


def test_one_row_of_floats_reads_int8_weights(check):
    for w in (weights(37, 300), dequantize(random_bytes(256, 3).T, 0)):
        outputs, depth = w.shape
        kernels = check(lambda x, w=w, n=outputs: ops.Dense(ops.RELU)(x, w, bias(n)), randn(1, 1, depth))
        assert kernels == ["dot with int8 weights"]
    assert check(lambda x: conv(x, 5, (1, 1)), randn(1, 257, 1, 1)) == ["dot with int8 weights"]
    assert check(lambda x: conv(x, 5, (1, 1), 2, pads=((1, 0), (0, 0))), randn(1, 257, 1, 1)) == ["dot"]


def test_weights_for_float_layers_are_dequantized_once(check):
    """A float input, a scale for each input, and a transposed convolution all leave the layer in float."""
    by_input = ops.Dequantize(1)(random_bytes(6, 4), np.float32([1, 2, 3, 4]), np.zeros(4, np.int8))
    integer_bias = ops.Dequantize()(np.arange(6, dtype=np.int32), np.float32(0.1), np.int32(0))
    up = ops.ConvTranspose(strides=(2,), dilations=(1,), pads=((0, 0),), output_pads=(0,))
    assert check(lambda x: ops.Dense()(x, weights(6, 4), integer_bias), randn(3, 4)) == ["gemm"]
    assert computing(check(lambda q: ops.Dense()(dequantize(q), by_input, bias(6)), random_bytes(3, 4))) == [
        "dequantize",
        "gemm",
    ]
    check(lambda q: up(dequantize(q), weights(4, 5, 2), bias(5)), random_bytes(1, 4, 6))


@pytest.mark.parametrize("groups", [1, 40])
def test_other_scales_differ_only_near_ties(backend, groups):
    x = randn(1, 40, 12, 12)
    graph = trace(lambda x: quantize(int8.conv(int8.rounded(x, 0.031, 9), 40, groups=groups), scale=0.027), x)
    (actual,), (expected,) = backend.compile(graph).run([x]), graph.eval([x])
    difference = np.abs(actual.astype(int) - expected)
    assert difference.max() <= 1
    assert difference.mean() < 1e-3


def test_weights_that_another_processor_packed(backend):
    def layers(x):
        return conv(rounded(conv(x, 21, (3, 3), groups=21)), 70, (3, 3), zero=3)

    kernels = check_packed_here(backend, in_int8(layers), random_bytes(1, 21, 5, 6))
    assert sum(kernel.startswith("int8") for kernel in computing(kernels)) == 2
