"""Pooling. Stock's ceil mode keeps a window that others drop, so it is written as floor mode with more end padding."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Value, build, ops
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import with_shape
from mnnconv.schema.ops.windows import check_window, end_pad, same_pads, settled_pads
from mnnconv.schema.rules import PACKED, Rules, Site, Target

rules = Rules()


@rules.lowers(ops.Pool)
def lower_pool(op: ops.Pool, out: Target, x: Value) -> Value:
    count = len(op.window)
    pads = settled_pads(op, x.shape[2:], op.window)
    ceil = op.ceil and not isinstance(op.pads, str)
    counted = op.kind == "average" and op.count_pads
    if count == 1 and op.dilations == (1,):
        planar = replace(op, window=(*op.window, 1), strides=(*op.strides, 1), dilations=(1, 1),
                         pads=op.pads if isinstance(op.pads, str) else (*op.pads, (0, 0)))  # fmt: skip
        return planar(x.unsqueeze(3)).squeeze(3)
    if count > 2 and max(op.dilations) == 1:
        return _by_planes(op, x)
    if max(op.dilations) > 1 or not _is_native(op, pads, counted):
        return functools.reduce(lambda x, axis: _by_gathering(op, x, axis), range(count), x)
    table = t.Pool(type="MAXPOOL" if op.kind == "max" else "AVEPOOL", ceilModel=False)
    table.kernelY, table.kernelX = op.window
    table.strideY, table.strideX = op.strides
    table.countType = "INCLUDE_PADDING" if counted else "EXCLUDE_PADDING"
    if pads is None:
        table.padType = "SAME"
    else:
        table.padY, table.padX = starts = [before for before, _ in pads]
        ends = list(map(end_pad, x.shape[2:], op.window, op.strides, pads, [ceil] * 2))
        table.pads = (*starts, *ends) if ends != starts else ()
    return out("Pooling", table, x, layouts=PACKED)


def _is_native(op: ops.Pool, pads: tuple[tuple[int, int], ...] | None, counted: bool) -> bool:
    """Stock counts as much padding at the end as at the start, and makes up a value for a window of padding alone."""
    if pads is None:
        return op.pads == "same_upper" and not counted
    axes = zip(pads, op.window, strict=True)
    return all(max(pair) < window and (not counted or pair[0] == pair[1]) for pair, window in axes)


def _axes(op: ops.Pool, chosen: slice, unit: int) -> ops.Pool:
    """`op` on some of its axes, followed by `unit` axes that it leaves as they are."""
    ones = (1,) * unit
    pads = op.pads if isinstance(op.pads, str) else op.pads[chosen] + ((0, 0),) * unit
    window, strides, dilations = (values[chosen] + ones for values in (op.window, op.strides, op.dilations))
    return replace(op, window=window, strides=strides, dilations=dilations, pads=pads)


def _by_planes(op: ops.Pool, x: Value) -> Value:
    """3-D pooling as 2-D pooling of each plane, and then 1-D pooling along the depth."""
    batch, channels, depth, *plane = x.dims()
    y = _axes(op, slice(1, None), 0)(with_shape(x, batch, channels * depth, *plane))
    plane = y.dims()[2:]
    y = _axes(op, slice(1), 1)(with_shape(y, batch, channels, depth, build.volume(plane)))
    return with_shape(y, batch, channels, y.dim(2), *plane)


def _by_gathering(op: ops.Pool, x: Value, spatial: int) -> Value:
    """Pool one axis by gathering the cells of each window and reducing them."""
    axis, size, stride = spatial + 2, x.dim(spatial + 2), op.strides[spatial]
    extent = op.extents(op.window)[spatial]
    before, after = same_pads(op, x, op.window)[spatial] if isinstance(op.pads, str) else op.pads[spatial]
    end = after if isinstance(op.pads, str) else end_pad(x.shape[axis], extent, stride, op.pads[spatial], op.ceil)
    spare = size + before + end - extent
    if op.allow_oversize and not isinstance(op.pads, str):
        spare, end = _positive(spare), end + _positive(-spare)
    starts = build.arange(spare // stride + 1) * stride
    cells = starts.unsqueeze(1) + build.arange(op.window[spatial]) * op.dilations[spatial]
    padded = build.pad(x, [*[(0, 0)] * axis, (before, end)], fill=-math.inf if op.kind == "max" else 0)
    y = build.reduce("max" if op.kind == "max" else "sum", ops.Gather(axis, negative=False)(padded, cells), [axis + 1])
    if op.kind == "max":
        return y
    low, high = (0, before + size + after) if op.count_pads else (before, before + size)
    inside = ops.Binary("and")(ops.Binary("ge")(cells, low), ops.Binary("lt")(cells, high))
    return y / build.reduce("sum", inside.astype(x.dtype), [1]).unsqueeze(*range(1, x.rank - axis))


def _positive(size: Any) -> Any:
    return ops.Binary("max")(size, 0) if isinstance(size, Value) else max(size, 0)


def _global(kind: str, x: Value) -> Value:
    return build.reduce("max" if kind == "MAXPOOL" else "mean", x, range(2, x.rank), keepdims=True)


@rules.raises("Pooling")
def raise_pool(site: Site, x: Value) -> Value:
    table = site.table(t.Pool)
    if len(site.op.outputIndexes) > 1:
        raise UnsupportedError("pooling that also gives the positions of the maxima")
    if table.isGlobal:
        return site.channels_first(x, lambda x: _global(table.type, x))
    return _pool(table, x.unsqueeze(3)).squeeze(3) if x.rank == 3 else site.channels_first(x, lambda x: _pool(table, x))


def _pool(table: t.Pool, x: Value) -> Value:
    window, strides = [table.kernelY, table.kernelX], (table.strideY, table.strideX)
    check_window(*window, *strides, table.padY, table.padX, *table.pads)
    default = table.countType == "DEFAULT" and table.padType == "CAFFE" and not table.pads
    counted = table.type != "MAXPOOL" and (table.countType == "INCLUDE_PADDING" or default)
    kind: Any = "max" if table.type == "MAXPOOL" else "average"
    op = ops.Pool(
        kind=kind, window=tuple(window), strides=strides, dilations=(1, 1), pads="same_upper", count_pads=counted
    )
    if table.padType == "SAME":
        return op(x)
    starts, ends = [table.padY, table.padX], [table.padY, table.padX]
    if len(table.pads) == 4:
        starts, ends = list(table.pads[:2]), list(table.pads[2:])
    elif len(table.pads) == 2:
        ends = [sum(table.pads) - table.padY, 0]
    ceil = table.ceilModel and table.padType == "CAFFE"
    for axis, size in enumerate(x.shape[2:]):
        ends[axis] += strides[axis] - 1 if ceil else 0
        if (
            size is not None
        ):  # a window larger than the image gives one output; and no more padding is kept than is read
            spare = size + starts[axis] + ends[axis] - window[axis]
            least = min(starts[axis], ends[axis])
            ends[axis] = max(ends[axis] - spare % strides[axis], least) if spare >= 0 else ends[axis] - spare
    return _floor_pool(replace(op, pads=tuple(zip(starts, ends, strict=True)), allow_oversize=not counted), x)


def _floor_pool(op: ops.Pool, x: Value) -> Value:
    """Stock's meaning of `op`: the counted padding ends where the start's would, and a maximum repeats the edge."""
    assert not isinstance(op.pads, str)
    nothing = ((0, 0), (0, 0))
    if op.kind == "max":
        axes = zip(op.pads, op.window, x.shape[2:], strict=True)
        if any(size is not None and max(pair) >= window for pair, window, size in axes):
            return replace(op, pads=nothing)(build.pad(x, [*nothing, *op.pads], "edge"))
    if not op.count_pads or all(after <= before for before, after in op.pads):
        return op(x)
    even = tuple((before, min(before, after)) for before, after in op.pads)
    if list(map(end_pad, x.shape[2:], op.window, op.strides, even, [True] * 2)) == [after for _, after in op.pads]:
        return replace(op, pads=even, ceil=True)(x)
    rest = tuple((0, max(after - before, 0)) for before, after in op.pads)
    return replace(op, pads=rest, count_pads=False)(build.pad(x, [*nothing, *even]))


@rules.raises("Pooling3D")
def raise_pool_3d(site: Site, x: Value) -> Value:
    table = site.table(t.Pool3D)
    if table.isGlobal:
        return _global(table.type, x)
    check_window(*table.kernels, *table.strides, *table.pads)
    count = len(table.kernels)
    before = table.pads[:count] or (0,) * count
    pads: Any = (
        "same_upper" if table.padType == "SAME" else tuple(zip(before, table.pads[count:] or before, strict=True))
    )
    kind: Any = "max" if table.type == "MAXPOOL" else "average"
    counted = table.padType == "CAFFE"
    return ops.Pool(
        kind=kind,
        window=tuple(table.kernels),
        strides=tuple(table.strides),
        dilations=(1,) * count,
        pads=pads,
        count_pads=counted,
    )(x)
