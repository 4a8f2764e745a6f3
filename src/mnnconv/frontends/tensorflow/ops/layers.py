"""Convolution, pooling and normalisation, in either of TensorFlow's layouts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import nhwc, strided
from mnnconv.frontends.tensorflow.ops.arrays import mirror_pad
from mnnconv.frontends.tensorflow.table import choose, numbers, translates
from mnnconv.ir import F32, Const, Value, build, channels_first, channels_last, ops
from mnnconv.ir.types import require

_CHANNELS_FIRST = {
    **dict.fromkeys(("NHWC", "NDHWC", "CHANNELS_LAST"), False),
    **dict.fromkeys(("NCHW", "NCDHW", "CHANNELS_FIRST"), True),
}


class Layout:
    """A `data_format`. The recipes take their channels last, so an NCHW tensor is turned there and back."""

    def __init__(self, data_format: str) -> None:
        self.first = choose(_CHANNELS_FIRST, data_format, "data_format")

    def enter(self, x: Value) -> Value:
        return x.transpose(channels_last(x.rank)) if self.first else x

    def leave(self, y: Value) -> Value:
        return y.transpose(channels_first(y.rank)) if self.first else y

    def spatial(self, values: Sequence[int], what: str) -> tuple[int, ...] | None:
        """The entries for the spatial axes, of an attribute that has one for every axis; None if it is left out."""
        if not values:
            return None
        if (values[0], values[1 if self.first else -1]) != (1, 1):
            raise UnsupportedError(f"{what} along the batch or the channels")
        return tuple(values[2:] if self.first else values[1:-1])

    def strides(self, strides: Sequence[int]) -> tuple[int, ...]:
        return self.spatial(strides, "a stride") or ()

    def padding(self, padding: str, explicit: Sequence[int]) -> nhwc.Padding:
        if padding != "EXPLICIT":
            return padding
        pairs = tuple(zip(explicit[::2], explicit[1::2], strict=True))
        require(pairs[0] == pairs[1 if self.first else -1] == (0, 0), "the batch and the channels cannot be padded")
        return pairs[2:] if self.first else pairs[1:-1]


def _ir_order(w: Value) -> Value:
    """Weights [..., A, B] as [B, A, ...]."""
    return w.transpose((-1, -2, *range(w.rank - 2)))


@translates("Conv2D", "Conv3D", ignores=["use_cudnn_on_gpu"])
@translates("Conv", ignores=["groups"])  # which follows from the channel counts
def conv(
    x: Value,
    w: Value,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: Sequence[int] = (),
    batch_dims: int = 1,
) -> Value:
    if batch_dims != 1:
        raise UnsupportedError("more than one batch axis")
    layout = Layout(data_format)
    y = nhwc.conv(
        layout.enter(x),
        _ir_order(w),
        strides=layout.strides(strides),
        padding=layout.padding(padding, explicit_paddings),
        dilations=layout.spatial(dilations, "a dilation"),
    )
    return layout.leave(y)


@translates("DepthwiseConv2dNative")
def depthwise_conv(
    x: Value,
    w: Value,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: Sequence[int] = (),
) -> Value:
    """The weights [H, W, C, multiplier] are those of C groups."""
    height, width, channels, multiplier = w.dims()
    layout = Layout(data_format)
    y = nhwc.conv(
        layout.enter(x),
        _ir_order(w.reshape(height, width, 1, channels * multiplier)),
        strides=layout.strides(strides),
        padding=layout.padding(padding, explicit_paddings),
        dilations=layout.spatial(dilations, "a dilation"),
        groups=channels,
    )
    return layout.leave(y)


def conv_transpose(
    depthwise: bool,
    shape: Value,
    w: Value,
    x: Value,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: Sequence[int] = (),
) -> Value:
    """`shape` is the result's, or only its spatial sizes."""
    if not w.type.static:
        raise UnsupportedError("weights whose shape is known only at run time")
    layout, sizes = Layout(data_format), strided.entries(shape)
    *kernel, per_group, last = w.type.sizes
    groups = 1
    if len(sizes) == x.rank:
        channels = sizes[1 if layout.first else -1]
        if isinstance(channels, int):
            groups = channels // per_group
        elif not depthwise:
            ungrouped = ops.Binary("eq")(channels, per_group)
            x = ops.Assert("a grouped transposed convolution needs a constant number of channels")(x, ungrouped)
        sizes = sizes[2:] if layout.first else sizes[1:-1]
    if depthwise:
        w, groups = w.reshape(*kernel, 1, per_group * last), per_group
    y = nhwc.conv_transpose(
        layout.enter(x),
        _ir_order(w),
        sizes=sizes,
        strides=layout.strides(strides),
        padding=layout.padding(padding, explicit_paddings),
        dilations=layout.spatial(dilations, "a dilation"),
        groups=groups,
    )
    return layout.leave(y)


translates("Conv2DBackpropInput", "Conv3DBackpropInputV2", ignores=["use_cudnn_on_gpu"])(
    functools.partial(conv_transpose, False)
)
translates("DepthwiseConv2dNativeBackpropInput")(functools.partial(conv_transpose, True))


@translates("FusedPadConv2D")
def pad_conv(x: Value, paddings: Value, w: Value, *, mode: str, strides: Sequence[int], padding: str) -> Value:
    return conv(mirror_pad(x, paddings, mode=mode), w, strides=strides, padding=padding)


@translates("FusedResizeAndPadConv2D")
def resize_pad_conv(
    x: Value,
    size: Value,
    paddings: Value,
    w: Value,
    *,
    mode: str,
    strides: Sequence[int],
    padding: str,
    resize_align_corners: bool = False,
) -> Value:
    resized = nhwc.resize(x, size, "linear", align_corners=resize_align_corners, half_pixel_centers=False)
    return pad_conv(resized, paddings, w, mode=mode, strides=strides, padding=padding)


def pool(
    kind: Literal["max", "average"],
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value:
    layout = Layout(data_format)
    depth = ksize[-1]
    if kind == "max" and not layout.first and depth > 1 and tuple(ksize) == tuple(strides) == (1, 1, 1, depth):
        return build.reduce("max", x.reshape(0, 0, 0, -1, depth), [4])
    y = nhwc.pool(
        layout.enter(x).astype(F32),
        kind,
        window=layout.spatial(ksize, "a window") or (),
        strides=layout.strides(strides),
        padding=layout.padding(padding, explicit_paddings),
    )
    return layout.leave(y).astype(x.dtype)


translates("MaxPool", "MaxPool3D")(functools.partial(pool, "max"))
translates("AvgPool", "AvgPool3D")(functools.partial(pool, "average"))


@translates("MaxPoolV2")
def max_pool_by_inputs(x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str = "NHWC") -> Value:
    window, steps = numbers(ksize, "the window"), numbers(strides, "the strides")
    return pool("max", x, ksize=window, strides=steps, padding=padding, data_format=data_format)


@translates("BiasAdd", "BiasAddV1")
def bias_add(x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    return x + (bias.unsqueeze(*range(1, x.rank - 1)) if Layout(data_format).first else bias)


def _normalize(x: Value, axis: int, scale: Value, offset: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    factor = scale / ops.Unary("sqrt")(variance + epsilon)
    return ops.ChannelAffine(axis)(x, factor, offset - mean * factor)


# The factor concerns only the statistics that training would keep.
@translates("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", ignores=["exponential_avg_factor"])
def batch_norm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Value]:
    """With `is_training` the statistics are the batch's own. Instance normalisation is often spelled that way."""
    axis = 1 if Layout(data_format).first else x.rank - 1
    if not is_training:
        return [_normalize(x, axis, scale, offset, mean, variance, epsilon), mean, variance]
    others = [other for other in range(x.rank) if other != axis]
    centred = x - build.reduce("mean", x, others, keepdims=True)
    spread = build.reduce("mean", ops.Unary("square")(centred), others, keepdims=True)
    return [ops.ChannelAffine(axis)(centred * ops.Unary("rsqrt")(spread + epsilon), scale, offset)]


@translates("BatchNormWithGlobalNormalization")
def global_batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value,
    scale: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    scale = scale if scale_after_normalization else Const(1.0)
    return _normalize(x, x.rank - 1, scale, offset, mean, variance, variance_epsilon)


@translates("LRN")
def lrn(x: Value, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5) -> Value:
    return nhwc.local_response_norm(x, radius=depth_radius, bias=bias, alpha=alpha, beta=beta)
