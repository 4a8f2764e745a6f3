import numpy as np
import pytest

from tests.frontends.tflite.nets import (
    NONE,
    RELU,
    RELU1,
    RELU6,
    SAME,
    VALID,
    Net,
    case,
    check,
    fed,
    integers,
    options,
    single,
    x,
)
from tests.support import randn

# padding, strides, dilations, activation
WINDOWS = [
    (SAME, (1, 1), (1, 1), NONE),
    (SAME, (2, 2), (1, 1), RELU6),
    (VALID, (2, 3), (1, 1), RELU),
    (SAME, (1, 1), (2, 3), RELU1),
    (VALID, (1, 2), (2, 1), NONE),
]
RESIZES = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]


def window(kind, padding=SAME, strides=(1, 1), dilations=None, activation=NONE, **more):
    axes = "DHW"[-len(strides) :]
    more |= {f"stride{axis}": stride for axis, stride in zip(axes, strides, strict=True)}
    more |= {f"dilation{axis}Factor": dilation for axis, dilation in zip(axes, dilations or (), strict=False)}
    return options(kind, padding=padding, fusedActivationFunction=activation, **more)


def transpose_conv(size, kernel, padding, strides, bias=True, activation=NONE):
    given = [-(-n // s) if padding == SAME else (n - k) // s + 1 for n, k, s in zip(size, kernel, strides, strict=True)]
    opts = window("TransposeConv", padding, strides, activation=activation)
    inputs = [[2, *size, 4], randn(4, *kernel, 3), x(2, *given, 3), *[randn(4)] * bias]
    return case("TRANSPOSE_CONV", *inputs, opts=opts)


@pytest.mark.parametrize(
    "net",
    [
        *(case("CONV_2D", x(2, 8, 9, 3), randn(5, 3, 2, 3), randn(5), opts=window("Conv2D", *w)) for w in WINDOWS),
        case("CONV_2D", x(1, 5, 5, 6), randn(4, 3, 3, 3), randn(4), opts=window("Conv2D")),
        case("CONV_2D", x(1, 5, 5, 3), x(4, 3, 3, 3), x(4), opts=window("Conv2D")),
        *(
            case(
                "DEPTHWISE_CONV_2D",
                x(2, 8, 9, 3),
                randn(1, 3, 2, 3 * multiplier),
                randn(3 * multiplier),
                opts=window("DepthwiseConv2D", *w, depthMultiplier=multiplier),
            )
            for w, multiplier in zip(WINDOWS, (1, 1, 2, 3, 1), strict=True)
        ),
        case(
            "DEPTHWISE_CONV_2D",
            x(1, 4, 4, 2),
            randn(1, 3, 3, 4),
            randn(4),
            opts=window("DepthwiseConv2D", depthMultiplier=0),
        ),
        transpose_conv((8, 8), (3, 3), SAME, (2, 2)),
        transpose_conv((7, 9), (4, 2), SAME, (2, 3), bias=False),
        transpose_conv((8, 7), (1, 5), SAME, (2, 1), activation=RELU),
        transpose_conv((8, 9), (3, 2), VALID, (2, 3), activation=RELU6),
        case("CONV_3D", x(1, 4, 5, 6, 2), randn(2, 3, 2, 2, 3), randn(3), opts=window("Conv3D", SAME, (2, 1, 2))),
        case(
            "CONV_3D", x(2, 4, 5, 6, 2), randn(2, 2, 2, 2, 3), opts=window("Conv3D", VALID, (1, 1, 1), (2, 1, 3), RELU)
        ),
        case(
            "CONV_3D_TRANSPOSE",
            [1, 4, 3, 5, 3],
            randn(3, 2, 3, 3, 2),
            x(1, 2, 3, 3, 2),
            randn(3),
            opts=window("Conv3D", SAME, (2, 1, 2)),
        ),
    ],
)
def test_convolution(net):
    check(net)


@pytest.mark.parametrize("kind", ["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"])
@pytest.mark.parametrize(
    ("padding", "strides", "size", "activation"),
    [
        (SAME, (2, 2), (3, 3), NONE),
        (SAME, (1, 3), (2, 4), RELU1),
        (VALID, (2, 1), (3, 2), RELU),
        (VALID, (1, 1), (8, 7), NONE),
    ],
)
def test_pooling(kind, padding, strides, size, activation):
    opts = window("Pool2D", padding, strides, None, activation, filterHeight=size[0], filterWidth=size[1])
    check(single(kind, x(2, 8, 7, 3), opts=opts))


def dense(source, w, bias, **fields):
    return case("FULLY_CONNECTED", source, w, bias, opts=options("FullyConnected", **fields))


@pytest.mark.parametrize(
    "net",
    [
        dense(x(2, 6), randn(4, 6), randn(4), fusedActivationFunction=RELU),
        dense(x(6), randn(4, 6), None),
        dense(x(2, 2, 3, 2), randn(4, 6), randn(4)),
        dense(x(2, 3, 6), randn(4, 6), randn(4), keepNumDims=True),
        dense(x(2, 3, 6), x(4, 6), randn(4), keepNumDims=True, fusedActivationFunction=RELU6),
        case("BATCH_MATMUL", x(2, 3, 4), randn(4, 5), opts=options("BatchMatMul")),
        case("BATCH_MATMUL", x(2, 1, 4, 3), x(3, 4, 5), opts=options("BatchMatMul", adjX=True)),
        case("BATCH_MATMUL", x(3, 4), x(2, 1, 2, 5, 4), opts=options("BatchMatMul", adjY=True)),
        *(
            case(
                "LOCAL_RESPONSE_NORMALIZATION",
                x(1, 2, 3, 6),
                opts=options("LocalResponseNormalization", radius=radius, bias=2.0, alpha=0.4, beta=0.75),
            )
            for radius in (2, 20)
        ),
    ],
)
def test_products_and_normalisation(net):
    check(net)


@pytest.mark.parametrize("fields", RESIZES)
@pytest.mark.parametrize("size", [(28, 6), (46, 7), (5, 1)])
@pytest.mark.parametrize(
    ("kind", "table"), [("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")]
)
def test_resize(kind, table, size, fields):
    check(single(kind, x(2, 14, 3, 2), size, opts=options(table, **fields)))


@pytest.mark.parametrize(
    "net",
    [
        case("RESIZE_BILINEAR", x(1, 3, 4, 2), fed([5, 9]), opts=options("ResizeBilinear", halfPixelCenters=True)),
        case(
            "RESIZE_NEAREST_NEIGHBOR",
            fed(integers(1, 3, 4, 2, dtype=np.int8)),
            [5, 9],
            opts=options("ResizeNearestNeighbor"),
            out="int8",
        ),
        case("DEPTH_TO_SPACE", x(2, 2, 3, 8), opts=options("DepthToSpace", blockSize=2)),
        case("SPACE_TO_DEPTH", x(2, 3, 6, 2), opts=options("SpaceToDepth", blockSize=3)),
        case("SPACE_TO_BATCH_ND", x(2, 5, 4, 3), [2, 3], [[1, 0], [0, 2]]),
        case("SPACE_TO_BATCH_ND", x(2, 5, 3), [3], [[2, 2]]),
        case("BATCH_TO_SPACE_ND", x(12, 3, 2, 3), [2, 3], [[1, 0], [0, 2]]),
        case("BATCH_TO_SPACE_ND", x(6, 3, 2), [3], [[2, 1]]),
    ],
)
def test_rearranged_images(net):
    check(net)


@pytest.mark.parametrize(("padding", "kernel"), [(SAME, 3), (SAME, 1), (VALID, 3)])
def test_one_file_serves_every_size_that_its_signature_allows(padding, kernel):
    net = Net()
    image = net.add(x(1, 8, 8, 3, signature=(-1, -1, -1, 3), name="image"))
    shape = net.op("SHAPE", image, opts=options("Shape", outType=2), out="int32")
    small = net.op("CONV_2D", image, randn(4, kernel, kernel, 3), randn(4), opts=window("Conv2D", padding, (2, 2)))
    opts = window("TransposeConv", padding, (2, 2))
    restored = net.op("TRANSPOSE_CONV", shape, randn(3, kernel, kernel, 4), small, opts=opts)
    size = net.op("SLICE", shape, [1], [2], out="int32")
    resized = net.op("RESIZE_BILINEAR", small, size, opts=options("ResizeBilinear", halfPixelCenters=True))
    net.gives(restored, resized)
    assert net.load().inputs[0].shape == (None, None, None, 3)
    check(net, {"image": randn(2, 7, 10, 3)})
