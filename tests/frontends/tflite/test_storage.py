"""Quantized activations, and weights in each of the forms that a file can hold them in."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from mnnconv.frontends import tflite
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Const, constant, ops
from tests.frontends.tflite.nets import RELU6, Net, T, case, check, fed, integers, litert, options, single, x
from tests.support import assert_close, check_model, randn

CONV = options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=RELU6)
DEPTHWISE = options("DepthwiseConv2D", strideH=1, strideW=1, depthMultiplier=2)
DENSE = options("FullyConnected")
SCALES = np.float32([0.004, 0.01, 0.002, 0.006])


def int8s(*shape, seed=0):
    return integers(*shape, low=-127, high=127, dtype=np.int8, seed=seed)


def uint8s(*shape):
    return integers(*shape, low=0, high=255, dtype=np.uint8)


def activation(*shape, seed=0):
    return fed(int8s(*shape, seed=seed), scale=0.02, zero=-7)


def bias(scale=SCALES, axis=0):
    return T(integers(4, low=-900, high=900), scale=0.02 * scale, axis=axis)


def result(scale=0.05, zero=3, type="int8"):
    return T(type=type, scale=scale, zero=zero)


@pytest.mark.parametrize(
    "net",
    [
        case(
            "CONV_2D",
            activation(1, 5, 5, 3),
            T(int8s(4, 3, 3, 3), scale=SCALES),
            bias(),
            opts=CONV,
            out=result(0.04, -128),
        ),
        case(
            "CONV_2D",
            fed(uint8s(1, 5, 5, 3), scale=0.02, zero=120),
            T(uint8s(4, 3, 3, 3), scale=0.005, zero=140),
            bias(0.005),
            opts=CONV,
            out=result(6 / 255, 0, "uint8"),
        ),
        case(
            "DEPTHWISE_CONV_2D",
            activation(1, 5, 5, 2),
            T(int8s(1, 3, 3, 4), scale=SCALES, axis=3),
            bias(),
            opts=DEPTHWISE,
            out=result(),
        ),
        case(
            "TRANSPOSE_CONV",
            [1, 6, 6, 4],
            T(int8s(4, 3, 3, 2), scale=SCALES),
            activation(1, 3, 3, 2),
            bias(),
            opts=options("TransposeConv", strideH=2, strideW=2),
            out=result(),
        ),
        case("FULLY_CONNECTED", activation(3, 8), T(int8s(4, 8), scale=0.005), bias(0.005), opts=DENSE, out=result()),
        case("ADD", activation(3, 8), T(int8s(8), scale=0.03, zero=9), opts=options("Add"), out=result()),
        case("MUL", activation(3, 8), activation(3, 8, seed=1), opts=options("Mul"), out=result()),
        case("MEAN", activation(1, 3, 3, 8), [1, 2], opts=options("Reducer"), out=result(0.01)),
        case("PAD", activation(2, 3), [[1, 0], [0, 2]], out=result(0.02, -7)),
        case("LOGISTIC", activation(3, 8), out=result(1 / 256, -128)),
        case("SOFTMAX", activation(3, 8), opts=options("Softmax", beta=1), out=result(1 / 256, -128)),
        case("QUANTIZE", x(3, 8), out=result()),
        case("QUANTIZE", activation(3, 8), out=result(0.02, 121, "uint8")),
        case("DEQUANTIZE", activation(3, 8)),
        case("RESHAPE", activation(3, 8), [-1], out=result(0.5, 40)),
        case("CAST", activation(3, 8)),
        case("ARG_MAX", activation(3, 8), 1, opts=options("ArgMax", outputType=2), out=result(0.5, 0, "int32")),
        case("CONV_2D", x(1, 5, 5, 3), T(int8s(4, 3, 3, 3), scale=SCALES), randn(4), opts=CONV),
        case("FULLY_CONNECTED", x(3, 8), T(int8s(4, 8), scale=0.005), randn(4), opts=DENSE),
        case("FULLY_CONNECTED", x(3, 8), T(int8s(4, 8).view(np.uint8), scale=0.005), randn(4), opts=DENSE),
        case("EMBEDDING_LOOKUP", fed([3, 0]), T(int8s(4, 8), scale=SCALES)),
    ],
)
def test_quantized_op(net):
    check(net, tolerance=2e-2)


def test_scales_and_integer_weights_reach_the_graph():
    weights = int8s(1, 3, 3, 4)
    inputs = activation(1, 5, 5, 2), T(weights, scale=SCALES, axis=3), bias(axis=3)
    (y,) = single("DEPTHWISE_CONV_2D", *inputs, opts=DEPTHWISE, out=result()).load().results
    transposed, scale, zero = y.inputs
    assert (y.op, y.dtype, scale.array, zero.array) == (ops.Quantize(), np.int8, np.float32(0.05), 3)
    w = transposed.inputs[0].inputs[1]
    assert w.op == ops.Dequantize(0)
    assert isinstance(w.inputs[0], Const)
    np.testing.assert_array_equal(w.inputs[0].array, weights.transpose(3, 0, 1, 2))
    np.testing.assert_array_equal(w.inputs[1].array, SCALES)


def test_sixteen_bit_activations():
    net = Net()
    wide = net.op("QUANTIZE", x(3, 8), out=result(5e-5, 0, "int16"))
    offsets = T(integers(4, dtype=np.int64) * 10**6, scale=5e-5 * 0.005)
    y = net.op("FULLY_CONNECTED", wide, T(int8s(4, 8), scale=0.005), offsets, opts=DENSE, out=result(1e-4, 0, "int16"))
    check(net.gives(net.op("DEQUANTIZE", y)), tolerance=1e-3)


def nibbles(values):
    pairs = values.astype(np.uint8).reshape(-1, 2) & 15
    return pairs[:, 0] | pairs[:, 1] << 4


def test_four_bit_weights():
    w = T(nibbles(integers(4, 8, low=-7, high=7)), type="int4", shape=(4, 8), scale=0.1)
    check(single("FULLY_CONNECTED", activation(3, 8), w, bias(0.1), opts=DENSE, out=result()), tolerance=2e-2)


def test_weights_scaled_by_blocks():
    values, scales = integers(2, 64, low=-8, high=7), np.float16([[0.5, 0.25], [2, 1]])
    net = Net()
    w = net.add(T(nibbles(values), type="int4", shape=values.shape))
    details = schema.BlockwiseQuantizationT(scales=net.add(scales), zeroPoints=-1, blockSize=32)
    net.graph.tensors[w].quantization = schema.QuantizationParametersT(detailsType=2, details=details)
    (y,) = net.gives(net.op("FULLY_CONNECTED", x(1, 64), w, None, opts=DENSE)).load().results
    np.testing.assert_array_equal(constant(y.inputs[1]), values * np.repeat(scales, 32, 1))


def test_half_precision_weights():
    net = Net()
    w = net.op("DEQUANTIZE", randn(4, 8).astype(np.float16))
    check(net.gives(net.op("FULLY_CONNECTED", x(3, 8), w, None, opts=DENSE)))


def test_bfloat16_constant():
    check(single("CAST", T(np.uint16([0x3FC0, 0xC020]), type="bfloat16")))


def sparse(dense, block, order):
    """Block rows and block columns in `order`, the second of them compressed."""
    rows, columns = dense.shape
    blocks = dense.reshape(rows // block[0], block[0], columns // block[1], block[1]).transpose(0, 2, 1, 3)
    blocks = blocks.transpose(*order, 2, 3)
    present = blocks.any((2, 3))
    compressed = schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Int32Vector,
        arraySegments=schema.Int32VectorT([0, *np.cumsum(present.sum(1))]),
        arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
        arrayIndices=schema.Uint8VectorT(np.nonzero(present)[1].astype(np.uint8)),
    )
    blocked = [axis for axis in (0, 1) if block[axis] > 1]
    sizes = [schema.DimensionMetadataT(denseSize=size) for size in (len(present), *(block[axis] for axis in blocked))]
    layout = schema.SparsityParametersT(
        [*order, *range(2, 2 + len(blocked))], blocked, [sizes[0], compressed, *sizes[1:]]
    )
    return T(blocks[present], shape=dense.shape, extra={"sparsity": layout})


@pytest.mark.parametrize(("block", "order"), [((1, 1), (0, 1)), ((1, 4), (0, 1)), ((2, 2), (0, 1)), ((1, 1), (1, 0))])
def test_sparse_weights(block, order):
    dense = randn(4, 8) * np.kron(randn(4 // block[0], 8 // block[1], seed=1) > 0, np.ones(block, np.float32))
    net = Net()
    w = net.op("DENSIFY", sparse(dense, block, order), out=T(shape=dense.shape))
    net.gives(net.op("FULLY_CONNECTED", x(3, 8), w, None, opts=DENSE))
    np.testing.assert_array_equal(constant(net.load().results[0].inputs[1]), dense)
    check(net)


def test_buffer_after_the_flatbuffer(tmp_path):
    w = randn(4, 8)
    net = single("FULLY_CONNECTED", x(3, 8), w, None, opts=DENSE)
    expected = litert(net, net.feeds)
    net.model.buffers[1] = schema.BufferT(offset=4097, size=w.nbytes)
    path = tmp_path / "large.tflite"
    path.write_bytes(net.data().ljust(4097, b"\0") + w.tobytes())
    assert_close(constant(tflite.load(path, Selection()).results[0].inputs[1]), w, 0)
    check_model(path, net.feeds, expected)
