"""Cutting and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mnnconv.ir import I32, INT_MAX, Value, as_value, build, normal_axis, ops
from mnnconv.schema import releases, spare_lanes
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import is_size, reversed_positions, unreshaped
from mnnconv.schema.rules import ANY, Native, Rules, Site, Target, choose, flipped, integers, is_number

rules = Rules()

_PAD_MODES: dict[ops.PadMode, str] = {
    "constant": "CONSTANT",
    "reflect": "REFLECT",
    "symmetric": "SYMMETRIC",
    "edge": "EDGE",
}


_smaller = ops.Binary("min")


def _element(vector: Value, i: int) -> Any:
    """An int if it is known, else an int32 scalar. It avoids the vector's other elements, which may not fit int32."""
    item = vector.items[i]
    if item is not None:
        return max(-INT_MAX, min(item, INT_MAX))
    if isinstance(vector.op, ops.Concat):
        for part in vector.inputs:
            if i < len(part.items):
                return _element(part, i)
            i -= len(part.items)
    if (earliest := unreshaped(vector)[-1]) is not vector and earliest.rank == 1:
        return _element(earliest, i)
    if isinstance(vector.op, ops.Cast) and vector.inputs[0].dtype.kind == "i":
        return _element(vector.inputs[0], i)
    return (vector.inputs[0] if vector.op == ops.Unsqueeze((0,)) else build.take(vector, i)).astype(I32)


def _cut(x: Value, cuts: dict[int, tuple[Any, Any, int]]) -> Value:
    """Stock's slice of (start, end, step) by axis. The bounds must be among those that it handles."""
    if not cuts:
        return x
    starts, ends, steps = zip(*cuts.values(), strict=True)
    bounds = build.vector(*starts), build.vector(*ends)
    result = ops.Slice(tuple(cuts), steps).infer(x, *bounds)
    return Native("StridedSlice", t.StridedSliceParam(fromType=1), (result,), ANY)(x, *bounds, list(cuts), list(steps))


def _from_front(bound: Any, size: Any) -> Any:
    """A bound that stock reads rightly: it wraps one below -size around again, where it should stop at 0."""
    if isinstance(bound, int):
        return bound if bound >= -1 else ops.Binary("max")(as_value(size) + bound, 0)
    if is_size(bound):
        return bound
    return ops.Select()(ops.Binary("lt")(bound, 0), ops.Binary("max")(bound + size, 0), bound)


def _reversed(out: Target, x: Value, axis: int) -> Value:
    if out.release < releases.RESIZED_REVERSE and not x.type.static:
        return ops.Gather(axis, negative=False)(x, reversed_positions(x, axis))
    return Native("Reverse", None, (x.type,))(x, [axis])


@rules.lowers(ops.Slice)
def lower_slice(op: ops.Slice, out: Target, x: Value, starts: Value, ends: Value) -> Value:
    """Up to three steps: a reversal, which stock's slice gets wrong, then a cut, then a trim.

    An empty range with a step above 1 has one element in stock. Where only a run tells whether it is empty, the range
    is moved so that it never is, and then trimmed to its true length.
    """
    cuts: dict[int, tuple[Any, Any, int]] = {}
    trims = cuts.copy()
    for i, (axis, step) in enumerate(zip(op.axes, op.steps, strict=True)):
        start, end, size = _element(starts, i), _element(ends, i), x.dim(axis)
        if step < 0:
            x = _reversed(out, x, axis)
            start, end = -1 - start, INT_MAX if _is(end, -INT_MAX) else -1 - end
        step = min(abs(step), INT_MAX)
        if all(isinstance(n, int) for n in (start, end, size)):
            cells = range(size)[start:end:step]
            if len(cells) < size:
                cuts[axis] = (cells[0], cells[-1] + 1, step if len(cells) > 1 else 1) if cells else (0, 0, 1)
            continue
        start, end = _from_front(start, size), _from_front(end, size)
        if step > 1 and ((start, end) != (0, INT_MAX) or out.selections.may_empty(x, axis)):
            start, end = (
                size if _is(n, INT_MAX) else _smaller(size - 1 if _is(n, -1) else n, size) for n in (start, end)
            )
            trims[axis] = (0, ops.Binary("max")((as_value(end) - start + (step - 1)) / step, 0), 1)
            start = ops.Binary("max")(_smaller(start, size - 1), 0)
            end = ops.Binary("max")(end, start + 1)
        if (start, end, step) != (0, INT_MAX, 1):
            cuts[axis] = (start, end, step)
    return _cut(_cut(x, cuts), trims)


def _is(bound: Any, number: int) -> bool:
    return isinstance(bound, int) and bound == number


@rules.raises("StridedSlice")
def raise_strided_slice(site: Site, x: Value, starts: Value, ends: Value, *rest: Value) -> Value:
    table = site.table(t.StridedSliceParam)
    starts, ends = starts.reshape(-1), ends.reshape(-1)
    count = len(starts.items)
    if table.fromType == 0:
        steps = integers(rest[0], "the steps of a slice") if rest else (1,) * count
        return (
            _masked_slice(table, x, starts, ends, steps)
            if len(rest) < 2
            else _assign(table, x, starts, ends, steps, rest[1])
        )
    axes = integers(rest[0], "the axes of a slice") if rest else range(count)
    steps = integers(rest[1], "the steps of a slice") if len(rest) > 1 else (1,) * count
    return ops.Slice(tuple(normal_axis(axis, x.rank) for axis in axes), steps)(x, starts, ends)


def _masked_slice(table: t.StridedSliceParam, x: Value, starts: Value, ends: Value, steps: Sequence[int]) -> Value:
    """TensorFlow's form."""
    count = len(steps)
    named_axes = sum(not (table.newAxisMask | table.ellipsisMask) >> i & 1 for i in range(count))
    axis, position = 0, 0  # in the input, and in the output
    dropped, added = [], []
    for i, step in enumerate(steps):
        if table.ellipsisMask >> i & 1:
            axis, position = axis + x.rank - named_axes, position + x.rank - named_axes
        elif table.newAxisMask >> i & 1:
            added.append(position)
            position += 1
        else:
            start = None if table.beginMask >> i & 1 else _element(starts, i)
            if table.shrinkAxisMask >> i & 1:
                dropped.append((axis, start or 0))
            else:
                x = x.slice(axis, start, None if table.endMask >> i & 1 else _element(ends, i), step)
                position += 1
            axis += 1
    for axis, index in reversed(dropped):
        x = build.take(x, index, axis)
    return x.unsqueeze(*added)


def _assign(
    table: t.StridedSliceParam, x: Value, starts: Value, ends: Value, steps: Sequence[int], updates: Value
) -> Value:
    cells = _masked_slice(table, build.arange(build.volume(x.dims())).reshape(*x.dims()), starts, ends, steps)
    updates = ops.Broadcast()(updates, ops.Shape()(cells))
    return ops.ScatterND()(x.reshape(-1), cells.reshape(-1, 1), updates.reshape(-1)).reshape(*x.dims())


@rules.raises("SliceTf")
def raise_slice_tf(site: Site, x: Value, starts: Value, sizes: Value) -> Value:
    starts, sizes = starts.reshape(-1), sizes.reshape(-1)
    ends = ops.Select()(ops.Binary("lt")(sizes, 0), INT_MAX, starts + sizes)
    return ops.Slice(tuple(range(x.rank)), (1,) * x.rank)(x, starts, ends)


@rules.raises("Slice")
def raise_split(site: Site, x: Value, given: Value | None = None) -> list[Value]:
    table, count = site.table(t.Slice), len(site.op.outputIndexes)
    axis = normal_axis(table.axis, x.rank)
    points: list[Any] = (
        [_element(given.reshape(-1), i) for i in range(len(given.items))] if given else [*table.slicePoints]
    )
    if table.sourceType == "CAFFE" and len(points) == count - 1:
        return [x.slice(axis, start, end) for start, end in zip([0, *points], [*points, None], strict=True)]
    if len(points) <= 1:
        size = points[0] if points and table.sourceType == "TORCH" else x.dim(axis) // count
        return build.split(x, axis, [size] * count)
    rest = x.dim(axis) - sum(size for size in points if not _is(size, -1))
    return build.split(x, axis, [rest if _is(size, -1) else size for size in points])


@rules.raises("Crop")
def raise_crop(site: Site, x: Value, like: Value) -> Value:
    table = site.table(t.Crop)
    axes = range(normal_axis(table.axis, x.rank), x.rank)
    offsets = list(table.offset or [0]) * (len(axes) if len(table.offset) <= 1 else 1)
    for axis, offset in zip(axes, offsets, strict=False):
        x = x.slice(axis, offset, like.dim(axis) + offset)
    return x


@rules.raises("Reverse")
def raise_reverse(site: Site, x: Value, axis: Value) -> Value:
    return x.slice(integers(axis, "an axis")[0], step=-1)


@rules.raises("ReverseSequence")
def raise_reverse_sequence(site: Site, x: Value, lengths: Value) -> Value:
    table = site.table(t.ReverseSequenceParam)
    batch, time = normal_axis(table.batchDim, x.rank), normal_axis(table.seqDim, x.rank)
    steps = build.arange(x.dim(time)).unsqueeze(*(axis for axis in range(x.rank) if axis != time))
    lengths = lengths.astype(I32).unsqueeze(*(axis for axis in range(x.rank) if axis != batch))
    source = ops.Select()(ops.Binary("lt")(steps, lengths), lengths - 1 - steps, steps)
    return ops.GatherElements(time)(x, ops.Broadcast()(source, ops.Shape()(x)))


@rules.lowers(ops.Pad)
def lower_pad(op: ops.Pad, out: Target, x: Value, widths: Value, fill: Value) -> Value:
    """Stock fills the margins rightly on two neighbouring axes at most, and mirrors no further than once."""
    flat = widths.reshape(-1)
    pairs = {axis: (_element(flat, 2 * i), _element(flat, 2 * i + 1)) for i, axis in enumerate(op.axes)}
    pairs = {axis: pair for axis, pair in sorted(pairs.items()) if pair != (0, 0)}
    zeros = op.mode == "constant" and is_number(fill, 0)
    if not zeros and max(pairs) - min(pairs) > 1:
        for axis, pair in pairs.items():
            x = build.pad(x, [*[(0, 0)] * axis, pair], op.mode, fill)
        return x
    if not all(_is_native(op.mode, x.shape[axis], pair) for axis, pair in pairs.items()):
        for axis, (before, after) in pairs.items():
            x = ops.Gather(axis, negative=False)(x, _padded_cells(op.mode, x.dim(axis), before, after))
        return x
    if zeros and 1 in pairs and not _is(pairs[1][1], 0) and spare_lanes.may_be_nonzero(x):
        before, after = pairs.pop(1)
        x = build.concat([x, _zero_channels(x, after)], 1)
        return build.pad(x, [(before, 0) if axis == 1 else pairs.get(axis, (0, 0)) for axis in range(x.rank)])
    every = build.vector(*(n for axis in range(x.rank) for n in pairs.get(axis, (0, 0)))).reshape(x.rank, 2)
    filled = [fill] if op.mode == "constant" and not zeros else []
    return out("Padding", t.PadParam(mode=_PAD_MODES[op.mode]), x, every, *filled, layouts=ANY)


def _zero_channels(x: Value, count: Any) -> Value:
    """`count` channels of zeros to join to `x`, in a form that does not fold into a large constant."""
    batch, _, *plane = x.dims()
    zero, shape = as_value(0).astype(x.dtype), build.vector(batch, count, *plane)
    return Native("BroadcastTo", None, (ops.Broadcast().infer(zero, shape),))(zero, shape)


def _is_native(mode: ops.PadMode, size: int | None, widths: tuple[Any, Any]) -> bool:
    if mode in ("constant", "edge") or mode == "wrap":
        return mode != "wrap"
    if not all(isinstance(n, int) for n in widths):
        return False
    return size is None or max(widths) <= size - (mode == "reflect")


def _padded_cells(mode: ops.PadMode, size: Any, before: Any, after: Any) -> Value:
    """The input cell that each cell of the padded axis repeats."""
    cells = build.arange(size + before + after) - before
    # The period is never 0, on which stock crashes: a Session first tries a size of 1, which a slice may empty.
    period = ops.Binary("max")({"wrap": size, "reflect": 2 * size - 2}.get(mode, 2 * size), 1)
    cells %= period
    return cells if mode == "wrap" else ops.Binary("min")(cells, period - cells - int(mode == "symmetric"))


@rules.raises("Padding")
def raise_pad(site: Site, x: Value, widths: Value, fill: Value | None = None) -> Value:
    mode = choose(flipped(_PAD_MODES), site.table(t.PadParam).mode, "the padding mode")
    flat = widths.reshape(-1)
    pairs = [(_element(flat, 2 * axis), _element(flat, 2 * axis + 1)) for axis in range(x.rank)]
    return build.pad(x, pairs, mode, 0 if fill is None or not fill.type.size else fill)
