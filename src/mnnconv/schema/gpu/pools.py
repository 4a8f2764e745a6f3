"""Pooling with padding.

Vulkan, Metal and NNAPI never count the padding in an average. Vulkan and Metal shrink a window that is larger than the
unpadded image. Metal ignores SAME, and NNAPI puts its odd cell at the start. So such padding is an op of its own.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mnnconv.ir import F32, Const, Value, build, constant, ops
from mnnconv.schema.idioms import same
from mnnconv.schema.ops.windows import end_pad, same_pads, settled_pads

_NO_PADS = ((0, 0), (0, 0))
# An image of unknown size is taken to be at least this large, so that the usual 3x3 maximum needs no copy.
_SMALLEST_IMAGE = 3


def _planar_pool(y: Value) -> ops.Pool | None:
    return y.op if isinstance(y.op, ops.Pool) and y.op.dilations == (1, 1) else None


def _native_pads(op: ops.Pool, x: Value) -> ops.Pairs | None:
    """The explicit pads, if there are any and every window reaches the image."""
    pads = settled_pads(op, x.shape[2:], op.window)
    if pads is None or pads == _NO_PADS:
        return None
    return pads if all(max(pair) < window for pair, window in zip(pads, op.window, strict=True)) else None


def _floor_pads(op: ops.Pool, x: Value, pads: ops.Pairs) -> ops.Pairs:
    """`pads` with the further end padding with which floor mode has the windows of `op`."""
    ceil = op.ceil and not isinstance(op.pads, str)
    axes = zip(x.shape[2:], op.window, op.strides, pads, strict=True)
    return tuple((pair[0], end_pad(size, window, stride, pair, ceil)) for size, window, stride, pair in axes)


def _overhang(op: ops.Pool, x: Value, pads: ops.Pairs) -> ops.Pairs:
    """The end padding that ceil mode adds to `pads`."""
    return tuple((0, end - after) for (_, end), (_, after) in zip(_floor_pads(op, x, pads), pads, strict=True))


def _padded(x: Value, pads: ops.Pairs, fill: float = 0) -> Value:
    return build.pad(x, [*_NO_PADS, *pads], fill=fill)


def _may_outgrow_image(op: ops.Pool, x: Value, pads: ops.Pairs) -> bool:
    """Without padding at the start, a window that shrinks to the image still covers the same cells."""
    axes = zip(x.shape[2:], op.window, pads, strict=True)
    return any(before and window > (size or _SMALLEST_IMAGE) for size, window, (before, _) in axes)


def padded_average(y: Value) -> Value | None:
    """An average that counts its padding, as one of a padded image. An overhang is not counted in either."""
    op = _planar_pool(y)
    if op is None or op.kind != "average" or not op.count_pads or not (pads := _native_pads(op, x := y.inputs[0])):
        return None
    return replace(op, pads=_overhang(op, x, pads), ceil=False, count_pads=False)(_padded(x, pads))


def unpadded_average(y: Value) -> Value | None:
    """Vulkan's buffer build would count the overhang of ceil mode, where there is no padding to count."""
    op = _planar_pool(y)
    if op is None or not (op.count_pads and op.ceil and op.pads == _NO_PADS):
        return None
    return replace(op, count_pads=False)(*y.inputs)


def padded_maximum(y: Value) -> Value | None:
    op = _planar_pool(y)
    if op is None or op.kind != "max" or not (pads := _native_pads(op, x := y.inputs[0])):
        return None
    if not _may_outgrow_image(op, x, pads):
        return None
    return replace(op, pads=_NO_PADS, ceil=False)(_padded(x, _floor_pads(op, x, pads), -math.inf))


def _padding_ratio(op: ops.Pool, x: Value) -> np.ndarray:
    """For each window of an average that counts its padding, its cells divided by those in the image."""
    return 1 / op.eval(np.ones((1, 1, *x.dims()[2:]), F32))[0, 0]


def rescaled_average(y: Value) -> Value | None:
    """An average that leaves out its padding and is larger than the image, from one that counts it."""
    op = _planar_pool(y)
    if op is None or op.kind != "average" or op.count_pads or None in (x := y.inputs[0]).shape[2:]:
        return None
    if not (pads := _native_pads(op, x)) or not _may_outgrow_image(op, x, pads):
        return None
    counted = replace(op, pads=_floor_pads(op, x, pads), ceil=False, count_pads=True)
    return counted(x) * _padding_ratio(counted, x)


def plain_rescaled_average(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Binary("mul"), inputs=[pooled, Const(ratio)]) if op := _planar_pool(pooled):
            (x,) = pooled.inputs
            fits = op.kind == "average" and op.count_pads and ratio.shape == pooled.shape[2:]
            if fits and None not in x.shape[2:] and _native_pads(op, x):
                return replace(op, count_pads=False)(x) if np.array_equal(ratio, _padding_ratio(op, x)) else None
    return None


def _padded_for_same(op: ops.Pool, x: Value) -> Value:
    return build.pad(x, [*_NO_PADS, *same_pads(op, x, op.window)], fill=-math.inf)


def unsame_pool(y: Value) -> Value | None:
    """SAME padding that depends on a size which is known only at run time."""
    op = _planar_pool(y)
    if op is None or op.pads != "same_upper" or settled_pads(op, (x := y.inputs[0]).shape[2:], op.window):
        return None
    if max(op.window) <= 2 and (op.kind == "max" or not op.count_pads):  # it is at the end, or not reached
        return replace(op, pads=tuple((0, window - 1) for window in op.window), ceil=False)(x)
    return replace(op, pads=_NO_PADS, ceil=False)(_padded_for_same(op, x)) if op.kind == "max" else None


def _spatial_pads(padded: Value) -> ops.Pairs | None:
    """The widths of a padding that are constant, not negative, and on the spatial axes alone."""
    assert isinstance(padded.op, ops.Pad)
    widths = constant(padded.inputs[1])
    if widths is None or min(padded.op.axes) < 2 or (widths < 0).any():
        return None
    by_axis = dict(zip(padded.op.axes, map(tuple, widths.tolist()), strict=True))
    return tuple(by_axis.get(axis, (0, 0)) for axis in (2, 3))


def plain_padded_pool(y: Value) -> Value | None:
    op = _planar_pool(y)
    if op is None or op.ceil or op.count_pads:
        return None
    match padded := y.inputs[0]:
        case Value(op=ops.Pad(_, "constant"), inputs=[x, _, Const(fill)]):
            pads = _spatial_pads(padded)
        case _:
            return None
    if pads is None:
        whole = replace(op, pads="same_upper", allow_oversize=False)
        is_same = op.kind == "max" and op.pads == _NO_PADS and same(padded, _padded_for_same(whole, x))
        return whole(x) if is_same else None
    # Where the size is dynamic, stock takes a maximum over an image that is smaller than the window even when padded.
    whole = replace(op, pads=pads, allow_oversize=op.kind == "max" and None in x.shape[2:])
    if not _native_pads(whole, x):
        return None
    if op.kind == "max":
        return whole(x) if fill == -math.inf and op.pads == _NO_PADS else None
    for ceil in (False, True):
        counted = replace(whole, count_pads=True, ceil=ceil)
        if fill == 0 and op.pads == _overhang(counted, x, pads):
            return counted(x)
    return None
