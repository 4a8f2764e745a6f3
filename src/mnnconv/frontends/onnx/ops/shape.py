"""Ops that make tensors, read shapes, or rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.frontends.onnx.forks import Fork
from mnnconv.frontends.onnx.ops import late_axes
from mnnconv.frontends.onnx.ops.elementwise import saturated
from mnnconv.frontends.onnx.ops.table import known, option, translates
from mnnconv.frontends.onnx.tensors import dtype_of
from mnnconv.frontends.recipes.matrices import diagonals
from mnnconv.frontends.recipes.padding import pad_or_crop
from mnnconv.ir import F32, I32, I64, INT_MAX, Const, Value, as_value, build, normal_axis, ops
from mnnconv.ir.ops import Binary, Select
from mnnconv.ir.types import require

Ints = Sequence[int]

_PAD_MODES: dict[str, ops.PadMode] = {"constant": "constant", "reflect": "reflect", "edge": "edge", "wrap": "wrap"}


@translates("Constant")
def constant(
    *,
    value: Const | None = None,
    sparse_value: Const | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    for numbers, dtype in ((value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64)):
        if numbers is not None:
            return Const(np.array(numbers, dtype))
    tensor = value or sparse_value
    if not isinstance(tensor, Const):
        raise InvalidModelError("it has no value")
    return tensor


@translates("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Const | None = None) -> Value:
    return ops.Broadcast()(0.0 if value is None else value.reshape(), shape)


@translates("Range", ignores=("stash_type",))
def range_(start: Value, limit: Value, step: Value) -> Value:
    return ops.Range()(start.reshape(), limit.reshape(), step.reshape())


@translates("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return Binary("eq")(diagonals(x), k).astype(x.dtype if dtype is None else dtype_of(dtype))


@translates("Trilu", "com.microsoft.Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return Select()(Binary("ge" if upper else "le")(diagonals(x), 0 if k is None else k.reshape()), x, 0)


@translates("Shape")
def shape_(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    axes = range(x.rank)[start:end]
    return ops.Shape()(x).slice(0, axes.start, axes.stop).astype(I64)


@translates("Size")
def size(x: Value) -> Value:
    return as_value(build.volume(x.dims())).astype(I64)


@translates("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return ops.Reshape(bool(allowzero))(x, shape)


@translates("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} does not fit rank {x.rank}")
    rows, columns = build.volume(x.dims()[:axis]), build.volume(x.dims()[axis:])
    if axis == 1:
        return x.reshape(0, columns if isinstance(columns, int) and columns else -1)
    if isinstance(rows, Value) and isinstance(columns, int) and columns:
        return x.reshape(-1, columns)
    return ops.Reshape(allow_zero=True)(x, build.vector(rows, columns))


@translates("Squeeze")
def squeeze(x: Value, chosen: Value | None = None, *, axes: Ints = ()) -> Value:
    if chosen and late_axes.is_late(chosen):
        return late_axes.squeezed(x, chosen)
    axes = known(chosen or axes, "the axes")
    if axes:
        return x.squeeze(*{normal_axis(axis, x.rank) for axis in axes})
    return _squeeze_all(x.squeeze(*(axis for axis, n in enumerate(x.shape) if n == 1)), 0)[0]


def _squeeze_all(x: Value, start: int) -> list[Value]:
    """Each axis of unknown size from `start` on goes or stays by its size in the run."""
    if None not in x.shape[start:]:
        return [x]
    axis = x.shape.index(None, start)
    kept = Binary("ne")(x.dim(axis), 1)
    raise Fork(kept, lambda: _squeeze_all(x, axis + 1), lambda: _squeeze_all(x.squeeze(axis), axis))


@translates("Unsqueeze")
def unsqueeze(x: Value, chosen: Value | None = None, *, axes: Ints = ()) -> Value:
    if chosen and late_axes.is_late(chosen):
        return late_axes.unsqueezed(x, chosen)
    return x.unsqueeze(*known(chosen or axes, "the axes"))


@translates("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.transpose(range(x.rank)[::-1] if perm is None else perm)


@translates("Concat")
def concat(*parts: Value, axis: int) -> Value:
    """PyTorch lets an empty vector join tensors of any rank."""
    return build.concat([x for x in parts if x.shape != (0,)] or parts, axis)


@translates("Split")
def split_(
    x: Value, sizes: Value | None = None, *, axis: int = 0, split: Ints = (), num_outputs: int = 0, slots: int
) -> tuple[Value, ...]:
    total = x.dim(axis)
    lengths: list[Any] = list(split) if sizes is None else build.elements(sizes)
    if not lengths:
        count = num_outputs or slots
        each = (total + (count - 1)) // count
        lengths = [*[each] * (count - 1), total - each * (count - 1)]
    if all(isinstance(n, int) for n in (total, *lengths)):
        require(sum(lengths) == total and min(lengths) >= 0, f"cannot split {total} into {lengths}")
    return tuple(build.split(x, axis, lengths))


@translates("Slice", "DynamicSlice")
def slice_(
    x: Value,
    first: Value | None = None,
    last: Value | None = None,
    chosen: Value | None = None,
    steps: Value | None = None,
    *,
    starts: Ints = (),
    ends: Ints = (),
    axes: Ints = (),
) -> Value:
    first, last = _bounds(first or Const(starts)), _bounds(last or Const(ends))
    count = len(first.items)
    if late_axes.is_late(chosen, steps):
        return late_axes.sliced(x, first, last, chosen or build.arange(count), steps and _bounds(steps))
    axes = tuple(normal_axis(axis, x.rank) for axis in known(chosen or axes, "the axes") or range(count))
    strides = tuple(max(-INT_MAX, min(step, INT_MAX)) for step in known(steps or [1] * count, "the steps"))
    if min(strides, default=1) < 0:
        bounds = zip(axes, build.elements(first), build.elements(last), strides, strict=True)
        pairs = [(a, b) if step > 0 else _backward(a, b, x.dim(axis)) for axis, a, b, step in bounds]
        first, last = (build.vector(*side) for side in zip(*pairs, strict=True))
    return ops.Slice(axes, strides)(x, first, last)


def _bounds(bounds: Value) -> Value:
    bounds = bounds.reshape(-1)
    if isinstance(bounds, Const):
        return Const(np.clip(bounds.array, -INT_MAX, INT_MAX).astype(I32))
    if any(n is not None and abs(n) > INT_MAX for n in bounds.items):
        return build.vector(
            *(max(-INT_MAX, min(n, INT_MAX)) if isinstance(n, int) else n for n in build.elements(bounds))
        )
    return saturated(bounds)


def _backward(start: Any, end: Any, size: Any) -> tuple[Any, Any]:
    """Going down, ONNX moves a start before the first element onto it, and onnxruntime takes any extreme as open."""
    if isinstance(start, Value) or start < -1:
        start = Binary("max")(start, -size)
    if isinstance(end, Value):
        return start, Select()(Binary("eq")(end, INT_MAX), -INT_MAX, end)
    return start, -INT_MAX if end == INT_MAX else end


@translates("Pad")
def pad(
    x: Value,
    amounts: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    pads: Ints = (),
    value: float = 0.0,
) -> Value:
    kind = option("mode", mode, _PAD_MODES)
    if axes and amounts and late_axes.is_late(axes):
        sides = build.split(amounts, 0, [len(axes.items)] * 2)
        amounts, axes = build.concat([late_axes.spread(side, axes, x.rank, 0) for side in sides], 0), None
    chosen = [normal_axis(axis, x.rank) for axis in known(axes or range(x.rank), "the axes")]
    numbers = list(pads) if amounts is None else build.elements(amounts)
    require(len(numbers) == 2 * len(chosen), "the pads need two numbers for each axis")
    fill = Const(value) if fill is None or fill.type.size == 0 else fill
    return pad_or_crop(
        x, dict(zip(chosen, zip(numbers, numbers[len(chosen) :], strict=False), strict=True)), kind, fill
    )


@translates("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.Broadcast()(x, shape.reshape(-1))


@translates("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return ops.Tile()(x, repeats)


_BLOCK_ORDERS: dict[str, Literal["dcr", "crd"]] = {"DCR": "dcr", "CRD": "crd"}


@translates("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ops.DepthToSpace(blocksize, option("mode", mode, _BLOCK_ORDERS))(x)


@translates("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    y = ops.SpaceToDepth(blocksize)(x)
    if option("mode", mode, _BLOCK_ORDERS) == "dcr":
        return y
    return y.reshape(0, blocksize**2, x.dim(1), -1).transpose((0, 2, 1, 3)).reshape(ops.Shape()(y))
