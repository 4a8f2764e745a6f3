"""Ops that make tensors, read their shapes, or rearrange them by a rule."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import lookups, strided
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.reachability import Step
from mnnconv.frontends.tensorflow.table import choose, number, numbers, translates
from mnnconv.ir import F32, I32, Const, Dims, Value, as_value, build, ops
from mnnconv.ir.types import require

_MIRRORS: dict[str, ops.PadMode] = {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}


@translates("Const", "HostConst", ignores=["dtype"])
def constant(*, value: np.ndarray) -> Value:
    require(isinstance(value, np.ndarray), "its value is not a tensor")
    return Const(value)


@translates("Fill", ignores=["index_type"])
def fill(shape: Value, value: Value) -> Value:
    return ops.Broadcast()(value.reshape(), _vector(shape))


def _vector(x: Value) -> Value:
    """Old graphs have scalars where a vector of one element is meant."""
    return x.unsqueeze(0) if x.rank == 0 else x


@translates("Empty", ignores=["init"])
def empty(shape: Value, *, dtype: str) -> Value:
    return fill(shape, Const(np.zeros((), dtype_of(dtype))))


@translates("ZerosLike")
def zeros_like(x: Value) -> Value:
    return ops.Broadcast()(np.zeros((), x.dtype), ops.Shape()(x))


@translates("OnesLike")
def ones_like(x: Value) -> Value:
    return ops.Broadcast()(np.ones((), x.dtype), ops.Shape()(x))


@translates("Range")
def arange(start: Value, limit: Value, delta: Value) -> Value:
    return ops.Range()(start.reshape(), limit.reshape(), delta.reshape())


@translates("LinSpace")
def linspace(start: Value, stop: Value, count: Value) -> Value:
    return start + build.arange(count, F32) * ((stop - start) / ops.Binary("max")(count - 1, 1).astype(F32))


@translates("Shape")
def shape_of(x: Value, *, out_type: str = "int32") -> Value:
    return ops.Shape()(x).astype(dtype_of(out_type))


@translates("ShapeN")
def shapes_of(*tensors: Value, out_type: str = "int32") -> list[Value]:
    return [shape_of(x, out_type=out_type) for x in tensors]


@translates("Size")
def size_of(x: Value, *, out_type: str = "int32") -> Value:
    return as_value(build.volume(x.dims())).astype(dtype_of(out_type))


@translates("Rank")
def rank_of(x: Value) -> Value:
    return Const(x.rank)


@translates("BroadcastArgs")
def broadcast_shapes(a: Value, b: Value) -> Value:
    rank = max(len(a.items), len(b.items))
    a, b = (build.vector(*[1] * (rank - len(x.items)), x) for x in (a, b))
    return ops.Select()(ops.Binary("eq")(a, 1), b, a)


@translates("EnsureShape")
def ensure_shape(x: Value, *, shape: Dims | None) -> Value:
    """The declared shape may fix sizes that inference left dynamic."""
    if shape is None:
        return x
    require(len(shape) == x.rank, f"{x.type} does not have rank {len(shape)}")
    if all(have is not None or want is None for have, want in zip(x.shape, shape, strict=True)):
        return x
    return x.reshape(*(have or want or 0 for have, want in zip(x.shape, shape, strict=True)))


@translates("Reshape")
def reshape(x: Value, shape: Value) -> Value:
    shape = _vector(shape)
    return ops.Reshape(allow_zero=any(size in (0, None) for size in shape.items))(x, shape)


@translates("Squeeze")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    if not squeeze_dims and not x.type.static:
        raise UnsupportedError("with no axes, its rank depends on sizes that are not known; fix them with --inputShape")
    return x.squeeze(*(squeeze_dims or [axis for axis, size in enumerate(x.shape) if size == 1]))


@translates("ExpandDims")
def expand_dims(x: Value, axis: Value) -> Value:
    return x.unsqueeze(number(axis, "the axis"))


@translates("Transpose", "ConjugateTranspose")
def transpose(x: Value, perm: Value) -> Value:
    return x.transpose(numbers(perm, "the permutation"))


@translates("BroadcastTo")
def broadcast_to(x: Value, shape: Value) -> Value:
    return ops.Broadcast()(x, shape)


@translates("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return ops.Tile()(x, repeats)


@translates("ConcatV2")
def concat(*inputs: Value) -> Value:
    *parts, axis = inputs
    return build.concat([_vector(x) for x in parts], number(axis, "the axis"))


@translates("Concat")
def concat_axis_first(axis: Value, *parts: Value) -> Value:
    return concat(*parts, axis)


@translates("ParallelConcat", ignores=["shape"])
def parallel_concat(*parts: Value) -> Value:
    return build.concat(parts, 0)


@translates("Pack")
def pack(*parts: Value, axis: int = 0) -> Value:
    return build.stack(parts, axis)


@translates("Unpack")
def unpack(x: Value, *, num: int, axis: int = 0, step: Step) -> dict[int, Value]:
    require(x.shape[axis] in (None, num), f"cannot unpack {x.type} into {num} along axis {axis}")
    return {i: x.slice(axis, i, i + 1).squeeze(axis) for i in sorted(step.wanted) if i < num}


@translates("Split")
def split(axis: Value, x: Value, *, num_split: int, step: Step) -> dict[int, Value]:
    along = number(axis, "the axis")
    require(num_split > 0 and (x.shape[along] or 0) % num_split == 0, f"cannot split {x.type} into {num_split}")
    size = x.dim(along) // num_split
    return {i: x.slice(along, size * i, size * (i + 1)) for i in sorted(step.wanted) if i < num_split}


@translates("SplitV", ignores=["num_split"])
def split_by_sizes(x: Value, sizes: Value, axis: Value) -> list[Value]:
    """A size of -1 takes what the others leave."""
    along = number(axis, "the axis")
    rest = x.dim(along) - build.reduce("sum", ops.Binary("max")(sizes, 0))
    return build.split(x, along, strided.entries(ops.Select()(ops.Binary("lt")(sizes, 0), rest, sizes)))


translates("Slice")(strided.slice_by_size)
translates("StridedSlice")(strided.strided_slice)


@translates("TensorStridedSliceUpdate")
def update_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    value: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """Slices a tensor of flat positions in the same way, and scatters the update to those positions."""
    places = strided.strided_slice(
        build.arange(build.volume(x.dims())).reshape(ops.Shape()(x)),
        begin,
        end,
        strides,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
    updates = ops.Broadcast()(value, ops.Shape()(places)).reshape(-1)
    return ops.ScatterND()(x.reshape(-1), places.reshape(-1, 1), updates).reshape(ops.Shape()(x))


def pad_widths(x: Value, paddings: Value) -> list[list[int | Value]]:
    require(paddings.shape == (x.rank, 2), f"paddings {paddings.type} do not fit {x.type}")
    widths = strided.entries(paddings.reshape(2 * x.rank)) if x.rank else []
    return [widths[2 * axis : 2 * axis + 2] for axis in range(x.rank)]


@translates("Pad", "PadV2")
def pad(x: Value, paddings: Value, value: Value | None = None) -> Value:
    return build.pad(x, pad_widths(x, paddings), fill=value or 0)


@translates("MirrorPad")
def mirror_pad(x: Value, paddings: Value, *, mode: str) -> Value:
    return build.pad(x, pad_widths(x, paddings), choose(_MIRRORS, mode, "mode"))


def _flipped(x: Value, axes: Sequence[int]) -> Value:
    require(len(axes) <= x.rank, "it reverses more axes than there are")
    return functools.reduce(lambda y, axis: y.slice(axis, step=-1), axes, x)


@translates("ReverseV2")
def reverse(x: Value, axes: Value) -> Value:
    return _flipped(x, numbers(axes, "the axes"))


@translates("Reverse")
def reverse_by_flags(x: Value, flags: Value) -> Value:
    return _flipped(x, [axis for axis, flag in enumerate(numbers(flags, "the axes")) if flag])


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Value:
    return lookups.reverse_sequence(x, lengths, seq_axis=seq_dim, batch_axis=batch_dim)


@translates("Roll")
def roll(x: Value, shifts: Value, axes: Value) -> Value:
    shift: Any
    for shift, axis in zip(strided.entries(_vector(shifts).astype(I32)), numbers(axes, "the axes"), strict=True):
        cut = -shift % x.dim(axis)
        x = build.concat([x.slice(axis, cut), x.slice(axis, 0, cut)], axis)
    return x
