"""Ops that make tensors, or copy their elements into another arrangement."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops import views
from mnnconv.frontends.pytorch.ops.table import Ints, Sizes, aten, axis_of, broadcast_like, cast, shaped, translates
from mnnconv.frontends.pytorch.program import Meta
from mnnconv.frontends.pytorch.writes import write_through
from mnnconv.frontends.recipes.matrices import diagonals
from mnnconv.frontends.recipes.padding import pad_or_crop
from mnnconv.ir import F32, I32, Const, Type, Value, build, ops

_PAD_MODES: dict[str, ops.PadMode] = {
    "constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap",
}  # fmt: skip


@aten("clone _to_copy lift_fresh_copy alias_copy detach_copy")
@translates("prims.convert_element_type")
def clone(x: Value, *, result: Type) -> Value:
    return cast(x, result.dtype)


@aten("copy")
def copy(x: Value, *, src: Any) -> Value:
    y = cast(src, x.dtype)
    return broadcast_like(y.squeeze(*range(y.rank - x.rank)), x)


@aten("full")
def full(size: Sizes, *, fill_value: Any, result: Type) -> Value:
    return ops.Broadcast()(cast(fill_value, result.dtype), build.vector(*size))


@aten("full_like")
def full_like(x: Value, *, fill_value: Any, result: Type) -> Value:
    return full(x.dims(), fill_value=fill_value, result=result)


@aten("new_full")
def new_full(x: Value, *, size: Sizes, fill_value: Any, result: Type) -> Value:
    return full(size, fill_value=fill_value, result=result)


@aten("fill")
def fill(x: Value, *, value: Any) -> Value:
    return full_like(x, fill_value=value, result=x.type)


def _register_fills(name: str, number: int, ignores: Sequence[str] = ()) -> None:
    """Memory that PyTorch leaves as it finds it is zero here, however its strides lay it out."""
    aten(name, ignores)(lambda size, *, result: full(size, fill_value=number, result=result))
    aten(f"new_{name}", ignores)(lambda x, *, size, result: full(size, fill_value=number, result=result))
    aten(f"{name}_like")(lambda x, *, result: full_like(x, fill_value=number, result=result))


_register_fills("zeros", 0)
_register_fills("ones", 1)
_register_fills("empty", 0)
aten("zero")(lambda x: fill(x, value=0))


@aten("empty_strided empty_permuted", ignores=("stride", "physical_layout"))
def empty_strided(size: Sizes, *, result: Type) -> Value:
    return full(size, fill_value=0, result=result)


@aten("scalar_tensor")
def scalar_tensor(number: Any, *, result: Type) -> Value:
    return cast(number, result.dtype)


@aten("arange")
def arange(first: Any, *, end: Any = None, step: Any = 1, result: Type) -> Value:
    """PyTorch counts the elements in double precision."""
    bounds = (0, first, step) if end is None else (first, end, step)
    if not any(isinstance(n, Value) for n in bounds):
        (count,) = result.shape
        count = max(math.ceil((bounds[1] - bounds[0]) / step), 0) if count is None else count
        return iota(count, start=bounds[0], step=step, result=result)
    whole = all(n.dtype != F32 if isinstance(n, Value) else isinstance(n, int) for n in bounds)
    return ops.Range()(*(cast(n, I32 if whole else F32) for n in bounds))


@translates("prims.iota", ignores=("requires_grad",))
def iota(length: Any, *, start: Any, step: Any, result: Type) -> Value:
    steps = build.arange(length)
    if isinstance(steps, Const) and not isinstance(start, Value) and not isinstance(step, Value):
        return cast(steps.array.astype(type(start + step)) * step + start, result.dtype)
    return steps.astype(result.dtype) * cast(step, result.dtype) + cast(start, result.dtype)


@translates("prims.broadcast_in_dim")
def broadcast_in_dim(x: Value, *, shape: Sizes, broadcast_dimensions: Ints) -> Value:
    added = (axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return ops.Broadcast()(x.unsqueeze(*added), build.vector(*shape))


@aten("cat concat concatenate")
def cat(parts: Sequence[Value], *, dim: int = 0, result: Type) -> Value:
    """An empty vector may join tensors of any rank."""
    return build.concat([cast(x, result.dtype) for x in parts if x.rank == len(result.shape)], dim)


@aten("stack")
def stack(parts: Sequence[Value], *, dim: int = 0, result: Type) -> Value:
    return build.stack([cast(x, result.dtype) for x in parts], dim)


@aten("repeat")
def repeat(x: Value, *, repeats: Sizes) -> Value:
    return ops.Tile()(x.unsqueeze(*range(len(repeats) - x.rank)), build.vector(*repeats))


@aten("flip")
def flip(x: Value, *, dims: Ints) -> Value:
    for axis in dims if x.rank else ():
        x = x.slice(axis, step=-1)
    return x


@aten("roll")
def roll(x: Value, *, shifts: Sizes, dims: Ints = ()) -> Value:
    if not dims:
        return shaped(roll(x.reshape(-1), shifts=shifts, dims=[0]), x.dims())
    for shift, axis in zip(shifts, dims, strict=True):
        cut = -shift % (x.dim(axis) or 1)
        x = build.concat([x.slice(axis, cut), x.slice(axis, 0, cut)], axis)
    return x


@aten("pad")
def pad_(x: Value, *, pad: Sizes, mode: str = "constant", value: Any = None) -> Value:
    """The pairs run from the last axis backwards."""
    if mode not in _PAD_MODES:
        raise UnsupportedError(f"the mode {mode!r} is not supported")
    amounts = {axis_of(x, -1 - i): pair for i, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}
    return pad_or_crop(x, amounts, _PAD_MODES[mode], cast(value or 0, x.dtype))


def _padded(mode: str, x: Value, /, *, padding: Sizes) -> Value:
    return pad_(x, pad=padding, mode=mode)


aten("constant_pad_nd")(lambda x, *, pad, value=0: pad_(x, pad=pad, value=value))
aten("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_padded, "reflect"))
aten("replication_pad1d replication_pad2d replication_pad3d")(partial(_padded, "replicate"))


@aten("tril")
def tril(x: Value, *, diagonal: Any = 0) -> Value:
    return ops.Select()(ops.Binary("le")(diagonals(x), diagonal), x, 0)


@aten("triu")
def triu(x: Value, *, diagonal: Any = 0) -> Value:
    return ops.Select()(ops.Binary("ge")(diagonals(x), diagonal), x, 0)


@aten("pixel_shuffle")
def pixel_shuffle(x: Value, *, upscale_factor: int) -> Value:
    shuffle = ops.DepthToSpace(upscale_factor, "crd")
    if x.rank == 4:
        return shuffle(x)
    y = shuffle(x.reshape(-1, *x.dims()[-3:]))
    return shaped(y, [*x.dims()[:-3], *y.dims()[1:]])


@aten("resize")
def resize(x: Value, *, size: Sizes, meta: Meta) -> Value:
    """The elements that fit are kept, and new ones are zeros."""
    count = build.volume(size)
    flat = views.as_strided(x, size=[build.volume(x.dims())], stride=[1], meta=meta).slice(0, 0, count)
    return shaped(build.pad(flat, [(0, count - flat.dim(0))]), size)


def _scatter(view: Callable[..., Value], x: Value, src: Value, **attributes: Any) -> Value:
    return write_through(x, partial(view, **attributes), cast(src, x.dtype))


@aten("slice_scatter")
def slice_scatter(x: Value, *, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return _scatter(views.slice_, x, src, dim=dim, start=start, end=end, step=step)


@aten("select_scatter")
def select_scatter(x: Value, *, src: Value, dim: int, index: Any) -> Value:
    return _scatter(views.select, x, src, dim=dim, index=index)


@aten("diagonal_scatter")
def diagonal_scatter(x: Value, *, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return _scatter(views.diagonal, x, src, offset=offset, dim1=dim1, dim2=dim2)


@aten("as_strided_scatter")
def as_strided_scatter(
    x: Value, *, src: Value, size: Sizes, stride: Sizes, storage_offset: Any = None, meta: Meta
) -> Value:
    return _scatter(views.as_strided, x, src, size=size, stride=stride, storage_offset=storage_offset, meta=meta)
