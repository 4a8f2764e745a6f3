"""Convolutions, pooling, matrix products and resizing."""

from __future__ import annotations

import functools
from typing import Literal

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import nhwc
from mnnconv.frontends.recipes.strided import entries
from mnnconv.frontends.tflite.storage import transposed
from mnnconv.frontends.tflite.table import NO_ACTIVATION, activate, linear, translates
from mnnconv.ir import Value, ops
from mnnconv.ir.types import require

_PADDINGS = {0: "SAME", 1: "VALID"}


@translates("CONV_2D")
def conv_2d(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    """`w` is [O, H, W, C/groups]."""
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    y = nhwc.conv(
        x, transposed(w, (0, 3, 1, 2)), bias, strides=strides, dilations=dilations, padding=_PADDINGS[padding]
    )
    return activate(y, fused_activation_function)


@translates("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    depth_multiplier: int,
    fused_activation_function: int,
) -> Value:
    """`w` is [1, H, W, O]. As in LiteRT, the channel counts overrule `depth_multiplier`."""
    y = nhwc.conv(
        x,
        transposed(w, (3, 0, 1, 2)),
        bias,
        strides=(stride_h, stride_w),
        dilations=(dilation_h_factor, dilation_w_factor),
        padding=_PADDINGS[padding],
        groups=x.shape[-1] or w.type.sizes[-1] // max(depth_multiplier, 1),
    )
    return activate(y, fused_activation_function)


@translates("TRANSPOSE_CONV")
def transpose_conv(
    shape: Value,
    w: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int,
) -> Value:
    """`w` is [O, H, W, C]."""
    require(shape.shape == (4,), "the output's shape needs four sizes")
    w, sizes = transposed(w, (3, 0, 1, 2)), entries(shape)[1:-1]
    y = nhwc.conv_transpose(x, w, bias, sizes=sizes, strides=(stride_h, stride_w), padding=_PADDINGS[padding])
    return activate(y, fused_activation_function)


@translates("CONV_3D")
def conv_3d(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    """`w` is [D, H, W, C, O]."""
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    w = transposed(w, (4, 3, 0, 1, 2))
    y = nhwc.conv(x, w, bias, strides=strides, dilations=dilations, padding=_PADDINGS[padding])
    return activate(y, fused_activation_function)


@translates("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    shape: Value,
    w: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
) -> Value:
    """`w` is [D, H, W, O, C]."""
    require(shape.shape == (5,), "the output's shape needs five sizes")
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    w, sizes = transposed(w, (4, 3, 0, 1, 2)), entries(shape)[1:-1]
    y = nhwc.conv_transpose(x, w, bias, sizes=sizes, strides=strides, dilations=dilations, padding=_PADDINGS[padding])
    return activate(y, fused_activation_function)


def pool(
    kind: Literal["max", "average", "l2"],
    x: Value,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    fused_activation_function: int,
) -> Value:
    slide = functools.partial(
        nhwc.pool, window=(filter_height, filter_width), strides=(stride_h, stride_w), padding=_PADDINGS[padding]
    )
    y = ops.Unary("sqrt")(slide(x * x, "average")) if kind == "l2" else slide(x, kind)
    return activate(y, fused_activation_function)


translates("AVERAGE_POOL_2D")(functools.partial(pool, "average"))
translates("L2_POOL_2D")(functools.partial(pool, "l2"))
translates("MAX_POOL_2D")(functools.partial(pool, "max"))


@translates("FULLY_CONNECTED")
def fully_connected(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    weights_format: int = 0,
    keep_num_dims: bool = False,
    fused_activation_function: int = NO_ACTIVATION,
) -> Value:
    """`w` is [M, K]. Unless `keep_num_dims` is set, `x` is cut into rows of K, whatever its shape."""
    if weights_format:
        raise UnsupportedError("shuffled weights are not supported")
    require(w.rank == 2, "the weights must be a matrix")
    if not keep_num_dims and (x.rank != 2 or x.shape[1] != w.shape[1]):
        x = x.reshape(-1, w.dim(1))
    return activate(linear(x, w, bias), fused_activation_function)


@translates("BATCH_MATMUL")
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False) -> Value:
    return ops.MatMul(adj_x, adj_y)(a, b)


@translates("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    return nhwc.local_response_norm(x, radius=radius, bias=bias, alpha=alpha, beta=beta)


@translates("RESIZE_BILINEAR")
def resize_bilinear(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    return nhwc.resize(x, size, "linear", align_corners=align_corners, half_pixel_centers=half_pixel_centers)


@translates("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    return nhwc.resize(x, size, "nearest", align_corners=align_corners, half_pixel_centers=half_pixel_centers)


@translates("DEPTH_TO_SPACE")
def depth_to_space(x: Value, *, block_size: int) -> Value:
    return nhwc.depth_to_space(x, block_size)


@translates("SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int) -> Value:
    return nhwc.space_to_depth(x, block_size)


translates("BATCH_TO_SPACE_ND")(nhwc.batch_to_space)
translates("SPACE_TO_BATCH_ND")(nhwc.space_to_batch)
