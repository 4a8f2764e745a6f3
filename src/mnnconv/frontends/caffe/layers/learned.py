"""Linear layers, and others that apply learned weights."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnconv.frontends.caffe.layers.geometry import per_axis
from mnnconv.frontends.caffe.layers.shapes import flatten
from mnnconv.frontends.caffe.layers.table import layer
from mnnconv.frontends.caffe.prototxt import field
from mnnconv.frontends.caffe.weights import Blobs
from mnnconv.ir import F32, I32, Const, Dim, Dims, Value, build, normal_axis, ops
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import require

log = logging.getLogger(__name__)


def _convolution(kind: str) -> Any:
    """The function of a layer that reads `convolution_param`. Several bottoms share one set of weights."""

    def convolution(
        first: Value,
        *rest: Value,
        blobs: Blobs,
        num_output: int = 0,
        bias_term: bool = True,
        kernel_size: Sequence[int] = (),
        kernel_h: int | None = None,
        kernel_w: int | None = None,
        stride: Sequence[int] = (),
        stride_h: int | None = None,
        stride_w: int | None = None,
        pad: Sequence[int] = (),
        pad_h: int | None = None,
        pad_w: int | None = None,
        dilation: Sequence[int] = (),
        group: int = 1,
        axis: int = 1,
        weight_filler: dict | None = None,
    ) -> list[Value]:
        axis = normal_axis(axis, first.rank)
        channels, count = first.shape[axis], first.rank - axis - 1
        kernel = per_axis("kernel", count, kernel_size, kernel_h, kernel_w)
        require(all(size > 0 for size in kernel), "the kernel's sizes must be positive")
        window: dict[str, Any] = {
            "strides": per_axis("stride", count, stride, stride_h, stride_w, default=1),
            "dilations": per_axis("dilation", count, dilation, default=1),
            "pads": tuple((n, n) for n in per_axis("pad", count, pad, pad_h, pad_w, default=0)),
        }
        if kind == "im2col":
            return [_columns(x, axis, kernel, window) for x in (first, *rest)]
        if kind == "depthwise" and group == 1:
            group = channels or num_output
            num_output = num_output or group
        require(num_output > 0, "num_output must be positive")
        require(group > 0 and num_output % group == 0, f"{num_output} outputs do not split into {group} groups")
        require((channels or 0) % group == 0, f"{channels} channels do not split into {group} groups")
        op: ops.Windowed
        if kind == "transposed":
            op = ops.ConvTranspose(groups=group, output_pads=(0,) * count, **window)
            w = _upsampling_weights(blobs, (channels, num_output // group, *kernel), weight_filler)
        else:
            op = ops.Conv(groups=group, **window)
            w = blobs.take(num_output, channels // group if channels else channels, *kernel)
        constants = Const(w), Const(blobs.bias(num_output, bias_term))
        return [_over_samples(op, x, axis, *constants) for x in (first, *rest)]

    return convolution


_convolves = functools.partial(layer, reads=["convolution"], ignores=["force_nd_im2col"])
_convolves("Convolution", "CuDNNGroupedConvolutionForward")(_convolution("plain"))
_convolves("ConvolutionDepthwise", "DepthwiseConv", "DepthwiseConvolution")(_convolution("depthwise"))
_convolves("Deconvolution")(_convolution("transposed"))
_convolves("Im2col")(_convolution("im2col"))


def _over_samples(op: ops.Windowed, x: Value, axis: int, w: Value, bias: Value) -> Value:
    """All the axes ahead of the channels count as samples."""
    if axis == 1:
        return op(x, w, bias)
    y = op(x.reshape(-1, *x.dims()[axis:]), w, bias)
    return y.reshape(*x.dims()[:axis], *y.dims()[1:])


def _columns(x: Value, axis: int, kernel: Sequence[int], window: dict[str, Any]) -> Value:
    """Im2col is the depthwise convolution whose filters each pick one cell."""
    channels, cells = x.shape[axis] or 0, math.prod(kernel)
    require(channels, "its channel count must be known")
    check_folded(channels * cells * cells)
    w = np.tile(np.eye(cells, dtype=F32), (channels, 1)).reshape(-1, 1, *kernel)
    return _over_samples(ops.Conv(groups=channels, **window), x, axis, Const(w), Const(np.zeros(len(w), F32)))


def _upsampling_weights(blobs: Blobs, shape: Dims, filler: dict | None) -> np.ndarray:
    """A bilinear filter is fixed, so it is often added to a prototxt after training."""
    if blobs.arrays or field(filler or {}, "type", str) != "bilinear" or None in shape or len(shape) != 4:
        return blobs.take(*shape)
    sizes = [n or 0 for n in shape]
    require(sizes[2] == sizes[3], "a bilinear filter must be square")
    check_folded(math.prod(sizes))
    factor = (sizes[3] + 1) // 2
    tent = 1 - np.abs(np.arange(sizes[3]) - (sizes[3] - 1) / 2) / factor
    return np.broadcast_to(np.outer(tent, tent), sizes).astype(F32)


@layer("Convolution3D", reads=["convolution3d"])
def convolution_3d(
    x: Value,
    *,
    blobs: Blobs,
    num_output: int,
    kernel_size: int,
    kernel_depth: int,
    bias_term: bool = True,
    stride: int = 1,
    temporal_stride: int = 1,
    pad: int = 0,
    temporal_pad: int = 0,
) -> Value:
    """C3D's layer."""
    require(x.rank == 5, "its bottom must have 5 axes")
    pads = ((temporal_pad, temporal_pad), (pad, pad), (pad, pad))
    op = ops.Conv(strides=(temporal_stride, stride, stride), dilations=(1, 1, 1), pads=pads)
    w = blobs.take(num_output, x.shape[1], kernel_depth, kernel_size, kernel_size)
    return op(x, w, blobs.bias(num_output, bias_term))


@layer("InnerProduct", reads=["inner_product"])
def inner_product(
    x: Value, *, blobs: Blobs, num_output: int, bias_term: bool = True, axis: int = 1, transpose: bool = False
) -> Value:
    x = flatten(x, axis=axis)
    w = blobs.take(x.shape[-1], num_output).T if transpose else blobs.take(num_output, x.shape[-1])
    return ops.Dense()(x, w, blobs.bias(num_output, bias_term))


@layer("Embed", reads=["embed"])
def embed(x: Value, *, blobs: Blobs, num_output: int, input_dim: int, bias_term: bool = True) -> Value:
    table = blobs.take(input_dim, num_output)
    return ops.Gather(0, negative=False)(table + blobs.take(num_output) if bias_term else table, x.astype(I32))


@layer("PReLU", reads=["prelu"])
def prelu(x: Value, *, blobs: Blobs, channel_shared: bool = False) -> Value:
    if channel_shared:
        return ops.LeakyRelu(float(blobs.take()))(x)
    return ops.PRelu()(x, blobs.take(channel_count(x)))


def channel_count(x: Value) -> Dim:
    return x.shape[normal_axis(1, x.rank)]


def _learned(x: Value, blobs: Blobs, axis: int, num_axes: int) -> Value:
    """The weights that span `num_axes` axes of `x` from `axis`; -1 means to the last."""
    if num_axes == 0:
        return Const(blobs.take())
    axis = normal_axis(axis, x.rank)
    require(-1 <= num_axes <= x.rank - axis, f"{num_axes} axes from axis {axis} do not fit rank {x.rank}")
    return Const(blobs.take(*x.shape[axis : None if num_axes == -1 else axis + num_axes]))


def _aligned(operand: Value, x: Value, axis: int) -> Value:
    """Caffe lines an operand up at `axis`, where NumPy lines it up at the end."""
    if operand.rank == 0:
        return operand
    span = x.rank - normal_axis(axis, x.rank)
    require(operand.rank <= span, f"{operand.type} does not fit {x.type} at axis {axis}")
    return operand.unsqueeze(*range(operand.rank, span))


@layer("Scale", reads=["scale"])
def scale(
    x: Value, factor: Value | None = None, *, blobs: Blobs, axis: int = 1, num_axes: int = 1, bias_term: bool = False
) -> Value:
    factor = factor or _learned(x, blobs, axis, num_axes)
    if isinstance(factor, Const) and factor.rank == 1:
        return ops.ChannelAffine(normal_axis(axis, x.rank))(x, factor, blobs.bias(len(factor.array), bias_term))
    y = x * _aligned(factor, x, axis)
    return y + _aligned(Const(blobs.take(*factor.shape)), x, axis) if bias_term else y


@layer("Bias", reads=["bias"])
def bias_(x: Value, term: Value | None = None, *, blobs: Blobs, axis: int = 1, num_axes: int = 1) -> Value:
    return x + _aligned(term or _learned(x, blobs, axis, num_axes), x, axis)


@layer("BatchNorm", reads=["batch_norm"], ignores=["moving_average_fraction"])
def batch_norm(x: Value, *, blobs: Blobs, use_global_stats: bool = True, eps: float = 1e-5) -> Value:
    """The blobs are running sums of the mean and the variance, and the weight of those sums."""
    if x.rank == 1:
        return batch_norm(x.unsqueeze(1), blobs=blobs, use_global_stats=use_global_stats, eps=eps).squeeze(1)
    sums = blobs.take(channel_count(x)), blobs.take(channel_count(x))
    weight = float(blobs.take())
    if not use_global_stats:
        log.warning("a BatchNorm with 'use_global_stats: false' normalises by each batch's own statistics, as in Caffe")
        average = functools.partial(build.reduce, "mean", axes=[0, *range(2, x.rank)], keepdims=True)
        centred = x - average(x)
        return centred / ops.Unary("sqrt")(average(centred * centred) + eps)
    mean, variance = (total.astype(np.float64) * (1 / weight if weight else 0) for total in sums)
    require((variance + eps > 0).all(), "its variance is not positive")
    factor = 1 / np.sqrt(variance + eps)
    return ops.ChannelAffine()(x, factor, -mean * factor)


@layer("Normalize", reads=["norm"])
def normalize(
    x: Value, *, blobs: Blobs, across_spatial: bool = True, channel_shared: bool = True, eps: float = 1e-10
) -> Value:
    """SSD's L2 normalisation, with a learned scale."""
    squares = build.reduce("sum", x * x, range(1, x.rank) if across_spatial else [1], keepdims=True)
    y = x / ops.Unary("sqrt")(squares + eps)
    return scale(y, blobs=blobs, num_axes=0 if channel_shared else 1)
