import itertools

import numpy as np
import tensorflow as tf

from tests.frontends.tensorflow.nets import kinds, raw, v1
from tests.support import check_model

EXPLICIT = [[0, 0], [1, 2], [0, 1], [0, 0]]


def test_convolution(net):
    x = net.floats(2, 9, 8, 4)
    for kernel, padding in itertools.product([(1, 1), (3, 3), (2, 3)], ["SAME", "VALID", EXPLICIT]):
        for strides, dilations in [(1, 1), (2, 1), ((3, 1), 1), (1, (2, 3))]:
            net.expect(tf.nn.conv2d(x, net.weights(*kernel, 4, 5), strides, padding, dilations=dilations))
    net.expect(tf.nn.conv2d(x, net.weights(3, 3, 2, 6), 1, "SAME"))
    net.expect(tf.nn.conv2d(x, net.given(net.weights(3, 3, 4, 2)), 2, "SAME"))
    net.expect(tf.nn.bias_add(tf.nn.conv1d(net.floats(2, 9, 3), net.weights(3, 3, 4), 2, "SAME"), net.weights(4)))
    net.expect(tf.nn.atrous_conv2d(x, net.weights(3, 3, 4, 2), 2, "SAME"))
    net.expect(raw.Conv(input=x, filter=net.weights(3, 2, 4, 2), strides=[1, 2, 1, 1], padding="SAME"))
    fused = {"paddings": EXPLICIT, "filter": net.weights(3, 3, 4, 2), "strides": [1, 2, 2, 1], "padding": "VALID"}
    x = x[:1]  # TensorFlow's fused kernels disagree with its own Pad and Conv2D on any later image
    net.expect(raw.FusedPadConv2D(input=x, mode="REFLECT", **fused))
    net.expect(raw.FusedResizeAndPadConv2D(input=x, size=[6, 11], mode="SYMMETRIC", resize_align_corners=True, **fused))
    net.check()


def test_depthwise_convolution(net):
    x = net.floats(2, 9, 8, 3)
    for multiplier, padding, stride in itertools.product([1, 2], ["SAME", "VALID", EXPLICIT], [1, 2]):
        net.expect(tf.nn.depthwise_conv2d(x, net.weights(3, 2, 3, multiplier), [1, stride, stride, 1], padding))
    net.expect(v1.nn.depthwise_conv2d(x, net.weights(3, 3, 3, 1), [1] * 4, "SAME", rate=[2, 3]))
    net.expect(tf.nn.separable_conv2d(x, net.weights(3, 3, 3, 2), net.weights(1, 1, 6, 4), [1] * 4, "SAME"))
    net.check()


def test_transposed_convolution(net):
    for k, stride, padding, size in itertools.product([1, 3, 4], [1, 2], ["SAME", "VALID"], [7, 8]):
        cells = -(-(size if padding == "SAME" else size - k + 1) // stride)
        x = net.floats(2, cells, cells, 6)
        shape = [tf.shape(x)[0], *[tf.shape(x)[1] + (size - cells)] * 2, 3]
        net.expect(tf.nn.conv2d_transpose(x, net.weights(k, k, 3, 6), shape, stride, padding))
        if size == 8:
            depthwise = tf.nn.depthwise_conv2d_backprop_input
            net.expect(depthwise(shape, net.weights(k, k, 3, 2), x, [1, stride, stride, 1], padding))
    x = net.floats(1, 4, 4, 2)
    net.expect(tf.nn.conv2d_transpose(x, net.weights(3, 3, 5, 2), [1, 7, 8, 5], 2, EXPLICIT))
    net.expect(tf.nn.conv2d_transpose(x, net.weights(3, 3, 5, 2), [1, 8, 8, 5], 1, "VALID", dilations=2))
    net.check()


def test_pooling(net):
    x = net.floats(2, 9, 8, 6)
    for window, strides, padding in itertools.product([2, 3, (1, 4)], [1, 2, (3, 1)], ["SAME", "VALID"]):
        net.expect(tf.nn.max_pool2d(x, window, strides, padding), tf.nn.avg_pool2d(x, window, strides, padding))
    net.expect(tf.nn.max_pool2d(x, 3, 2, EXPLICIT), tf.nn.avg_pool1d(net.floats(2, 7, 3), 3, 2, "SAME"))
    net.expect(raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"))
    net.expect(raw.MaxPool(input=x, ksize=[1, 1, 1, 3], strides=[1, 1, 1, 3], padding="VALID"))
    for padding, (strides, rates) in itertools.product(["SAME", "VALID"], [(1, 2), (2, 1)]):
        steps, rates = [1, strides, 1, 1], [1, rates, rates, 1]
        net.expect(tf.nn.dilation2d(x, net.weights(2, 3, 6), steps, padding, "NHWC", rates))
        net.expect(tf.image.extract_patches(x, [1, 3, 2, 1], steps, rates, padding))
    net.expect(tf.image.extract_patches(net.floats(1, 4, 6, 3), [1, 2, 2, 1], [1, 2, 2, 1], [1] * 4, "VALID"))
    net.check()


def test_volumes(net):
    x = net.floats(1, 5, 6, 4, 2)
    for padding, strides in itertools.product(["SAME", "VALID"], [[1] * 5, [1, 2, 1, 2, 1]]):
        y = tf.nn.conv3d(x, net.weights(2, 3, 3, 2, 3), strides, padding)
        net.expect(y, tf.nn.conv3d_transpose(y, net.weights(2, 3, 3, 2, 3), [1, 5, 6, 4, 2], strides, padding))
        net.expect(tf.nn.max_pool3d(x, 3, strides, padding), tf.nn.avg_pool3d(x, 2, strides, padding))
    net.check()


def test_normalisation(net):
    x = net.floats(2, 3, 4, 6)
    scale, offset, mean, variance = net.weights(6), net.weights(6), net.weights(6), net.weights(6, low=0.01)
    parameters = {"x": x, "scale": scale, "offset": offset, "mean": mean, "variance": variance}
    for op in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3):
        net.expect(op(**parameters, is_training=False)[0], op(**parameters, epsilon=0.1, is_training=True)[0])
    net.expect(tf.nn.batch_normalization(x, *tf.nn.moments(x, [1, 2], keepdims=True), offset, scale, 1e-3))
    net.expect(tf.nn.lrn(x), tf.nn.lrn(x, 2, 2.0, 0.3, 0.75), tf.image.adjust_contrast(x, 1.7))
    net.check()


def test_batch_norm_of_the_oldest_graphs(static):
    """TensorFlow no longer builds or runs this op, so its successor gives the answer."""
    x, parameters = static.floats(1, 2, 3, 4), [tf.constant(static.weights(4, low=0.1)) for _ in range(4)]
    mean, variance, offset, scale = parameters
    answers = {
        f"y{flag}": tf.nn.batch_normalization(x, mean, variance, offset, scale if flag else None, 0.01)
        for flag in (0, 1)
    }
    with v1.Session() as session:
        expected = session.run(answers, {x: static.feeds["x"]})
    graph = static.graph.as_graph_def()
    for flag in (0, 1):
        inputs = [tensor.op.name for tensor in (x, *parameters)]
        node = graph.node.add(name=f"y{flag}", op="BatchNormWithGlobalNormalization", input=inputs)
        node.attr["variance_epsilon"].f, node.attr["scale_after_normalization"].b = 0.01, bool(flag)
    static.path.write_bytes(graph.SerializeToString())
    check_model(static.path, static.feeds, expected, outputs=list(expected))


def test_channels_first(static):
    """Not every build of TensorFlow runs these on a CPU, so the answers come from the same ops with channels last."""
    image = static.weights(2, 7, 6, 4)
    first = static.given(image.transpose(0, 3, 1, 2))
    w, depthwise, vector = static.weights(3, 2, 4, 4), static.weights(3, 3, 4, 2), static.weights(4, low=0.1)

    def layers(x, layout):
        def order(n, h, w, c):
            return [n, h, w, c] if layout == "NHWC" else [n, c, h, w]

        return [
            tf.nn.conv2d(x, w, order(1, 2, 1, 1), order(*EXPLICIT), layout),
            tf.nn.conv2d(x, w, 1, "SAME", layout, order(1, 1, 2, 1)),
            tf.nn.depthwise_conv2d(x, depthwise, order(1, 2, 2, 1), "SAME", layout),
            tf.nn.conv2d_transpose(x, w, order(2, 14, 6, 4), order(1, 2, 1, 1), "SAME", layout),
            tf.nn.max_pool2d(x, order(1, 3, 2, 1), order(1, 2, 1, 1), "SAME", layout),
            tf.nn.avg_pool2d(x, order(1, 3, 2, 1), order(1, 2, 1, 1), "VALID", layout),
            tf.nn.bias_add(x, vector, layout),
            v1.nn.fused_batch_norm(x, vector, vector, vector, vector, data_format=layout, is_training=False)[0],
            v1.nn.fused_batch_norm(x, vector, vector, data_format=layout)[0],
            tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2, layout) + 1, 2, layout),
        ]

    static.expect(layers(first, "NCHW"))
    with v1.Session(graph=tf.Graph()) as session:
        answers = [y.transpose(0, 3, 1, 2) for y in session.run(layers(tf.constant(image), "NHWC"))]
    check_model(static.save(), static.feeds, dict(zip(static.outputs, answers, strict=True)), outputs=static.outputs)


def test_blocks(net):
    x = net.floats(4, 4, 6, 8)
    net.expect(tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2))
    net.expect(tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]]), tf.batch_to_space(x, [2, 2], [[0, 1], [2, 0]]))
    net.expect(tf.space_to_batch(net.floats(2, 5, 3), [3], [[1, 0]]), tf.batch_to_space(x, [4], net.given([[1, 2]])))
    net.expect(raw.SpaceToBatch(input=x, paddings=[[0, 2], [1, 1]], block_size=2))
    net.expect(raw.BatchToSpace(input=x, crops=[[0, 2], [1, 1]], block_size=2))
    net.check()


def test_resizing(net):
    x = net.floats(2, 5, 7, 3)
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    for size, mode in itertools.product([(10, 14), (3, 4), (8, 1), net.given([11, 9])], modes):
        net.expect(raw.ResizeBilinear(images=x, size=size, **mode))
        net.expect(raw.ResizeNearestNeighbor(images=x, size=size, **mode))
    net.expect(raw.ResizeBilinear(images=net.ints(1, 3, 3, 1, low=0, dtype=np.uint8), size=[4, 5]))
    net.expect(raw.ResizeNearestNeighbor(images=net.ints(1, 3, 3, 1), size=[4, 5]))
    net.check()


def test_resizing_with_wide_kernels(static):
    x = static.floats(2, 6, 7, 3)
    for size in [(12, 16), (3, 4), (9, 1)]:
        for mode in [{}, {"align_corners": True}, {"half_pixel_centers": True}]:
            static.expect(raw.ResizeBicubic(images=x, size=size, **mode))
        static.expect([raw.ResizeArea(images=x, size=size, align_corners=corners) for corners in (False, True)])
        for method in ("bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"):
            static.expect(tf.image.resize(x, size, method, antialias=True))
        static.expect(tf.image.resize(x, size, "lanczos3"))
    moved = {"size": [8, 5], "scale": [1.25, 0.5], "translation": [1.0, -0.3]}
    static.expect([raw.ScaleAndTranslate(images=x, kernel_type=kernel, **moved) for kernel in ("box", "lanczos1")])
    static.check()


def test_cropping(net):
    x = net.floats(2, 6, 7, 3)
    boxes = net.tensor(np.float32([[0, 0, 1, 1], [0.1, 0.2, 0.7, 0.9], [0.9, 0.8, 0.2, 0.1], [-0.3, 0.4, 1.2, 1.5]]))
    for size, method in itertools.product([(3, 5), (1, 2), net.given([5, 1])], ["bilinear", "nearest"]):
        net.expect(tf.image.crop_and_resize(x, boxes, net.given([1, 0, 1, 1]), size, method, extrapolation_value=-4))
    net.check()


def test_suppression(net):
    corners = net.weights(2, 12, 3, 2, low=-0.1, high=0.6)
    every = np.concatenate([corners, corners + net.weights(2, 12, 3, 2, low=0.3, high=0.6)], -1)
    common = {"boxes": net.tensor(every[0, :, 0]), "scores": net.floats(12), "max_output_size": 8}
    limits = {"iou_threshold": 0.3, "score_threshold": -0.5}
    net.expect(raw.NonMaxSuppression(**common), raw.NonMaxSuppressionV2(**common, iou_threshold=net.given(0.2)))
    net.expect(raw.NonMaxSuppressionV3(**common, **limits))
    for pad in (False, True):
        net.expect(raw.NonMaxSuppressionV4(**common, **limits, pad_to_max_output_size=pad))
        net.expect(raw.NonMaxSuppressionV5(**common, **limits, soft_nms_sigma=0.0, pad_to_max_output_size=pad))
    scores = net.floats(2, 12, 3, low=0, high=1)
    for boxes, flag in [(every, False), (every[:, :, :1], True)]:
        boxes = net.given(boxes, shape=[None if net.dynamic else 2, *boxes.shape[1:]])
        net.expect(tf.image.combined_non_max_suppression(boxes, scores, 3, 11, 0.3, 0.4, flag, flag))
    net.check()


def test_fused_cells(net):
    x, c, h = net.floats(5, 2, 3), net.floats(2, 4), net.floats(2, 4)
    weights = {"w": net.weights(7, 16), "b": net.weights(16)} | {key: net.weights(4) for key in ("wci", "wcf", "wco")}
    state = {"cs_prev": c, "h_prev": h, **weights}
    for options in [{}, {"cell_clip": -1.0}, {"cell_clip": 0.4, "use_peephole": True}]:
        net.expect(raw.LSTMBlockCell(x=x[0], forget_bias=0.5, **state, **options))
        for op in (raw.BlockLSTM, raw.BlockLSTMV2):
            net.expect(op(seq_len_max=5, x=x, **state, **options))
            short = op(seq_len_max=net.given(3, np.int64), x=x, **state, **options)
            net.expect(short.h)
    gates = {"w_ru": net.weights(7, 8), "w_c": net.weights(7, 4), "b_ru": net.weights(8), "b_c": net.weights(4)}
    net.expect(raw.GRUBlockCell(x=x[0], h_prev=h, **gates))
    assert kinds(net.load()).count("LSTM") == 3
    net.check()
