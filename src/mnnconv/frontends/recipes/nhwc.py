"""TensorFlow's spatial ops on N,...,C tensors: the IR's op between two transposes.

Weights are taken in the IR's order. Strides, dilations and windows have one entry for each spatial axis.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes.strided import entries
from mnnconv.ir import F32, I32, Const, Dim, Op, Operand, Value, as_value, build, channels_first, channels_last, ops
from mnnconv.ir.types import require

#: "SAME", "VALID", or (before, after) for each spatial axis.
Padding = str | ops.Pairs


def wrap(op: Op, x: Value, *parameters: Operand) -> Value:
    """Apply an op that expects its channels second."""
    require(x.rank >= 2, f"{type(op).__name__} needs a batch axis and a channel axis")
    return op(x.transpose(channels_first(x.rank)), *parameters).transpose(channels_last(x.rank))


def _pads(padding: Padding, count: int) -> ops.Pads:
    if not isinstance(padding, str):
        return padding
    require(padding in ("SAME", "VALID"), f"unknown padding {padding!r}")
    return "same_upper" if padding == "SAME" else ((0, 0),) * count


def _ones_unless(dilations: Sequence[int] | None, count: int) -> tuple[int, ...]:
    return (1,) * count if dilations is None else tuple(dilations)


def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] | None = None,
    groups: int | None = None,
) -> Value:
    """`w` is [O, C/groups, ...]. Unless it is given, the number of groups follows from the channel counts."""
    require(x.rank == w.rank > 2, f"weights {w.type} do not fit an input {x.type}")
    if not w.type.static:
        raise UnsupportedError("weights whose shape is known only at run time")
    outputs, per_group, *kernel = w.type.sizes
    require(per_group > 0, "the weights are empty")
    op = ops.Conv(
        strides=tuple(strides),
        dilations=_ones_unless(dilations, len(kernel)),
        pads=_pads(padding, len(kernel)),
        groups=(x.shape[-1] or per_group) // per_group if groups is None else groups,
    )
    return wrap(op, x, w, np.zeros(outputs, F32) if bias is None else bias)


def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    sizes: Sequence[int | Value],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Value:
    """The gradient of the convolution that takes an image of `sizes` to `x`. `w` is [C, O/groups, ...].

    Along an axis, the result is the cells from `before` to `before + size` of the full transposed convolution,
    where `before` is what that convolution pads. With sizes unknown until run time, that cut is a slice.
    """
    require(x.rank == w.rank == len(sizes) + 2 == len(strides) + 2, f"weights {w.type} do not fit an input {x.type}")
    require(min(strides) > 0, "strides must be positive")
    _, per_group, *kernel = w.type.sizes
    dilations = _ones_unless(dilations, len(kernel))
    pads = _pads(padding, len(kernel))
    cuts, extras, slices = [], [], []
    for axis, (size, stride, k, dilation) in enumerate(zip(sizes, strides, kernel, dilations, strict=True)):
        extent, given = (k - 1) * dilation + 1, x.shape[axis + 1]
        before = _same_before(size, stride, extent) if isinstance(pads, str) else pads[axis][0]
        if given is None or isinstance(size, Value):
            cuts.append((0, 0))
            extras.append(max(stride - extent, 0) if isinstance(pads, str) else stride - 1)
            slices.append((axis + 1, before, before + size))
        else:
            after = (given - 1) * stride + extent - before - size
            cuts.append((before, max(after, 0)))
            extras.append(max(-after, 0))
    op = ops.ConvTranspose(
        strides=tuple(strides), dilations=dilations, pads=tuple(cuts), output_pads=tuple(extras), groups=groups
    )
    y = wrap(op, x, w, np.zeros(per_group * groups, F32) if bias is None else bias)
    for axis, start, end in slices:
        reaches = ops.Binary("le")(end, y.dim(axis))
        y = y.slice(axis, start, ops.Assert("its output is larger than its input can fill")(end, reaches))
    return y


def _same_before(size: Any, stride: int, extent: int) -> Any:
    total = extent - 1 - (size - 1) % stride if stride > 1 else extent - 1
    return (ops.Binary("max")(total, 0) if isinstance(total, Value) else max(total, 0)) // 2


def pool(
    x: Value, kind: Literal["max", "average"], *, window: Sequence[int], strides: Sequence[int], padding: Padding
) -> Value:
    """An average leaves the padding out."""
    count = len(window)
    op = ops.Pool(
        kind=kind, window=tuple(window), strides=tuple(strides), dilations=(1,) * count, pads=_pads(padding, count)
    )
    return wrap(op, x)


def resize(
    x: Value, size: Value, mode: Literal["nearest", "linear"], *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    """`size` holds the new spatial sizes. "nearest" keeps the dtype; "linear" gives floats."""
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers exclude each other")
    if align_corners:
        op = ops.Resize(mode, "align_corners", "half_up" if mode == "nearest" else "floor")
    elif half_pixel_centers:
        op = ops.Resize(mode, "tf_half_pixel" if mode == "nearest" else "half_pixel")
    else:
        op = ops.Resize(mode, "asymmetric")
    y = wrap(op, x.astype(F32), size.astype(I32))
    if mode == "linear":
        return y
    counts = entries(size.astype(I32))
    cells = [_nearest_cells(op, x.dim(axis), count) for axis, count in enumerate(counts, 1)]
    if x.dtype == F32 and all(map(functools.partial(_picks, op), cells, x.shape[1:])):
        return y
    for axis, chosen in enumerate(cells, 1):
        x = ops.Gather(axis, negative=False)(x, chosen)
    return x


def _nearest_cells(op: ops.Resize, size: int | Value, count: int | Value) -> Value:
    """TensorFlow multiplies by size / count where the IR divides by its inverse; on a tie the two can round apart."""
    require(isinstance(count, Value) or count <= 1 << 20, "cannot resize to {} cells", count)
    old, new, at = as_value(size).astype(F32), as_value(count).astype(F32), build.arange(count, F32)
    if op.coordinates == "align_corners":
        at = at * ((old - 1) / ops.Binary("max")(new - 1, 1))
        below = ops.Unary("floor")(at)
        at = below + ops.Binary("ge")(at - below, 0.5).astype(F32)
    else:
        at = (at + 0.5 if op.coordinates == "tf_half_pixel" else at) * (old / new)
    return ops.Binary("min")(at, old - 1).astype(I32)


def _picks(op: ops.Resize, cells: Value, size: Dim) -> bool:
    """Whether `op` is known to read these cells of an axis."""
    if size is None or not isinstance(cells, Const):
        return False
    return np.array_equal(cells.array, op.taps(size, len(cells.array))[0].ravel())


def local_response_norm(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    """TensorFlow's `alpha` multiplies the sum of the squares, the IR's their mean."""
    size = 2 * min(radius, x.shape[-1] or radius) + 1
    return wrap(ops.LRN(size, alpha * size, beta, bias), x)


def depth_to_space(x: Value, block: int) -> Value:
    return wrap(ops.DepthToSpace(block), x)


def space_to_depth(x: Value, block: int) -> Value:
    return wrap(ops.SpaceToDepth(block), x)


def space_to_batch(x: Value, block: Value, paddings: Value) -> Value:
    return _by_blocks(ops.SpaceToBatch, x, block, paddings)


def batch_to_space(x: Value, block: Value, crops: Value) -> Value:
    return _by_blocks(ops.BatchToSpace, x, block, crops)


def _by_blocks(kind: type[ops.SpaceToBatch | ops.BatchToSpace], x: Value, block: Value, margins: Value) -> Value:
    """Any number of axes may follow those that `block` covers; the IR's op wants exactly one."""
    sizes = [size for size in entries(block) if isinstance(size, int)]
    if len(sizes) != block.shape[0]:
        raise UnsupportedError("a block shape that is known only at run time")
    trailing = x.rank - 1 - len(sizes)
    require(sizes and trailing >= 0 and margins.shape == (len(sizes), 2), f"blocks {sizes} do not fit {x.type}")
    if trailing == 0:
        return _by_blocks(kind, x.unsqueeze(-1), block, margins).squeeze(-1)
    margins = build.concat([margins.astype(I32), Const(np.zeros((trailing - 1, 2), I32))], 0)
    return wrap(kind((*sizes, *[1] * (trailing - 1))), x, margins)
