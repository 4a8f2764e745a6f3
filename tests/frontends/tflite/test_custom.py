"""Suppression, and the custom ops of SSD and MediaPipe models."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite.oracle import run
from tests.frontends.tflite.nets import Net, T, check, fed, single, x
from tests.support import randn

RNG = np.random.default_rng(0)
CORNERS = RNG.uniform(0, 0.4, (30, 2))
BOXES = np.float32(np.hstack([CORNERS, CORNERS + RNG.uniform(0.3, 0.5, (30, 2))]))
SCORES = np.float32(RNG.uniform(0, 1, (1, 30, 4)))
SSD = {"num_classes": 3, "max_detections": 8, "max_classes_per_detection": 1}
SSD |= {
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def check_as_verify_does(net, folder):
    names = [net.graph.tensors[index].name for index in net.graph.outputs]
    check(net, expected=run(net.save(folder), net.feeds, names, Selection()))


@pytest.mark.parametrize(("limit", "least"), [(3, 0.0), (20, 0.5), (4, 2.0)])
def test_non_max_suppression(limit, least):
    inputs = fed(BOXES), fed(SCORES[0, :, 0].copy()), limit, 0.4, least
    check(single("NON_MAX_SUPPRESSION_V4", *inputs, out=["int32", "int32"]))
    check(single("NON_MAX_SUPPRESSION_V5", *inputs, 0.0, out=["int32", "float32", "int32"]))


def test_overlap_at_the_threshold_suppresses():
    boxes = fed([[0.0, 0, 2, 1], [0, 0, 1, 1]])
    check(single("NON_MAX_SUPPRESSION_V4", boxes, fed([0.9, 0.8]), 2, 0.5, 0.0, out=["int32", "int32"]))


def detector(custom, width=4):
    inputs = x(1, 30, width), fed(SCORES), BOXES
    return single("TFLite_Detection_PostProcess", *inputs, custom=custom, out=["float32"] * 4)


@pytest.mark.parametrize(
    ("changes", "width"),
    [
        ({}, 4),
        ({"num_classes": 4, "max_detections": 25, "_output_quantized": True}, 6),
        ({"max_classes_per_detection": 2, "max_detections": 20}, 4),
        ({"nms_score_threshold": float(SCORES[..., 1:].max())}, 4),
        ({"nms_score_threshold": 2.0}, 4),
        ({"use_regular_nms": True, "detections_per_class": 2}, 4),
        ({"use_regular_nms": True, "max_detections": 5}, 4),
    ],
)
def test_detection_post_process(changes, width, tmp_path):
    check_as_verify_does(detector(flexbuffers.Dumps(SSD | changes), width), tmp_path)


def test_detection_options_are_all_accounted_for():
    with pytest.raises(UnsupportedError, match="'soft' is not supported"):
        detector(flexbuffers.Dumps(SSD | {"soft": 1})).load()
    with pytest.raises(InvalidModelError, match="options are damaged"):
        detector(flexbuffers.Dumps(SSD)[40:]).load()


@pytest.mark.parametrize(("padding", "kernel", "size"), [(1, 2, (8, 6)), (1, 3, (8, 6)), (2, 3, (9, 7))])
def test_transposed_convolution_with_bias(padding, kernel, size, tmp_path):
    inputs = x(1, 4, 3, 3), randn(2, kernel, kernel, 3), randn(2)
    custom = struct.pack("<3i", padding, 2, 2)
    net = single("Convolution2DTransposeBias", *inputs, custom=custom, out=T(shape=(1, *size, 2)))
    check_as_verify_does(net, tmp_path)


@pytest.mark.parametrize(("height", "width"), [(2, 2), (2, 3)])
def test_unpooling_returns_each_maximum_to_its_place(height, width, tmp_path):
    net, small = Net(), T(shape=(1, 4 // height, 6 // width, 3))
    custom = struct.pack("<10i", 1, width, height, width, height, *[0] * 5)
    pooled, positions = net.op("MaxPoolingWithArgmax2D", x(1, 4, 6, 3), custom=custom, out=[small, small])
    custom = struct.pack("<10i", 2, width, height, width, height, *[0] * 5)
    restored = net.op("MaxUnpooling2D", pooled, positions, custom=custom, out=T(shape=(1, 4, 6, 3)))
    check_as_verify_does(net.gives(restored), tmp_path)
