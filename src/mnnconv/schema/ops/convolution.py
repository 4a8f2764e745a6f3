"""Convolutions. A file has them in two dimensions; one-dimensional ones keep rank 3, with their kernel on Y."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import INT_MAX, Const, ShapeError, Value, build, ops
from mnnconv.ir.packed import PackedWeights, is_blocked
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import sized
from mnnconv.schema.idioms import same, with_shape
from mnnconv.schema.ops.linear import as_dense
from mnnconv.schema.ops.windows import check_window, padded_for_same, settled_pads
from mnnconv.schema.rules import PACKED, Rules, Site, Target
from mnnconv.schema.sparse import fills_a_tile, store_sparse
from mnnconv.schema.weights import load_weights, store_weights

rules = Rules()

Convolution = ops.Conv | ops.ConvTranspose


@rules.lowers(ops.Conv)
def lower_conv(op: ops.Conv, out: Target, x: Value, w: Value, bias: Value) -> Value:
    outputs, per_group, *kernel = w.type.sizes
    if op.act not in (None, ops.RELU, ops.RELU6) and op.act:
        return op.act(replace(op, act=None)(x, w, bias))
    pads = settled_pads(op, x.shape[2:], kernel)
    # Stock's SAME does not stop a negative amount of padding at zero.
    fits_same = op.pads == "same_upper" and all(s - e < 2 for s, e in zip(op.strides, op.extents(kernel), strict=True))
    if pads is None and not (fits_same and len(kernel) <= 2):
        return replace(op, pads=((0, 0),) * len(kernel))(padded_for_same(op, x, kernel), w, bias)
    op = replace(op, pads=pads or op.pads)
    if len(kernel) > 2:
        assert pads
        padded = build.pad(x, [(0, 0), (0, 0), pads[0]])
        return _by_planes(op, padded, w.reshape(outputs, -1, *kernel[1:]), bias, kernel[0], op.strides[0])
    if per_group == 1 and 1 < op.groups < outputs:  # stock is wrong with a depth multiplier
        repeated = build.take(x, np.arange(outputs, dtype=np.int32) // (outputs // op.groups), axis=1)
        return replace(op, groups=outputs)(repeated, w, bias)
    depthwise = per_group == 1 and op.groups > 1
    if op.groups > 1 and not depthwise and len(kernel) == 1:  # stock's grouped form crashes on rank 3
        return _planar(op, x, w, bias)
    # In its low-memory mode, stock gives every group the first one's integers.
    if op.groups > 1 and not depthwise and (not out.embeds(w, bias) or PackedWeights.of(w)):
        return _by_groups(op, x, w, bias)
    common = _common(op, kernel, per_group * op.groups, outputs)
    return _native("ConvolutionDepthwise" if depthwise else "Convolution", out, common, x, w, bias)


@rules.lowers(ops.ConvTranspose)
def lower_deconv(op: ops.ConvTranspose, out: Target, x: Value, w: Value, bias: Value) -> Value:
    inputs, per_group, *kernel = w.type.sizes
    if op.act not in (None, ops.RELU, ops.RELU6) and op.act:
        return op.act(replace(op, act=None)(x, w, bias))
    if len(kernel) == 1:
        return _planar(op, x, w, bias)
    if len(kernel) > 2:
        flipped = w.slice(2, step=-1).transpose((0, 2, 1, *range(3, w.rank))).reshape(-1, per_group, *kernel[1:])
        return _by_planes(op, _spread(op, x, op.extents(kernel)[0]), flipped, bias, kernel[0], 1)
    if any(max(pair) >= extent for pair, extent in zip(op.pads, op.extents(kernel), strict=True)):
        y = replace(op, pads=((0, 0), (0, 0)))(x, w, bias)  # stock crashes if a whole window is cut away
        starts, ends = zip(*((before, -after or INT_MAX) for before, after in op.pads), strict=True)
        return ops.Slice((2, 3), (1, 1))(y, starts, ends)
    depthwise = op.groups == inputs > 1 and per_group == 1
    if op.groups > 1 and not depthwise:  # stock is wrong with other groups
        return _by_groups(op, x, w, bias)
    common = _common(op, kernel, inputs, per_group * op.groups)
    common.outPads = op.output_pads if any(op.output_pads) else ()
    if depthwise and x.shape[0] != 1:  # Vulkan's image build computes one image, but leaves this form to the CPU
        return _with_fed_weights("DeconvolutionDepthwise", out, common, x, w, bias)
    return _native("DeconvolutionDepthwise" if depthwise else "Deconvolution", out, common, x, w, bias)


def _native(kind: str, out: Target, common: t.Convolution2DCommon, x: Value, w: Value, bias: Value) -> Value:
    if out.embeds(w, bias):
        table = store_weights(common, w, bias, transposed=kind.startswith("Deconvolution"))
        if out.sparse and kind == "Convolution" and fills_a_tile(out.type.shape):
            store_sparse(table)
        return out(kind, table, x, layouts=PACKED)
    return _with_fed_weights(kind, out, common, x, w, bias)


def _with_fed_weights(kind: str, out: Target, common: t.Convolution2DCommon, x: Value, w: Value, bias: Value) -> Value:
    return out(kind, t.Convolution2D(common=common), x, w if w.rank == 4 else w.unsqueeze(3), bias, layouts=PACKED)


def _common(op: Convolution, kernel: Sequence[int], inputs: int, outputs: int) -> t.Convolution2DCommon:
    common = t.Convolution2DCommon(group=op.groups, inputCount=inputs, outputCount=outputs)
    common.relu, common.relu6 = op.act == ops.RELU, op.act == ops.RELU6
    common.kernelY, common.kernelX = (*kernel, 1)[:2]
    common.strideY, common.strideX = (*op.strides, 1)[:2]
    common.dilateY, common.dilateX = (*op.dilations, 1)[:2]
    if isinstance(op.pads, str):
        common.padMode = "SAME"
        return common
    (top, bottom), (left, right) = (*op.pads, (0, 0))[:2]
    common.padY, common.padX = top, left
    if (top, left) != (bottom, right):
        common.pads = (top, left, bottom, right)
    return common


def _planar(op: Convolution, x: Value, w: Value, bias: Value) -> Value:
    """One dimension as two."""
    neutral = {"strides": 1, "dilations": 1, "pads": (0, 0), "output_pads": 0}
    longer: dict[str, Any] = {name: (*v, neutral[name]) for name, v in vars(op).items() if isinstance(v, tuple)}
    return replace(op, **longer)(x.unsqueeze(3), w.unsqueeze(3), bias).squeeze(3)


def _by_groups(op: Convolution, x: Value, w: Value, bias: Value) -> Value:
    def pieces(v: Value, axis: int, total: int) -> list[Value]:
        return build.split(v, axis, [total // op.groups] * op.groups)

    inputs = w.dim(0) if isinstance(op, ops.ConvTranspose) else w.dim(1) * op.groups
    groups = zip(pieces(x, 1, inputs), pieces(w, 0, w.dim(0)), pieces(bias, 0, bias.dim(0)), strict=True)
    return build.concat([replace(op, groups=1)(*group) for group in groups], 1)


def as_grouped(parts: Sequence[Value]) -> Value | None:
    """The one convolution that `_by_groups` split for its packed weights, if `parts` are the results of its groups."""
    op = parts[0].op
    if len(parts) < 2 or not isinstance(op, ops.Conv) or op.groups > 1 or any(y.op != op for y in parts):
        return None
    slices, weights, biases = zip(*(y.inputs for y in parts), strict=True)
    if not isinstance(slices[0].op, ops.Slice) or not all(is_blocked(w) and w.type == weights[0].type for w in weights):
        return None
    x, width = slices[0].inputs[0], weights[0].dim(1)
    if x.shape[1] != width * len(parts) or not all(map(same, slices, build.split(x, 1, [width] * len(parts)))):
        return None
    joined = PackedWeights.of(build.concat(weights, 0))
    return replace(op, groups=len(parts))(x, joined.value(), build.concat(biases, 0)) if joined else None


def _by_planes(op: Convolution, x: Value, w: Value, bias: Value, depth: int, stride: int) -> Value:
    """One dimension fewer: the `depth` planes under each window become channels, and the windows batch entries."""
    batch, channels, size, *plane = x.dims()
    count = (size - (depth - 1) * op.dilations[0] - 1) // stride + 1
    cells = (build.arange(count) * stride).unsqueeze(1) + build.arange(depth) * op.dilations[0]
    stacked = ops.Gather(2, negative=False)(x, cells).transpose((0, 2, 1, *range(3, x.rank + 1)))
    rest: dict[str, Any] = {name: value[1:] for name, value in vars(op).items() if isinstance(value, tuple)}
    y = replace(op, **rest)(stacked.reshape(-1, channels * depth, *plane), w, bias)
    return with_shape(y, batch, count, *y.dims()[1:]).transpose((0, 2, 1, *range(3, x.rank)))


def _spread(op: ops.ConvTranspose, x: Value, extent: int) -> Value:
    """The first spatial axis with the zeros that make its transposed convolution a plain one."""
    stride, (before, after) = op.strides[0], op.pads[0]
    batch, channels, depth, *plane = x.dims()
    x = with_shape(build.pad(x.unsqueeze(3), [*[(0, 0)] * 3, (0, stride - 1)]), batch, channels, depth * stride, *plane)
    x = build.pad(x, [(0, 0), (0, 0), (extent - 1, extent - 1 + op.output_pads[0])])
    return x.slice(2, before, -(after + stride - 1) or None)


def window_attributes(common: t.Convolution2DCommon, rank: int) -> dict[str, Any]:
    """What both kinds of convolution take, for an input of rank 3 or 4."""
    pads: Any = ((common.padY, common.padY), (common.padX, common.padX))
    if len(common.pads) == 4:
        pads = tuple(zip(common.pads[:2], common.pads[2:], strict=True))
    elif len(common.pads) == 2:
        pads = (tuple(common.pads), (0, 0))
    strides, dilations = (common.strideY, common.strideX), (common.dilateY, common.dilateX)
    check_window(common.kernelY, common.kernelX, *strides, *dilations, *pads[0], *pads[1])
    if common.padMode == "VALID":
        pads = ((0, 0), (0, 0))
    act = ops.RELU6 if common.relu6 else ops.RELU if common.relu else None
    return {"strides": strides[: rank - 2], "dilations": dilations[: rank - 2], "pads": pads[: rank - 2], "act": act}


def _parameters(table: t.Convolution2D, leading: int, outputs: int, given: Sequence[Value]) -> tuple[Value, Value]:
    assert table.common
    if given:
        return given[0], given[1] if len(given) > 1 else build.full([outputs], 0)
    kernel = table.common.kernelY, table.common.kernelX
    return load_weights(table, leading, kernel), Const(sized(table.bias, outputs))


@rules.raises("Convolution", "ConvolutionDepthwise")
def raise_conv(site: Site, x: Value, *given: Value) -> Value:
    table = site.table(t.Convolution2D)
    if (common := table.common) is None:
        raise ShapeError("it has no parameters")
    outputs = given[0].type.sizes[0] if given else common.outputCount
    w, bias = _parameters(table, outputs, outputs, given)

    def convolve(x: Value) -> Value:
        attributes = window_attributes(common, x.rank)
        if common.padMode == "SAME":
            attributes["pads"] = "same_upper"
        channels = x.shape[1]
        groups = (
            outputs if site.op.type == "ConvolutionDepthwise" else channels // w.dim(1) if channels else common.group
        )
        op = ops.Conv(groups=groups, **attributes)
        return as_dense(op, x, w, bias) or op(x, w.squeeze(3) if x.rank == 3 else w, bias)

    if x.rank == 2:
        return convolve(x.unsqueeze(2, 3)).squeeze(2, 3)
    return site.channels_first(x, convolve)


@rules.raises("Deconvolution", "DeconvolutionDepthwise")
def raise_deconv(site: Site, x: Value, *given: Value) -> Value:
    table = site.table(t.Convolution2D)
    if (common := table.common) is None:
        raise ShapeError("it has no parameters")
    depthwise = site.op.type == "DeconvolutionDepthwise"
    wanted, given = (given[-1], given[:-1]) if common.hasOutputShape else (None, given)
    outputs = given[0].type.sizes[0 if depthwise else 1] if given else common.outputCount
    w, bias = _parameters(table, outputs, outputs, given)
    if not given and not depthwise:
        w = w.reshape(-1, outputs, *w.type.sizes[2:])

    def convolve(x: Value) -> Value:
        if x.rank == 3:
            return convolve(x.unsqueeze(3)).squeeze(3)
        extra = tuple(common.outPads or (0, 0))
        check_window(*extra)
        op = ops.ConvTranspose(groups=outputs if depthwise else 1, output_pads=extra, **window_attributes(common, 4))
        if wanted is None and common.padMode != "SAME":
            return op(x, w, bias)
        sizes = [None, None] if wanted is None else wanted.items[1:3]
        return _fitted(op, w.type.sizes[2:], x.shape[2:], sizes, common.padMode == "SAME", wanted is None)(x, w, bias)

    return site.channels_first(x, convolve)


def _fitted(
    op: ops.ConvTranspose, kernel: Sequence[int], sizes: Sequence[Any], wanted: Sequence[Any], same: bool, whole: bool
) -> ops.ConvTranspose:
    """`op` with the padding that gives the wanted sizes; with `whole`, the input's sizes times the strides."""
    pads, extra = [], []
    for axis, (size, want, stride, extent) in enumerate(
        zip(sizes, wanted, op.strides, op.extents(kernel), strict=True)
    ):
        if not whole and None in (size, want):
            raise UnsupportedError("a transposed convolution to a size known only at run time")
        surplus = extent - stride if whole else (size - 1) * stride + extent - want
        before = max(surplus - extent + kernel[axis], 0) // 2 if same else op.pads[axis][0]
        check_window(before, abs(surplus))
        pads.append((before, max(surplus - before, 0)))
        extra.append(max(before - surplus, 0))
    return replace(op, pads=tuple(pads), output_pads=tuple(extra))


@rules.raises("Convolution3D", "ConvTranspose3D")
def raise_conv_3d(site: Site, x: Value) -> Value:
    table = site.table(t.Convolution3D)
    if (common := table.common) is None:
        raise ShapeError("it has no parameters")
    check_window(*common.kernels, *common.strides, *common.dilates, *common.pads, *common.outPads)
    before = common.pads[:3] or (0, 0, 0)
    pads: Any = tuple(zip(before, common.pads[3:] or before, strict=True))
    act = ops.RELU6 if common.relu6 else ops.RELU if common.relu else None
    shared: dict[str, Any] = {"strides": tuple(common.strides), "dilations": tuple(common.dilates), "act": act}
    inputs, outputs, groups = common.inputCount, common.outputCount, common.group
    bias = sized(table.bias, outputs)
    if site.op.type == "Convolution3D":
        op = ops.Conv(pads="same_upper" if common.padMode == "SAME" else pads, groups=groups, **shared)
        return op(x, sized(table.weight, outputs, inputs // groups, *common.kernels), bias)
    if common.padMode == "SAME":
        raise UnsupportedError("a 3-D transposed convolution with SAME padding")
    transposed = ops.ConvTranspose(pads=pads, output_pads=tuple(common.outPads or (0, 0, 0)), groups=groups, **shared)
    return transposed(x, sized(table.weight, inputs, outputs // groups, *common.kernels), bias)
