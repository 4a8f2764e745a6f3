"""Each layer against OpenCV, or against Caffe's definition in NumPy where OpenCV lacks it or departs from it."""

import numpy as np
import pytest

from mnnconv.errors import InvalidModelError
from tests.support import randn
from tests.support.caffe import check, layer

IMAGE = (2, 6, 7, 9)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def conv(parameters, outputs=6):
    return f"convolution_param {{ num_output: {outputs} {parameters} }}"


OPENCV = [
    ("Convolution", conv("kernel_size: 3"), IMAGE),
    ("Convolution", conv("kernel_size: 3 pad: 2 stride: 2 dilation: 2 group: 2 bias_term: false"), IMAGE),
    ("Convolution", conv("kernel_h: 1 kernel_w: 3 pad_h: 0 pad_w: 1 stride_h: 2 stride_w: 1 engine: CAFFE"), IMAGE),
    ("Convolution", conv("kernel_size: [3, 2] pad: [1, 0] stride: [1, 2] dilation: [2, 1]"), IMAGE),
    ("Convolution", conv("kernel_size: 3 group: 6", outputs=12), IMAGE),
    (
        "Convolution",
        conv("kernel_size: [2, 3, 3] pad: [0, 1, 1] stride: [1, 2, 2] dilation: [1, 1, 1]"),
        (1, 2, 4, 5, 6),
    ),
    ("Deconvolution", conv("kernel_size: 4 stride: 2 pad: 1 group: 6 bias_term: false"), IMAGE),
    ("Deconvolution", conv("kernel_h: 2 kernel_w: 3 stride_h: 2 stride_w: 3", outputs=5), IMAGE),
    ("InnerProduct", "inner_product_param { num_output: 5 }", IMAGE),
    ("InnerProduct", "inner_product_param { num_output: 5 axis: -1 bias_term: false }", IMAGE),
    ("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", IMAGE),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", IMAGE),
    ("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 pad: 1 }", IMAGE),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", (1, 3, 8, 7)),
    ("Pooling", "pooling_param { pool: AVE kernel_h: 3 kernel_w: 2 stride_h: 3 stride_w: 1 pad_h: 1 pad_w: 0 }", IMAGE),
    ("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }", IMAGE),
    ("Pooling", "pooling_param { kernel_size: 2 stride: 2 round_mode: FLOOR }", IMAGE),
    ("Pooling", "pooling_param { pool: AVE global_pooling: true }", IMAGE),
    ("Pooling", "pooling_param { global_pooling: true }", IMAGE),
    ("BatchNorm", "", IMAGE),
    ("BatchNorm", "batch_norm_param { eps: 0.1 use_global_stats: true }", (4, 5)),
    ("Scale", "", IMAGE),
    ("Scale", "scale_param { bias_term: true }", (3, 5)),
    ("PReLU", "", IMAGE),
    ("PReLU", "", (3, 5)),
    ("PReLU", "prelu_param { channel_shared: true }", IMAGE),
    ("Normalize", "norm_param { across_spatial: false channel_shared: false }", IMAGE),
    ("Normalize", "", IMAGE),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.5 beta: 0.6 }", IMAGE),
    ("MVN", "", IMAGE),
    ("MVN", "mvn_param { across_channels: true normalize_variance: false }", IMAGE),
    ("Softmax", "", IMAGE),
    ("Softmax", "softmax_param { axis: -1 }", (2, 3, 5)),
    ("ReLU", "", IMAGE),
    ("ReLU", "relu_param { negative_slope: 0.1 }", IMAGE),
    ("ELU", "elu_param { alpha: 0.5 }", IMAGE),
    ("Sigmoid", "", IMAGE),
    ("TanH", "", IMAGE),
    ("AbsVal", "", IMAGE),
    ("BNLL", "", IMAGE),
    ("Power", "power_param { power: 2 scale: 0.5 shift: -1 }", IMAGE),
    ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }", IMAGE),
    ("Dropout", "dropout_param { dropout_ratio: 0.3 }", IMAGE),
    ("Dropout", "dropout_param { dropout_ratio: 0.3 scale_train: false }", IMAGE),
    ("Flatten", "", IMAGE),
    ("Flatten", "flatten_param { axis: 0 end_axis: -2 }", IMAGE),
    ("Reshape", "reshape_param { shape { dim: [0, -1, 3] } }", IMAGE),
    ("Reshape", "reshape_param { shape { dim: [2, 3] } axis: 1 num_axes: 1 }", IMAGE),
    ("Permute", "permute_param { order: [0, 2, 3, 1] }", IMAGE),
    ("ShuffleChannel", "shuffle_channel_param { group: 3 }", IMAGE),
    ("ConvolutionDepthwise", conv("kernel_size: 3 pad: 1 stride: 2"), IMAGE),
    ("DepthwiseConvolution", conv("kernel_size: 3 group: 6"), IMAGE),
    ("Interp", "interp_param { height: 11 width: 5 }", IMAGE),
    ("Interp", "interp_param { zoom_factor: 3 }", IMAGE),
]


@pytest.mark.parametrize(("kind", "parameters", "shape"), OPENCV)
def test_layer_matches_opencv(tmp_path, kind, parameters, shape):
    check(tmp_path, layer(kind, parameters), shape)


def windows(x, kernel, stride=1):
    return np.lib.stride_tricks.sliding_window_view(x, kernel, range(2, x.ndim))[:, :, *[np.s_[::stride]] * len(kernel)]


def ranked(x, count):
    """Along the last axis, with the later of equal values first."""
    return np.argsort(x, kind="stable")[..., : -count - 1 : -1]


def batch_normalised(x, *_):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)


def flat_argmax(x):
    x = x.reshape(2, -1)
    return np.stack([ranked(x, 3), np.take_along_axis(x, ranked(x, 3), 1)], 1)[..., None]


def lrn(x, axes, k):
    squares = np.pad(x * x, [(1, 1) if axis in axes else (0, 0) for axis in range(4)])
    near = np.lib.stride_tricks.sliding_window_view(squares, (3,) * len(axes), axes)
    return x / (k + near.reshape(*x.shape, -1).mean(-1)) ** 0.75


DEFINED = [
    ("LRN", "lrn_param { local_size: 3 k: 2 }", lambda x: lrn(x, (1,), 2)),
    ("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }", lambda x: lrn(x, (2, 3), 1)),
    ("Permute", "permute_param { order: [2, 0] }", lambda x: x.transpose(2, 0, 1, 3)),
    ("ReLU6", "", lambda x: x.clip(0, 6)),
    ("ReLU6", "relu6_param { negative_slope: 0.5 }", lambda x: np.maximum(x, x / 2).clip(max=6)),
    ("Clip", "clip_param { min: -1 max: 0.5 }", lambda x: x.clip(-1, 0.5)),
    ("Swish", "swish_param { beta: 2 }", lambda x: x * sigmoid(2 * x)),
    ("Threshold", "threshold_param { threshold: 1 }", lambda x: x > 1),
    ("Log", "log_param { base: 10 scale: 0.5 shift: 9 }", lambda x: np.log10(x / 2 + 9)),
    ("Tile", "tile_param { axis: 2 tiles: 3 }", lambda x: np.tile(x, (1, 1, 3, 1))),
    ("Reverse", "reverse_param { axis: 1 }", lambda x: x[:, ::-1]),
    ("Reshape", "reshape_param { shape { dim: 1 } axis: -1 num_axes: 0 }", lambda x: x[..., None]),
    ("Reduction", "", lambda x: x.sum()),
    ("Reduction", "reduction_param { operation: ASUM axis: 1 coeff: 2 }", lambda x: 2 * abs(x).sum((1, 2, 3))),
    ("Reduction", "reduction_param { operation: SUMSQ axis: -1 }", lambda x: (x * x).sum(3)),
    ("Reduction", "reduction_param { operation: 4 axis: 2 }", lambda x: x.mean((2, 3))),
    ("ArgMax", "argmax_param { axis: 3 }", lambda x: ranked(x, 1)),
    ("ArgMax", "argmax_param { axis: 1 top_k: 2 out_max_val: true }", lambda x: np.sort(x, 1)[:, :-3:-1]),
    ("ArgMax", "argmax_param { top_k: 3 out_max_val: true }", flat_argmax),
    ("Scale", "scale_param { axis: 1 num_axes: 2 bias_term: true }", lambda x, w, b: x * w[..., None] + b[..., None]),
    ("Scale", "scale_param { num_axes: 0 }", lambda x, w: x * w),
    ("Scale", "scale_param { axis: -1 bias_term: true }", lambda x, w, b: x * w + b),
    ("Bias", "", lambda x, b: x + b[:, None, None]),
    ("Bias", "bias_param { axis: 2 num_axes: -1 }", lambda x, b: x + b),
    ("BatchNorm", "batch_norm_param { use_global_stats: false }", batch_normalised),
    ("InnerProduct", "inner_product_param { num_output: 5 transpose: true }", lambda x, w, b: x.reshape(2, -1) @ w + b),
    ("Convolution", conv("kernel_size: 1 axis: 2"), lambda x, w, b: w[..., 0] @ x + b[:, None]),
    (
        "Im2col",
        "convolution_param { kernel_size: 2 stride: 2 }",
        lambda x: windows(x, (2, 2), 2).transpose(0, 1, 4, 5, 2, 3).reshape(2, 24, 3, 4),
    ),
    (
        "Pooling",
        "pooling_param { pool: AVE kernel_size: 3 pad: 1 avg_include_pad: false }",
        lambda x: np.nanmean(windows(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=np.nan), (3, 3)), (4, 5)),
    ),
    ("Upsample", "upsample_param { scale: 3 }", lambda x: x.repeat(3, 2).repeat(3, 3)),
    ("Upsample", "upsample_param { upsample_h: 14 upsample_w: 9 }", lambda x: x.repeat(2, 2)),
    ("Interp", "interp_param { shrink_factor: 2 }", lambda x: x[..., ::2, ::2]),
    ("Interp", "interp_param { shrink_factor: 2 pad_beg: -1 pad_end: -1 }", lambda x: x[..., 1:-1:2, 1:-1:2]),
    ("Resize", "img_size_param { x_scaling: 0.34 }", lambda x: np.apply_along_axis(resampled, 3, x)),
]


def resampled(row):
    return np.interp(np.arange(3) / 0.34, np.arange(9), row)


@pytest.mark.parametrize(("kind", "parameters", "definition"), DEFINED)
def test_layer_matches_its_definition(tmp_path, kind, parameters, definition):
    check(tmp_path, layer(kind, parameters), {"x": 3 * randn(*IMAGE)}, definition)


SEVERAL = [
    ("Eltwise", "", [IMAGE] * 3, None),
    ("Eltwise", "eltwise_param { coeff: [1, -0.5] }", [IMAGE] * 2, None),
    ("Eltwise", "eltwise_param { operation: PROD }", [IMAGE] * 2, None),
    ("Eltwise", "eltwise_param { operation: MAX }", [IMAGE] * 3, None),
    ("Concat", "", [IMAGE, (2, 3, 7, 9)], None),
    ("Concat", "concat_param { axis: -1 }", [IMAGE, (2, 6, 7, 2)], None),
    ("Concat", "concat_param { concat_dim: 0 }", [IMAGE, (1, 6, 7, 9)], None),
    ("Crop", "crop_param { offset: 1 }", [IMAGE, (2, 1, 4, 5)], None),
    ("Crop", "crop_param { axis: 1 offset: [1, 0, 2] }", [IMAGE, (2, 3, 4, 5)], None),
    ("Axpy", "", [(2, 6, 1, 1), IMAGE, IMAGE], lambda a, x, y: a * x + y),
    ("SpatialProduct", "", [IMAGE, (2, 1, 7, 9)], np.multiply),
    ("Scale", "scale_param { axis: 0 }", [IMAGE, (2, 6)], lambda x, s: x * s[..., None, None]),
    ("Scale", "scale_param { bias_term: true }", [IMAGE, (6,)], lambda x, s, b: (x.T * s[:, None] + b[:, None]).T),
    ("Bias", "bias_param { axis: 2 }", [IMAGE, (7,)], lambda x, b: x + b[:, None]),
    ("Interp", "", [IMAGE, (2, 1, 4, 5)], lambda x, _: x[..., ::2, ::2]),
]


@pytest.mark.parametrize(("kind", "parameters", "shapes", "definition"), SEVERAL)
def test_layer_with_several_bottoms(tmp_path, kind, parameters, shapes, definition):
    inputs = {f"x{i}": randn(*shape, seed=i) for i, shape in enumerate(shapes)}
    check(tmp_path, layer(kind, parameters, " ".join(inputs)), inputs, definition)


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("Split", ""),
        ("Slice", ""),
        ("Slice", "slice_param { axis: 3 slice_point: [2, 3] }"),
        ("Slice", "slice_param { slice_dim: 2 slice_point: [1, 5] }"),
    ],
)
def test_layer_with_several_tops(tmp_path, kind, parameters):
    check(tmp_path, layer(kind, parameters, tops="a b c"), IMAGE, outputs=list("abc"))


def test_silence_removes_an_output(tmp_path):
    text = layer("Slice", tops="a y") + layer("Silence", bottoms="a", tops="", name="quiet")
    check(tmp_path, text, IMAGE, lambda x: x[:, 3:])


def test_a_convolution_shares_its_weights_among_its_bottoms(tmp_path):
    text = layer("Convolution", conv("kernel_size: 1 bias_term: false"), "a b", "y z")
    inputs = {"a": randn(*IMAGE), "b": randn(*IMAGE, seed=1)}
    check(tmp_path, text, inputs, lambda a, b, w: [np.einsum("ocij,nchw->nohw", w, x) for x in (a, b)], ["y", "z"])


def test_argmax_takes_the_last_of_equal_values(tmp_path):
    x = np.float32([[0, 2, 1, 2, 0], [0, 0, 0, 0, 0]])
    check(tmp_path, layer("ArgMax"), {"x": x}, lambda _: np.reshape([3, 4], (2, 1, 1)))


def test_batch_norm_with_no_accumulated_weight_has_zero_statistics(tmp_path):
    weights = {"y": [np.ones(6), np.ones(6), np.zeros(1)]}
    check(tmp_path, layer("BatchNorm", "batch_norm_param { eps: 4 }"), IMAGE, lambda x, *_: x / 2, weights=weights)


def test_a_bilinear_filler_needs_no_stored_weights(tmp_path):
    parameters = conv('kernel_size: 4 stride: 2 pad: 1 bias_term: false weight_filler { type: "bilinear" }', 1)
    tent = [0, 0.25, 0.75, 0.75, 0.25, 0]
    x = np.pad(np.ones((1, 1, 1, 1), np.float32), [(0, 0), (0, 0), (1, 1), (1, 1)])
    check(
        tmp_path, layer("Deconvolution", parameters), {"x": x}, lambda _: [[[np.outer(tent, tent)]]], weights={"x": []}
    )


def test_a_bilinear_filler_of_a_negative_size_is_invalid(tmp_path):
    text = layer("Deconvolution", conv('kernel_size: -3 bias_term: false weight_filler { type: "bilinear" }', 1))
    with pytest.raises(InvalidModelError, match="must be positive"):
        check(tmp_path, text, {"x": randn(1, 1, 3, 3)}, lambda x: [x], weights={"x": []})


def test_c3d_layers(tmp_path):
    sizes = "kernel_size: 2 kernel_depth: 3 stride: 2 temporal_stride: 2"
    text = layer("Convolution3D", f"convolution3d_param {{ num_output: 3 {sizes} }}")
    text += layer("Pooling3D", f"pooling3d_param {{ {sizes} }}", tops="z")

    def definition(x, w, b):
        cells = windows(x, (3, 2, 2), 2)
        return np.einsum("ncdhwijk,ocijk->nodhw", cells, w) + b[:, None, None, None], cells.max((5, 6, 7))

    check(tmp_path, text, (1, 2, 5, 4, 6), definition, ["y", "z"])


def test_stochastic_pooling_weights_each_cell_by_itself(tmp_path):
    text = layer("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }")
    x = abs(randn(*IMAGE))
    check(tmp_path, text, {"x": x}, lambda x: windows(x * x, (2, 2)).sum((4, 5)) / windows(x, (2, 2)).sum((4, 5)))


@pytest.mark.parametrize(("method", "reduce"), [("MAX", np.max), ("AVE", np.mean)])
def test_spatial_pyramid(tmp_path, method, reduce):
    def definition(x):
        return np.hstack([reduce(x.reshape(2, 3, n, 8 // n, n, 4 // n), (3, 5)).reshape(2, -1) for n in (1, 2, 4)])

    check(tmp_path, layer("SPP", f"spp_param {{ pyramid_height: 3 pool: {method} }}"), (2, 3, 8, 4), definition)


def test_unpooling_puts_each_first_maximum_back(tmp_path):
    text = layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", tops="small mask")
    text += layer("Upsample", "upsample_param { scale: 2 pad_out_w: true }", "small mask")
    x = np.float32([[[[1, 3, -2], [3, 0, -1], [5, 5, 2], [5, 5, 7]]]])
    expected = np.float32([[[[0, 3, 0], [0, 0, -1], [5, 0, 0], [0, 0, 7]]]])
    check(tmp_path, text, {"x": x}, lambda _: expected)


def test_roi_pooling(tmp_path):
    rois = np.float32([[0, 0, 0, 17, 13], [1, 3, 5, 9, 7], [1, 10, 8, 40, 30], [0, 4, 4, 4, 4]])
    text = layer("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }", "x rois")
    check(tmp_path, text, {"x": randn(*IMAGE), "rois": rois})


def test_layers_that_take_positions(tmp_path):
    places = np.float32([2, 0, 2, 1])
    embed = layer("Embed", "embed_param { num_output: 5 input_dim: 3 }")
    check(tmp_path, embed, {"x": places.reshape(2, 2)}, lambda x, w, b: w[x.astype(int)] + b)
    inputs = {"x": randn(4, 3), "places": places}
    check(tmp_path, layer("BatchReindex", bottoms="x places"), inputs, lambda x, i: x[i.astype(int)])
    check(tmp_path, layer("Filter", bottoms="x places"), inputs, lambda x, i: x[i != 0])


def test_constant_layers(tmp_path):
    text = layer("Parameter", "parameter_param { shape { dim: [2, 3] } }", "", "learned", name="y")
    text += layer("DummyData", "dummy_data_param { shape { dim: [2, 1] } data_filler { value: 4 } }", "", "fixed")
    text += layer("Concat", "", "x learned fixed", "y", name="join")
    weights = {"y": [randn(2, 3, seed=1)]}
    check(tmp_path, text, (2, 3), lambda x, w: np.hstack([x, w, np.full((2, 1), 4)]), weights=weights)
