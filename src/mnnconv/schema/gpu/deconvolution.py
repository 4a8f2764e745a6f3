"""Transposed convolutions with dilation, which OpenCL ignores."""

from __future__ import annotations

from dataclasses import replace

from mnnconv.ir import Value, build, ops


def undilated(y: Value) -> Value | None:
    """The result is an ordinary layer, which the reader leaves as it is."""
    op = y.op
    if not isinstance(op, ops.ConvTranspose) or y.rank != 4 or op.dilations == (1, 1):
        return None
    x, w, bias = y.inputs
    extents = op.extents(w.type.sizes[2:])
    if op.strides == (1, 1) and all(max(pair) < extent for pair, extent in zip(op.pads, extents, strict=True)):
        return _as_convolution(op, x, w, bias)
    return replace(op, dilations=(1, 1))(x, _with_gaps(w, op.dilations, extents), bias)


def _as_convolution(op: ops.ConvTranspose, x: Value, w: Value, bias: Value) -> Value:
    """With strides of 1, it is a convolution with the kernel turned round and the input and output channels swapped."""
    inputs, per_group, *kernel = w.type.sizes
    by_group = w.slice(2, step=-1).slice(3, step=-1).reshape(op.groups, inputs // op.groups, per_group, *kernel)
    swapped = by_group.transpose((0, 2, 1, 3, 4)).reshape(op.groups * per_group, inputs // op.groups, *kernel)
    axes = zip(op.extents(kernel), op.pads, op.output_pads, strict=True)
    pads = tuple((extent - 1 - before, extent - 1 - after + extra) for extent, (before, after), extra in axes)
    return ops.Conv(strides=(1, 1), dilations=op.dilations, pads=pads, groups=op.groups, act=op.act)(x, swapped, bias)


def _with_gaps(w: Value, dilations: tuple[int, ...], extents: tuple[int, ...]) -> Value:
    """A kernel with the zeros between its taps written out."""
    inputs, per_group, height, width = w.type.sizes
    gap_y, gap_x = ((0, dilation - 1) for dilation in dilations)
    taps = w.reshape(inputs * per_group, height, 1, width, 1)
    spread = build.pad(taps, [(0, 0), (0, 0), gap_y, (0, 0), gap_x])
    spread = spread.reshape(inputs, per_group, height * dilations[0], width * dilations[1])
    return spread.slice(2, 0, extents[0]).slice(3, 0, extents[1])
