"""Sizes that only a run can tell give TensorFlow's answer, or an error that names the node."""

import numpy as np
import pytest
import tensorflow as tf

import mnnconv
from mnnconv.errors import UsageError
from mnnconv.stock.client import StockError
from tests.frontends.tensorflow.nets import raw
from tests.support import randn, stock


def assert_fails_everywhere(net, changes, message):
    path = mnnconv.convert(net.path, net.path.with_suffix(".mnn"), outputs=net.outputs).path
    feeds = net.feeds | {x.op.name: array for x, array in changes.items()}
    with pytest.raises(UsageError, match=message):
        mnnconv.Session(path).run(feeds)
    with pytest.raises(StockError):
        stock().run(path, feeds)


def test_nearest_resize_breaks_ties_as_tensorflow_does(static):
    x, size = static.given(np.zeros((1, 1, 1, 1), np.int32), shape=(1, None, 1, 1)), static.given([1, 1])
    for settings in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        static.expect(raw.ResizeNearestNeighbor(images=x, size=size, **settings))
    pairs = [(old, new) for old in (2, 6, 14, 22, 26) for new in (1, 7, 13, 22, 41, 46)]
    static.check(*({x: 2**30 + np.arange(old).reshape(1, -1, 1, 1), size: [new, 1]} for old, new in pairs))


def test_weights_of_a_count_may_turn_out_empty(static):
    x, weights = static.given([0, 2, 2, 5]), static.given([1.0, 2.0, 3.0, 4.0], shape=(None,))
    static.expect(raw.Bincount(arr=x, size=4, weights=weights))
    static.check({weights: []})


def test_boxes_may_turn_out_shared_by_the_classes(static):
    corners = np.sort(static.weights(1, 6, 3, 2, 2, low=0), axis=3).reshape(1, 6, 3, 4)
    boxes, scores = static.given(corners, shape=(1, 6, None, 4)), static.floats(1, 6, 3)
    static.expect(tf.image.combined_non_max_suppression(boxes, scores, 2, 4, 0.3))
    static.check({boxes: corners[:, :, :1]})


def test_transposed_convolution_that_turns_out_grouped_fails(static):
    x, shape = static.floats(1, 3, 3, 4), static.given([1, 6, 6, 2])
    static.expect(tf.nn.conv2d_transpose(x, static.weights(3, 3, 2, 4), shape, 2))
    static.check({shape: [1, 5, 5, 2]})
    assert_fails_everywhere(static, {shape: np.int32([1, 6, 6, 4])}, "node 'conv2d_transpose.*grouped")
    assert_fails_everywhere(static, {shape: np.int32([1, 9, 6, 2])}, "node 'conv2d_transpose.*larger than")


def test_convolution_that_turns_out_grouped_fails(static):
    x = static.given(randn(1, 4, 4, 2), shape=(1, 4, 4, None))
    static.expect(tf.nn.conv2d(x, static.weights(3, 3, 2, 4), 1, "SAME"))
    static.check()
    assert_fails_everywhere(static, {x: randn(1, 4, 4, 4)}, "node 'Conv2D")


def test_merged_axes_of_an_einsum_do_not_pass_for_each_other(static):
    a, b = (static.given(randn(2, 3, 3, seed=seed), shape=(2, None, None)) for seed in (0, 1))
    static.expect(raw.Einsum(inputs=[a, b], equation="aij,bij->ab"))
    static.check()
    assert_fails_everywhere(static, {a: randn(2, 1, 3), b: randn(2, 3, 1)}, "node 'Einsum.*differ")
