"""Ops whose results share memory with their argument, so that a write to one shows in the other."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.numbers import memory_order
from mnnconv.frontends.pytorch.ops.table import Ints, Sizes, aten_view, axes_of, axis_of, cast, fixed, saturated, shaped
from mnnconv.frontends.pytorch.program import Meta, hints
from mnnconv.frontends.recipes import fourier
from mnnconv.frontends.recipes.axes import along
from mnnconv.ir import I32, Type, Value, build, normal_axis, ops


def _fits_strides(source: Meta, result: Meta, _: object) -> bool:
    """Whether a reshape needs no copy: it may merge only axes that follow each other in memory."""
    axes = [(n, stride) for n, stride in zip(hints(source.sizes), hints(source.strides), strict=True) if n != 1]
    sizes = hints(result.sizes)
    boundaries = {math.prod(sizes[i:]) for i in range(len(sizes))}
    gaps = [i for i in range(1, len(axes)) if axes[i - 1][1] != math.prod(axes[i])]
    return all(math.prod(n for n, _ in axes[i:]) in boundaries for i in gaps)


def _changes_nothing(source: Meta, result: Meta, attributes: Mapping[str, Any]) -> bool:
    return source == result and not attributes.get("copy")


@aten_view("alias detach lift_fresh requires_grad resolve_conj resolve_neg positive", ignores=("requires_grad",))
def alias(x: Value) -> Value:
    return x


@aten_view("to type_as contiguous", ignores=("copy", "other"), shares=_changes_nothing)
def to(x: Value, *, result: Type) -> Value:
    return cast(x, result.dtype)


def _reshaped(x: Value, sizes: Sizes, result: Type) -> Value:
    """The recorded sizes say more than a -1 does."""
    return shaped(x, [wanted if known is None else known for wanted, known in zip(sizes, result.shape, strict=True)])


@aten_view("view _unsafe_view")
def view(x: Value, *, size: Sizes, result: Type) -> Value:
    return _reshaped(x, size, result)


@aten_view("reshape", shares=_fits_strides)
def reshape(x: Value, *, shape: Sizes, result: Type) -> Value:
    return _reshaped(x, shape, result)


@aten_view("view_as reshape_as", shares=_fits_strides)
def reshape_as(x: Value, *, other: Value, result: Type) -> Value:
    return _reshaped(x, other.dims(), result)


@aten_view("flatten ravel", shares=_fits_strides)
def flatten(x: Value, *, start_dim: int = 0, end_dim: int = -1, result: Type) -> Value:
    first, last, sizes = axis_of(x, start_dim), axis_of(x, end_dim) + 1, x.dims()
    return _reshaped(x, [*sizes[:first], build.volume(sizes[first:last]), *sizes[last:]], result)


@aten_view("unflatten")
def unflatten(x: Value, *, dim: int, sizes: Sizes, result: Type) -> Value:
    axis = axis_of(x, dim)
    inner = [x.dim(axis) // build.volume(m for m in sizes if m != -1) if n == -1 else n for n in sizes]
    return _reshaped(x, [*x.dims()[:axis], *inner, *x.dims()[axis + 1 :]], result)


@aten_view("squeeze")
def squeeze(x: Value, *, dim: Ints | int | None = None, meta: Meta) -> Value:
    """Export takes a dynamic size not to be 1."""
    return x if dim == [] else x.squeeze(*(axis for axis in axes_of(x, dim) if meta.sizes[axis] == 1))


@aten_view("unsqueeze")
def unsqueeze(x: Value, *, dim: int) -> Value:
    return x.unsqueeze(dim)


@aten_view("permute")
def permute(x: Value, *, dims: Ints) -> Value:
    return x.transpose(dims)


@aten_view("transpose")
def transpose(x: Value, *, dim0: int, dim1: int) -> Value:
    a, b = axis_of(x, dim0), axis_of(x, dim1)
    return x.transpose([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@aten_view("movedim")
def move_axes(x: Value, *, source: Ints | int, destination: Ints | int) -> Value:
    old, new = ([axis_of(x, a) for a in ([axes] if isinstance(axes, int) else axes)] for axes in (source, destination))
    moved, others = dict(zip(new, old, strict=True)), (axis for axis in range(x.rank) if axis not in old)
    return x.transpose([moved[axis] if axis in moved else next(others) for axis in range(x.rank)])


@aten_view("t numpy_T")
def reversed_axes(x: Value) -> Value:
    return x.transpose(range(x.rank)[::-1])


@aten_view("mT")
def transposed_matrices(x: Value) -> Value:
    return transpose(x, dim0=-2, dim1=-1)


@aten_view("expand broadcast_to", ignores=("implicit",))
def expand(x: Value, *, size: Sizes, meta: Meta) -> Value:
    """Only an axis that is new or was recorded as 1 can grow."""
    recorded = [1] * (len(size) - x.rank) + list(meta.sizes)
    wanted = [n if had == 1 and n != -1 else 1 for n, had in zip(size, recorded, strict=True)]
    return ops.Broadcast()(x, build.vector(*wanted))


@aten_view("expand_as")
def expand_as(x: Value, *, other: Value, meta: Meta) -> Value:
    return expand(x, size=other.dims(), meta=meta)


@aten_view("slice")
def slice_(x: Value, *, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return x.slice(dim, saturated(start), saturated(end), saturated(fixed(step, "the step of a slice")))


@aten_view("narrow")
def narrow(x: Value, *, dim: int, start: Any, length: Any) -> Value:
    if isinstance(start, Value):
        start = start.reshape().astype(I32)
        start = ops.Select()(ops.Binary("lt")(start, 0), start + x.dim(dim), start)
    elif start < 0:
        start = x.dim(dim) + start
    return x.slice(dim, start, start + length)


@aten_view("select")
def select(x: Value, *, dim: int, index: Any) -> Value:
    return build.take(x, index, dim)


@aten_view("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(x: Value, *, split_sizes: Sizes, dim: int = 0) -> list[Value]:
    return build.split(x, dim, split_sizes)


@aten_view("split unsafe_split")
def split(x: Value, *, split_size: Any, dim: int = 0, outputs: int) -> list[Value]:
    return build.split(x, dim, split_size if isinstance(split_size, list) else [split_size] * outputs)


@aten_view("chunk unsafe_chunk")
def chunk(x: Value, *, chunks: int, dim: int = 0, outputs: int) -> list[Value]:
    return build.split(x, dim, [(x.dim(dim) + (chunks - 1)) // chunks] * outputs)


@aten_view("unbind")
def unbind(x: Value, *, dim: int = 0, outputs: int) -> list[Value]:
    return [select(x, dim=dim, index=i) for i in range(outputs)]


def _moved_last(x: Value, *axes: int) -> Value:
    return x.transpose([*(axis for axis in range(x.rank) if axis not in axes), *axes])


@aten_view("diagonal")
def diagonal(x: Value, *, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    y = _moved_last(x, normal_axis(dim1, x.rank), normal_axis(dim2, x.rank))
    y = y.slice(-2, max(-offset, 0)).slice(-1, max(offset, 0))
    *batch, rows, columns = y.dims()
    cells = build.arange(ops.Binary("min")(rows, columns)) * (columns + 1)
    return ops.Gather(len(batch), negative=False)(shaped(y, [*batch, rows * columns]), cells)


@aten_view("unfold")
def unfold(x: Value, *, dimension: int, size: Any, step: Any) -> Value:
    axis = normal_axis(dimension, x.rank)
    return _moved_last(fourier.frames(x, axis, size, step), axis + 1)


@aten_view("as_strided")
def as_strided(x: Value, *, size: Sizes, stride: Sizes, storage_offset: Any = None, meta: Meta) -> Value:
    """A gather from the elements as they lie in memory."""
    order = memory_order(meta)
    if order is None or not (storage_offset is None or isinstance(meta.offset, int)):
        raise UnsupportedError("strides into a tensor that has gaps are not supported; call contiguous() on it first")
    cells = cast(0 if storage_offset is None else storage_offset - meta.offset, I32)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        cells = cells + along(build.arange(count) * step, axis, len(size))
    return ops.Gather(0, negative=False)(x.transpose(order).reshape(-1), cells)
