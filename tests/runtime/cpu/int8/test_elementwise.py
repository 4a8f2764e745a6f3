import operator

import numpy as np
import pytest

from mnnconv.ir import build, ops
from tests.runtime.cpu.harness import interleaved
from tests.runtime.cpu.int8.graphs import (
    STEP,
    computing,
    conv,
    dequantize,
    in_int8,
    pool,
    quantize,
    random_bytes,
    rounded,
)
from tests.support import randn


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantize_and_dequantize_are_exact(check, dtype):
    ties = np.append(np.arange(-300, 300) * 0.015, [np.inf, -np.inf, 1e30, -1e30]).astype(np.float32)
    for x in (ties, randn(), randn(3, 7), randn(2, 5000)):
        assert computing(check(lambda x: quantize(x, 3, 0.03, dtype), x)) == ["quantize"]
        check(lambda q: dequantize(q, -9, 0.03), random_bytes(*x.shape, dtype=dtype), tolerance=0)
    assert computing(check(lambda x: quantize(ops.Clip(-1, 2)(x), 3, 0.03, dtype), ties)) == ["quantize"]
    check(lambda x: rounded(x.slice(1, None, None, -2)).slice(0, 1, None, 2).transpose((1, 0)), randn(6, 90))


def test_sums_and_products(check):
    shapes = [((3, 70),) * 2, ((2, 5, 19), (2, 1, 19)), ((4, 1), (3, 4, 33)), ((1,), (1,))]
    for function in (operator.add, operator.sub, operator.mul):

        def combined(p, q, function=function):
            return function(dequantize(p, 20, STEP / 2), dequantize(q, -3))

        for first, second in shapes:
            inputs = random_bytes(*first), random_bytes(*second, dtype=np.uint8, seed=1)
            kernels = check(lambda p, q: quantize(ops.RELU(combined(p, q))), *inputs)
            assert computing(kernels) == [f"int8 {function.__name__}"]
        check(combined, random_bytes(3, 70), random_bytes(3, 70, seed=1), tolerance=0)


def test_functions_of_one_byte_are_one_table(check):
    every = np.append(np.arange(256), range(7)).astype(np.uint8)
    functions = [
        lambda x: x * ops.Unary("sigmoid")(x),
        lambda x: x * ops.RELU6(x + 3) / 6,
        lambda x: x * rounded(ops.Unary("sigmoid")(x), -128, 1 / 256),
        lambda x: rounded(x, 1, 0.1),
    ]
    for function in functions:
        for q in (every, every.view(np.int8)):
            assert check(in_int8(function), q) == ["int8 table"]
    assert check(lambda q: quantize((q.astype(np.float32) - 128) * 0.02), every) == ["int8 table"]
    assert "dequantize" in check(in_int8(lambda x: x * np.float32([[1], [2]])), every)


@pytest.mark.parametrize("kind", ["max", "average"])
def test_pooling(check, kind):
    for shape, op in [
        ((2, 9, 8, 70), pool(kind, (3, 3), 2)),
        ((1, 7, 6, 3), pool(kind, (2, 3), 2, pads=((1, 0), (1, 1)), ceil=True, count_pads=True)),
        ((1, 6, 7, 16), pool(kind, (2, 2), dilation=3)),
        ((2, 13, 130), pool(kind, (4,), 3)),
    ]:
        assert computing(check(interleaved(in_int8(op)), random_bytes(*shape))) == [f"int8 {kind} pool"]
    check(lambda q: pool(kind, (3, 3))(dequantize(q)), random_bytes(1, 21, 4, 5), tolerance=0)
    assert "dequantize" in check(lambda q: pool(kind, (2, 2, 2))(dequantize(q)), random_bytes(1, 3, 4, 5, 2))


def test_a_maximum_of_padding_alone_stays_in_float(check):
    op = pool("max", (2,), pads=((2, 0),))
    assert computing(check(lambda q: op(dequantize(q)), random_bytes(1, 3, 4))) == ["dequantize", "max pool"]


def test_mean_of_an_image(check):
    for keepdims in (True, False):
        mean = ops.Reduce("mean", (2, 3), keepdims)
        assert computing(check(in_int8(mean), random_bytes(2, 75, 7, 5))) == ["int8 average pool"]
        kernels = check(lambda q, mean=mean: mean(dequantize(q)), random_bytes(1, 6, 3, 3))
        assert computing(kernels) == ["int8 average pool to float"]


def test_tensors_stay_bytes_while_they_are_rearranged(check):
    def network(x):
        x = rounded(conv(rounded(x), 12, (3, 3)))
        joined = rounded(build.concat([conv(x, 5, (1, 1)), x, rounded(conv(x, 7, (1, 1)), 0, 2 * STEP)], 1))
        shuffled = joined.reshape(1, 2, 12, 6, 5).transpose((0, 2, 1, 3, 4)).reshape(1, 24, 6, 5).slice(1, 2, 21)
        padded = ops.Pad((1, 3))(shuffled, [[0, 2], [1, 1]], np.float32(0))
        return rounded(conv(pool("max", (2, 2))(padded), 9, (1, 1)).reshape(1, -1))

    kernels = check(network, randn(1, 3, 6, 5), tolerance=0)
    floats = [kernel for kernel in kernels if not kernel.startswith("int8") and kernel != "copy"]
    assert floats == ["quantize", "dequantize"]
