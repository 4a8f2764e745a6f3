import numpy as np
import pytest

from mnnconv.ir import I8, I32, build, ops
from tests.passes.helpers import conv, kinds, nhwc_conv, optimized, tensor, weights

UNIT = {"strides": (1, 1), "dilations": (1, 1), "pads": ((0, 0), (0, 0))}


def deconv(x):
    return ops.ConvTranspose(**UNIT, output_pads=(0, 0), groups=2)(x, weights(6, 2, 3, 3), weights(4))


@pytest.mark.parametrize(("layer", "kind"), [(conv, "Conv"), (deconv, "ConvTranspose")])
def test_batch_norm_scale_and_clip_fold_into_the_layer(layer, kind):
    x = tensor(None, 6, None, 5)
    y = ops.ChannelAffine()(layer(x), weights(4), weights(4))
    y = ops.Binary("min")(ops.Binary("max")(weights(4, 1, 1) - y / (5 + weights(1, 4, 1, 1)), 0.0), 6.0)
    graph = optimized(x, y)
    assert kinds(graph) == [kind]
    assert graph.nodes[0].op.act == ops.RELU6
    assert len(optimized(x, y, level=0).nodes) == 5


@pytest.mark.parametrize("c", [weights(4), weights(1, 1, 4, 1, 1), np.float32(-np.inf)], ids=["width", "rank", "inf"])
def test_other_constants_stay_out_of_the_layer(c):
    x = tensor(1, 4, 4, 4)
    assert kinds(optimized(x, conv(x) + c)) == ["Conv", "add"]


def test_a_layer_with_two_readers_is_computed_once():
    x = tensor(1, 4, 4, 4)
    y = conv(x)
    assert kinds(optimized(x, y, ops.RELU(y))) == ["Conv", "Clip"]


def test_bias_and_clip_fold_through_a_squeeze():
    x = tensor(None, None, 3)
    y = nhwc_conv(build.pad(x, [(0, 0), (2, 0)]).unsqueeze(1)).squeeze(1)
    assert not {"add", "Clip"} & set(kinds(optimized(x, ops.RELU(y + weights(4)))))


@pytest.mark.parametrize(
    ("widths", "mode", "fill", "stays"),
    [
        ([(0, 0), (0, 1), (2, 1)], "constant", 0, False),
        ([(0, 0), (1, 1)], "constant", 1, True),
        ([(0, 0), (1, 1)], "reflect", 0, True),
        ([(1, 0), (1, 1)], "constant", 0, True),
    ],
)
def test_only_spatial_zeros_fold_into_a_convolution(widths, mode, fill, stays):
    x = tensor(1, None, 5, 3)
    assert ("Pad" in kinds(optimized(x, nhwc_conv(build.pad(x, widths, mode, fill))))) == stays


@pytest.mark.parametrize(("kind", "relu", "stays"), [("max", False, True), ("max", True, False), ("average", 0, False)])
def test_zeros_fold_into_a_maximum_only_after_a_relu(kind, relu, stays):
    x = tensor(1, 2, 6, 6)
    padded = build.pad(ops.RELU(x) if relu else x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    assert ("Pad" in kinds(optimized(x, ops.Pool(kind=kind, window=(3, 3), **UNIT)(padded)))) == stays


@pytest.mark.parametrize("size", [7, None])
def test_space_to_batch_becomes_dilation(size):
    x = tensor(2, 3, size, size)
    extra = [(2 - (x.dim(axis) + 4) % 2) % 2 for axis in (2, 3)]
    pads, crops = (build.vector(n, n + extra[0], n, n + extra[1]).reshape(2, 2) for n in (2, 0))
    y = conv(ops.SpaceToBatch((2, 2))(x, pads), pads=UNIT["pads"])
    graph = optimized(x, ops.RELU(ops.BatchToSpace((2, 2))(y + weights(4, 1, 1), crops)))
    assert kinds(graph) == ["Conv"]
    assert graph.nodes[0].op.dilations == (2, 2)


def test_space_to_batch_whose_crops_exceed_its_pads():
    x = tensor(1, 3, 8, 8)
    y = conv(ops.SpaceToBatch((2, 2))(x, [[0, 0], [1, 1]]), pads=UNIT["pads"])
    assert kinds(optimized(x, ops.BatchToSpace((2, 2))(y, [[1, 0], [0, 1]]))) == ["Conv", "Slice"]


def test_quantized_weights_stay_integers():
    x, scales = tensor(2, 3, 2, 2), np.float32([0.1, 0.2, 0.3])
    w = ops.Dequantize(1)((20 * weights(12, 3)).astype(I8), scales, np.zeros(3, I8))
    bias = ops.Dequantize(0)(np.int32([1, 2, 3]), scales, np.zeros(3, I32))
    graph = optimized(x, ops.RELU(ops.MatMul()(x.transpose((0, 2, 3, 1)).reshape(2, 12), w) + bias))
    assert kinds(graph) == ["Reshape", "Dequantize", "Dequantize", "Dense"]
    assert [v.inputs[0].dtype for v in graph.results[0].inputs[1:]] == [I8, I32]


@pytest.mark.parametrize(("scale", "count"), [(0.1, 1), (0.2, 3)])
def test_only_an_exact_requantization_goes(scale, count):
    x, zero = tensor(9), np.int8(3)
    y = ops.Dequantize()(ops.Quantize()(x, 0.1, zero), 0.1, zero)
    assert len(optimized(x, ops.Quantize()(y, scale, zero)).nodes) == count
