"""Convolution, pooling and resizing, over their attributes and with unknown sizes."""

import numpy as np
import pytest

from mnnconv.ir import ops
from tests.frontends.onnx.models import Fixed, check, check_op, integers, parse, translated
from tests.support import randn

IMAGE = randn(2, 4, 7, 10)
OPEN = (0, 2, 3)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"pads": [0, 1, 2, 0], "strides": [2, 1]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
        {"auto_pad": "VALID", "dilations": [2, 1]},
        {"group": 2},
        {"group": 4, "pads": [1, 1, 1, 1]},
    ],
    ids=str,
)
def test_convolutions(attributes):
    group = attributes.get("group", 1)
    check_op("Conv", IMAGE, Fixed(randn(8, 4 // group, 3, 2)), Fixed(randn(8)), unknown=OPEN, **attributes)
    check_op("ConvTranspose", IMAGE, Fixed(randn(4, 3, 3, 4)), unknown=OPEN, **attributes)


@pytest.mark.parametrize("sizes", [(9,), (4, 5, 6)])
def test_other_ranks(sizes):
    x, kernel = randn(2, 3, *sizes), [2] * len(sizes)
    settings = {"strides": kernel, "pads": [1, 0] * len(sizes), "unknown": (0, 2)}
    check_op("Conv", x, Fixed(randn(4, 3, *kernel)), **settings)
    check_op("ConvTranspose", x, Fixed(randn(3, 2, *kernel)), **settings)
    check_op("MaxPool", x, kernel_shape=kernel, **settings)
    check_op("AveragePool", x, kernel_shape=kernel, **settings)


@pytest.mark.parametrize(
    "attributes",
    [
        {"output_padding": [1, 0], "pads": [1, 0, 0, 1]},
        {"output_shape": [14, 20]},
        {"output_shape": [14, 19], "auto_pad": "SAME_UPPER"},
        {"output_shape": [16, 22]},
    ],
    ids=str,
)
def test_sizes_of_transposed_convolution(attributes):
    check_op("ConvTranspose", IMAGE, Fixed(randn(4, 3, 3, 3)), strides=[2, 2], **attributes)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "attributes",
    [{"ceil_mode": 1}, {"ceil_mode": 1, "pads": [1, 1, 1, 0]}, {"auto_pad": "SAME_LOWER"}, {"dilations": [2, 1]}],
    ids=str,
)
def test_pooling(op, attributes):
    check_op(op, IMAGE, kernel_shape=[2, 3], strides=[2, 2], unknown=OPEN, **attributes)


def test_average_that_counts_padding():
    settings = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "count_include_pad": 1}
    check_op("AveragePool", IMAGE, ceil_mode=1, unknown=OPEN, **settings)
    check_op("AveragePool", IMAGE, opset=7, **settings)


@pytest.mark.parametrize("order", [0, 1])
def test_positions_of_maxima_with_ties(order):
    x = integers(2, 3, 5, 6, low=0, high=2).astype(np.float32)
    settings = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1}
    check_op("MaxPool", x, outputs=2, storage_order=order, unknown=OPEN, **settings)


def test_unpooling_to_the_size_before_pooling():
    model = parse("""g (float[n,2,h,w] x) => (float[n,2,h,w] y) {
        pooled, positions = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        shape = Shape(x)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (pooled, positions, shape)
    }""")
    check(model, {"x": randn(1, 2, 4, 6)}, {"x": randn(2, 2, 5, 7)})
    check(model, {"x": randn(2, 2, 5, 7)}, shapes={"x": (2, 2, 5, 7)})


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pooling(op):
    check_op(op, IMAGE, unknown=OPEN)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
)
def test_resize(mode, coordinates):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "unknown": OPEN}
    check_op("Resize", IMAGE, None, [1.0, 1.0, 2.0, 0.5], **settings)
    check_op("Resize", IMAGE, None, None, [2, 4, 4, 13], **settings)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"nearest_mode": "ceil"},
        {"nearest_mode": "round_prefer_ceil"},
    ],
    ids=str,
)
def test_resize_options(attributes):
    check_op("Resize", IMAGE, None, None, [6, 3], axes=[3, 2], unknown=OPEN, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_old_opsets(mode):
    check_op("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7, unknown=OPEN)
    check_op("Upsample", IMAGE, [1.0, 1.0, 3.0, 2.0], mode=mode, opset=9)
    check_op("Resize", IMAGE, [1.0, 1.0, 0.6, 1.7], mode=mode, opset=10, unknown=OPEN)
    check_op("Resize", IMAGE, np.array([1, 1, 0.6, 1.7], np.float32), mode=mode, opset=10)
    empty = Fixed([], np.float32)
    check_op("Resize", IMAGE, empty, empty, [2, 4, 9, 4], mode=mode, opset=11)


def test_resize_of_other_axes_and_types():
    check_op("Resize", IMAGE, None, [1.0, 2.0, 2.0, 1.0], mode="linear", unknown=(0, 1, 2))
    check_op("Resize", IMAGE, None, [2.0, 2.0, 2.0, 2.0])
    check_op("Resize", randn(3, 4), None, [2.0, 1.5], mode="linear")
    check_op("Resize", randn(2, 3, 4), None, [1.0, 1.0, 2.5], mode="linear", unknown=(0, 2))
    check_op("Resize", randn(1, 2, 3, 4, 2), None, None, [1, 2, 4, 3, 5], mode="linear")
    check_op("Resize", integers(1, 2, 3, 4, low=0, high=255, dtype=np.uint8), None, [1.0, 1.0, 2.0, 2.0])
    check_op("Resize", IMAGE, None, np.array([1, 1, 2, 1.5], np.float32), mode="linear")


def test_resize_to_the_size_of_another_tensor_is_one_op():
    model = parse("""g (float[n,3,h,w] x, float[n,1,H,W] like) => (float[n,3,H,W] y) {
        front = Shape <end = 2> (x)
        back = Shape <start = 2> (like)
        sizes = Concat <axis = 0> (front, back)
        y = Resize <mode = "linear"> (x, , , sizes)
    }""")
    assert isinstance(translated(model).outputs["y"].op, ops.Resize)
    check(model, *({"x": randn(n, 3, 4, 5), "like": randn(n, 1, h, 7)} for n, h in [(1, 8), (2, 3)]))


def test_fractional_size_with_aligned_corners():
    settings = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    check_op("Resize", IMAGE, None, [1.0, 1.0, 0.5, 0.5], **settings)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(mode, padding, corners):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    check_op("GridSample", IMAGE, randn(2, 3, 5, 2), unknown=OPEN, **settings)
    if mode != "cubic":
        check_op("GridSample", randn(2, 2, 3, 4, 5), randn(2, 2, 3, 2, 3), **settings)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "ratio"), [(10, 0), (16, 0), (16, 2)])
def test_roi_align(mode, opset, ratio):
    rois = np.array([[0, 0, 19, 13], [3.3, 2.1, 4, 9], [-6, -5, 8, 30]], np.float32)
    settings = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": ratio}
    check_op("RoiAlign", IMAGE, rois, np.array([1, 0, 1]), mode=mode, opset=opset, unknown=OPEN, **settings)


def test_max_roi_pool():
    rois = np.array([[1, 0, 0, 19, 13], [0, 3.3, 2.1, 4, 9], [1, -6, -5, 8, 30]], np.float32)
    check_op("MaxRoiPool", IMAGE, rois, pooled_shape=[2, 3], spatial_scale=0.5)


def test_deformable_convolution():
    inputs = IMAGE, Fixed(randn(6, 2, 2, 3)), randn(2, 24, 4, 6), Fixed(randn(6)), randn(2, 12, 4, 6)
    check_op("DeformConv", *inputs, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2])


def test_columns_to_image():
    check_op("Col2Im", randn(2, 12, 9), [6, 7], [2, 3], strides=[2, 2], pads=[1, 0, 0, 1], unknown=(0,))


def test_retired_image_ops():
    check_op("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0], opset=8)
    check_op("Crop", IMAGE, border=[1, 2, 0, 1], opset=8, unknown=OPEN)
    check_op("Crop", IMAGE, border=[1, 2, 0, 1], scale=[3, 4], opset=8)
