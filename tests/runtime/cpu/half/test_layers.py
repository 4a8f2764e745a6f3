"""Small whole numbers are exact in both formats, so with those a layer in halves must be as right as one in floats."""

import dataclasses

import numpy as np
import pytest

from mnnconv.ir import ops
from tests.runtime.cpu.harness import check_packed_here, interleaved
from tests.runtime.streams import check_stream, dynamic
from tests.support import randn

# The relative error of one layer on normal numbers, in bfloat16. That of float16 is a third of it.
ROUNDING = 3e-3


def whole(*shape, seed=0):
    return np.round(randn(*shape, seed=seed)).clip(-1, 1)


def conv(x, outputs, kernel, stride=1, dilation=1, groups=1, act=None):
    count = len(kernel)
    op = ops.Conv(strides=(stride,) * count, dilations=(dilation,) * count, pads="same_upper", groups=groups, act=act)
    return op(x, whole(outputs, x.shape[1] // groups, *kernel), whole(outputs))


@pytest.mark.parametrize("vectors", [1, 2, 3, 4, 5])
def test_every_tile(backend, check, vectors):
    w = whole(vectors * backend.machine.lanes - vectors % 2, 17)

    def layers(x):
        return [ops.Dense()(x.slice(0, 0, rows), w, whole(len(w))) for rows in range(1, 10)]

    assert set(check(layers, whole(9, 17))) == {"gemm in halves"}


@pytest.mark.parametrize("shape", [(1, 300), (2, 3, 16), (7, 63), (7, 64), (7, 65), (3, 1001), (201, 33)], ids=str)
def test_dense_with_its_epilogue(check, shape):
    w, bias = whole(70, shape[-1]), randn(70)

    def layer(x, other):
        return ops.Unary("tanh")(ops.Clip(-5, 9)(ops.Dense()(x, w, bias) + -other))

    assert check(layer, whole(*shape), randn(*shape[:-1], 70))[-1] == "gemm in halves + add + clip + tanh"


def test_merged_and_batched_products(check):
    def projections(x):
        return [ops.Dense()(x, whole(n, 21), whole(n)) for n in (5, 70, 16)]

    assert check(projections, whole(2, 9, 21)) == ["gemm of 3 layers in halves"]
    assert check(lambda x: ops.MatMul()(x, whole(3, 19, 70)), whole(2, 3, 5, 19)) == ["gemm in halves"]


@pytest.mark.parametrize(
    ("shape", "options", "algorithm"),
    [
        ((2, 17, 8, 7), {"outputs": 21, "kernel": (3, 2), "dilation": 2}, "direct"),
        ((1, 33, 2, 3), {"outputs": 70, "kernel": (3, 3), "stride": 2, "act": ops.RELU}, "direct"),
        ((1, 33, 9, 9), {"outputs": 40, "kernel": (1, 1), "stride": 2}, "gemm"),
        ((2, 19, 3, 4, 3), {"outputs": 17, "kernel": (2, 3, 1)}, "direct"),
        ((2, 38, 5, 6), {"outputs": 34, "kernel": (3, 3), "groups": 2}, "grouped"),
        ((1, 129, 9, 11), {"outputs": 130, "kernel": (3, 3), "act": ops.RELU}, "winograd 2x2"),
    ],
    ids=str,
)
def test_convolution(check, shape, options, algorithm):
    (kernel,) = check(lambda x: conv(x, **options), whole(*shape))
    assert kernel.startswith(f"{algorithm} in halves")


def test_transposed_convolution(check):
    op = ops.ConvTranspose(strides=(2, 2), dilations=(1, 1), pads=((1, 1),) * 2, output_pads=(0, 0))
    (kernel,) = check(lambda x: op(x, whole(17, 20, 3, 3), whole(20)), whole(1, 17, 4, 5))
    assert kernel.endswith("in halves by phases")


@pytest.mark.parametrize("stride", [1, 2])
def test_separable_block(backend, check, stride):
    backend.machine = dataclasses.replace(backend.machine, cache=16 << 10)

    def block(x):
        expanded = conv(x, 35, (1, 1), act=ops.RELU6)
        return conv(conv(expanded, 35, (3, 3), stride, groups=35, act=ops.RELU6), 18, (1, 1))

    (kernel,) = check(interleaved(block), whole(1, 31, 33, 17))
    assert kernel == "expand in halves + relu6, depthwise + relu6, project in halves"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(9, 1), (9, 2), (11, 11), (51, 71)])
def test_attention(check, queries, keys, causal):
    arrays = [randn(4, queries, 17), randn(2, keys, 17, seed=1), randn(2, keys, 70, seed=2), randn(keys, seed=3)]
    op = ops.Attention(0.2, group=2, causal=causal, zero_nans=True)
    assert check(op, *arrays, tolerance=ROUNDING) == ["attention in halves"]


def test_pictures_and_products_of_computed_tensors_stay_in_floats(check):
    assert check(lambda x: conv(x, 20, (3, 3)), randn(1, 3, 9, 9)) == ["direct"]
    assert check(ops.MatMul(), randn(9, 40), randn(40, 20)) == ["gemm"]


def test_sizes_are_bound_late(backend):
    def images(x):
        return conv(conv(conv(x, 24, (1, 1), act=ops.RELU6), 24, (3, 3), groups=24, act=ops.RELU6), 17, (3, 3), 1, 2)

    def text(x):
        q, k, v = (ops.Dense()(x, whole(16, 17, seed=seed), whole(16)) for seed in range(3))
        return ops.Attention(0.01)(q, k, v)

    feeds = [[whole(1, 17, *size)] for size in [(12, 12), (11, 14), (9, 13), (16, 15), (13, 10)]]
    assert check_stream(dynamic(images, (1, 17, None, None)), [backend], feeds).plans_made == 1
    feeds = [[whole(length, 17)] for length in (20, 21, 9, 66, 33)]
    assert check_stream(dynamic(text, (None, 17)), [backend], feeds, ROUNDING).plans_made == 1


@pytest.mark.parametrize("outputs", [3, 12, 70])
def test_weights_that_another_processor_rounded(backend, outputs):
    """Columns of all sizes, each with numbers from its largest down to float16's denormals, and many ties."""
    exponents = np.arange(outputs)[:, None] * 7 % 200 - 100 - np.arange(33)
    w = np.float32(np.round(randn(outputs, 33) * 2.0 ** (7 + np.arange(outputs)[:, None] % 8)) * 2.0**exponents)
    units = np.float32(2.0 ** -np.maximum(exponents.T, -100))

    def layer(x):
        return ops.MatMul()(x, w.T) * units

    assert check_packed_here(backend, layer, np.eye(33, dtype=np.float32))[0].startswith("gemm in halves")


def test_winograd_weights_that_another_processor_rounded(backend):
    (kernel,) = check_packed_here(backend, lambda x: conv(x, 130, (3, 3)), whole(1, 129, 9, 11))
    assert kernel.startswith("winograd 2x2 in halves")
