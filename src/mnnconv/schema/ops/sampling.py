"""Resizing and grid sampling."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, I32, Const, Value, as_value, branch, build, channels_first, ops, sizes
from mnnconv.ir.interpolation import GRID_TAPS, sample_grid
from mnnconv.ir.ops.sampling import nearest_cells
from mnnconv.schema import tables as t
from mnnconv.schema.rules import PACKED, Rules, Site, Target, choose, flipped

rules = Rules()

_COORDINATES = {
    "asymmetric": "Asymmetric",
    "half_pixel": "HalfPixels",
    "tf_half_pixel": "TensorflowHalfPixels",
    "align_corners": "AlignCorners",
    "pytorch_half_pixel": "PytorchHalfPixels",
}
_NEAREST, _LINEAR, _CUBIC, _ROUNDED = 1, 2, 3, 4
_BORDERS = {"zeros": "ZEROS", "border": "CLAMP", "reflection": "REFLECTION"}
# An axis of unknown size is tried at this size, and at the smallest ones.
_TRIED_SIZES = (4096, 1, 2, 3)


@rules.lowers(ops.Resize)
def lower_resize(op: ops.Resize, out: Target, x: Value, target: Value) -> Value:
    """Stock's Interp where it gives the op's result, and a gather along each axis where it does not."""
    if x.rank == 3:
        return op(x.unsqueeze(3), build.concat([target, Const(np.ones(1, target.dtype))], 0)).squeeze(3)
    table = _interp(op, x, target) if x.rank == 4 else None
    if table is None:
        for axis in range(2, x.rank):
            x = _along(op, x, axis, build.take(target, axis - 2))
        return x
    if target.dtype == F32:
        scales = build.concat([Const(np.ones(2, F32)), target], 0)
        return out("Interp", table, x, scales, layouts=PACKED)
    if None in target.items:
        return out("Interp", table, x, target, layouts=PACKED)
    table.outputHeight, table.outputWidth = target.items
    return out("Interp", table, x, layouts=PACKED)


def _interp(op: ops.Resize, x: Value, target: Value) -> t.Interp | None:
    """Stock's nearest can pick the neighbour of a cell.

    Its bicubic is never used: it is wrong before the first cell's centre, and Vulkan computes the nearest in its place.
    """
    if op.mode != "nearest":
        return _table(_LINEAR, op.coordinates) if op.mode == "linear" else None
    trials = []
    for size, wanted in zip(x.shape[2:], target.items, strict=True):
        if wanted is None or (size is None and (isinstance(wanted, int) or op.coordinates == "align_corners")):
            return None
        if size is None and not (wanted.is_integer() or (1 / wanted).is_integer()):
            return None  # its rounding has no short period, so the sizes that are tried say nothing of larger ones
        trials += [(n, wanted) for n in ([size] if size else _TRIED_SIZES) if op.output_size(n, wanted)]
    for coordinates, kind in itertools.product([op.coordinates, *_COORDINATES], (_NEAREST, _ROUNDED)):
        raised = _resize(_table(kind, coordinates))
        if all(_picks_alike(op, raised, *trial) for trial in trials):
            return _table(kind, coordinates)
    return None


def _table(kind: int, coordinates: str) -> t.Interp:
    return t.Interp(resizeType=kind, ctm=_COORDINATES[coordinates], alignCorners=coordinates == "align_corners")


def _picks_alike(op: ops.Resize, written: ops.Resize, size: int, wanted: float) -> bool:
    """Whether `written` picks the cells that `op` does: as we compute it, and as stock does with or without FMA."""
    cells = op.taps(size, wanted)[0][:, 0]
    count = len(cells)
    ratio = F32.type(1) / F32.type(wanted) if isinstance(wanted, float) else F32.type(size) / F32.type(count)
    offset = {"half_pixel": ratio / 2 - F32.type(0.5), "tf_half_pixel": ratio / 2}.get(written.coordinates, F32.type(0))
    if written.coordinates == "align_corners":
        ratio = F32.type(size - 1) / F32.type(max(count - 1, 1))
    if written.coordinates == "pytorch_half_pixel" and count > 1:
        offset = ratio / 2 - F32.type(0.5)
    shift = F32.type(0 if written.rounding == "floor" else 0.499)
    positions = [(np.arange(count, dtype=dtype) * ratio + offset).astype(F32) for dtype in (F32, np.float64)]
    picks = [written.taps(size, wanted)[0][:, 0], *(np.clip(np.floor(at + shift), 0, size - 1) for at in positions)]
    return all(np.array_equal(cells, picked) for picked in picks)


def _along(op: ops.Resize, x: Value, axis: int, wanted: Value) -> Value:
    size = x.shape[axis]
    if size is not None and isinstance(wanted, Const):
        cells, weights = map(Const, op.taps(size, wanted.array.item()))
        if cells.shape[0] == size and np.array_equal(cells.array[weights.array != 0], np.arange(size)):
            return x
    else:
        cells, weights = _taps(op, as_value(x.dim(axis)), wanted)  # type: ignore[assignment]
    gather = ops.Gather(axis, negative=False)
    if op.mode == "nearest":
        return gather(x, cells.reshape(-1))
    return build.reduce("sum", gather(x, cells) * weights.unsqueeze(*range(2, x.rank - axis + 1)), [axis + 1])


def _taps(op: ops.Resize, size: Value, wanted: Value) -> tuple[Value, Value]:
    """`Resize.taps` as a graph that rounds in the same places.

    Stock computes what depends on shapes alone in float32 at any precision, so a size is first made that of a tensor.
    """
    if wanted.dtype != F32 and not wanted.fixed:
        wanted = as_value(build.arange(wanted).dim(0))
    length = size.astype(F32)
    count = ops.Unary("floor")(length * wanted) if wanted.dtype == F32 else wanted.astype(F32)
    scale = wanted if wanted.dtype == F32 else count / length
    at = build.arange(count.astype(I32), F32)
    if op.coordinates == "align_corners":
        at = at * (length - 1.0) / ops.Binary("max")(count - 1.0, 1.0)
    elif op.coordinates == "asymmetric":
        at = at / scale
    else:
        at = (at + 0.5) / scale if op.coordinates == "tf_half_pixel" else (at + 0.5) / scale - 0.5
        if op.coordinates == "pytorch_half_pixel":
            at = at * ops.Binary("gt")(count, 1.0).astype(F32)
    at = at.unsqueeze(1)
    if op.mode == "nearest":
        cells = weights = nearest_cells(at, op.rounding)
    else:
        cells = ops.Unary("floor")(at) + np.array([0, 1] if op.mode == "linear" else [-1, 0, 1, 2], F32)
        d, a = ops.Unary("abs")(at - cells), float(op.cubic_a)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1.0, ((d - 5.0) * d + 8.0) * d * a - 4 * a
        weights = 1.0 - d if op.mode == "linear" else ops.Select()(ops.Binary("le")(d, 1.0), near, far)
    return ops.Binary("min")(ops.Binary("max")(cells.astype(I32), 0), size - 1), weights


def _resize(table: t.Interp) -> ops.Resize:
    kind = table.resizeType
    coordinates: Any
    if table.ctm != "NotSet":
        coordinates = choose(flipped(_COORDINATES), table.ctm, "the coordinate mode")
    elif table.halfPixelCenters and kind != _NEAREST:
        coordinates = "half_pixel"
    else:
        coordinates = "align_corners" if table.alignCorners else "asymmetric"
    modes = {_NEAREST: "nearest", _LINEAR: "linear", _CUBIC: "cubic", _ROUNDED: "nearest"}
    mode: Any = choose(modes, kind, "the resize type")
    return ops.Resize(mode, coordinates, "half_down" if kind == _ROUNDED else "floor")


def _scaled(x: Value, *scales: float) -> Value:
    """Stock finds the sizes from scales in a table, and then goes by the sizes."""
    if all(float(scale).is_integer() for scale in scales):
        return Const(np.array(scales, F32))
    return (ops.Shape()(x).slice(0, 2).astype(F32) * np.array(scales, F32)).astype(I32)


@rules.raises("Interp", "Interp3D")
def raise_interp(site: Site, x: Value, given: Value | None = None) -> Value:
    table, rank = site.table(t.Interp), x.rank
    op = _resize(table)

    def resize(x: Value) -> Value:
        if given is None:
            counts = [table.outputDepth, table.outputHeight, table.outputWidth][-max(rank - 2, 2) :][: rank - 2]
            scales = [table.depthScale, table.heightScale, table.widthScale][-max(rank - 2, 2) :][: rank - 2]
            return op(x, Const(counts) if all(counts) else _scaled(x, *scales))
        if len(given.items) != rank:
            return op(x, given.astype(I32))
        target = build.take(given, channels_first(4)) if site.tags[0] == "NHWC" and rank == 4 else given
        for axis in (0, 1):
            x = _resize_leading_axis(op, x, axis, build.take(target, axis))
        return op(x, target.slice(0, 2))

    return site.channels_first(x, resize)


def _resize_leading_axis(op: ops.Resize, x: Value, axis: int, wanted: Value) -> Value:
    """Stock's converter writes ONNX's sizes or scales for all axes, so the batch and the channels can change too."""
    if sizes.items(wanted) == (sizes.dims(x)[axis],):
        return x
    kept = ops.Binary("eq")(wanted, 1.0 if wanted.dtype == F32 else x.dim(axis))
    return branch(kept, lambda: [x], lambda: [_along(op, x, axis, wanted)])[0]


@rules.raises("Resize")
def raise_old_resize(site: Site, x: Value) -> Value:
    table = site.table(t.Resize)
    return site.channels_first(
        x, lambda x: ops.Resize("linear", "asymmetric")(x, _scaled(x, table.yScale, table.xScale))
    )


@rules.lowers(ops.GridSample)
def lower_grid_sample(op: ops.GridSample, out: Target, x: Value, grid: Value) -> Value:
    """Stock's own op ignores `alignCorners` in float16, unless the image is a volume, which Vulkan misreads."""
    return sample_grid(x, grid, GRID_TAPS[op.mode], op.padding, op.align_corners)


@rules.raises("GridSample")
def raise_grid_sample(site: Site, x: Value, grid: Value) -> Value:
    table = site.table(t.GridSample)
    padding = choose(flipped(_BORDERS), table.paddingMode, "the border mode")
    op = ops.GridSample("nearest" if table.mode == "NEAREST" else "linear", padding, table.alignCorners)
    if table.backward or x.rank != 4:
        raise UnsupportedError("grid sampling backwards or of a volume")
    return op(x, grid)
