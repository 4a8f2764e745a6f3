"""Ops that read shapes, make tensors, or rearrange them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import strided
from mnnconv.frontends.recipes.strided import entries
from mnnconv.frontends.tflite.storage import folded, transposed
from mnnconv.frontends.tflite.table import NO_ACTIVATION, activate, axis_of, known, translates
from mnnconv.ir import Const, Value, build, ops
from mnnconv.ir.types import require


# The output tensor's type says what `out_type` does.
@translates("SHAPE", ignores=("out_type",))
def shape_of(x: Value) -> Value:
    return ops.Shape()(x)


@translates("RANK")
def rank_of(x: Value) -> Value:
    return Const(x.rank)


@translates("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    """The input overrules the option, in which early files write a scalar's shape as [0]."""
    if shape is None or shape.rank != 1:
        shape = Const([] if tuple(new_shape) == (0,) else new_shape)
    return ops.Reshape(allow_zero=not all(shape.items))(x, shape)


@translates("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    if not squeeze_dims and not x.type.static:
        raise UnsupportedError("squeezing every axis of size 1 needs known sizes; fix the inputs' shapes")
    return x.squeeze(*set(squeeze_dims or [axis for axis, size in enumerate(x.shape) if size == 1]))


@translates("EXPAND_DIMS")
def expand_dims(x: Value, axis: Value) -> Value:
    return x.unsqueeze(axis_of(axis))


@translates("TRANSPOSE")
def transpose(x: Value, perm: Value) -> Value:
    return transposed(x, tuple(axis + x.rank if axis < 0 else axis for axis in known(perm, "an order of axes")))


@translates("CONCATENATION")
def concatenation(*parts: Value, axis: int = 0, fused_activation_function: int = NO_ACTIVATION) -> Value:
    return activate(
        build.concat([folded(x) if x.rank else x.unsqueeze(0) for x in parts], axis), fused_activation_function
    )


@translates("PACK")
def pack(*parts: Value, values_count: int, axis: int) -> Value:
    require(len(parts) == values_count, f"it has {len(parts)} inputs instead of {values_count}")
    return build.stack(parts, axis)


@translates("UNPACK")
def unpack(x: Value, *, num: int, axis: int, count: int) -> list[Value]:
    require(num == count and x.shape[axis] in (num, None), f"{x.type} does not unpack into {num} outputs")
    return [x.slice(axis, i, i + 1).squeeze(axis) for i in range(num)]


@translates("SPLIT")
def split(axis: Value, x: Value, *, num_splits: int, count: int) -> list[Value]:
    along = axis_of(axis)
    require(num_splits == count and (x.shape[along] or 0) % count == 0, f"{x.type} does not split into {num_splits}")
    return build.split(x, along, [x.dim(along) // count] * count)


@translates("SPLIT_V")
def split_v(x: Value, sizes: Value, axis: Value, *, num_splits: int, count: int) -> list[Value]:
    """One size may be -1, for what the others leave."""
    require(sizes.shape == (num_splits,) and num_splits == count, "it needs one size for each output")
    along, wanted = axis_of(axis), entries(sizes)
    rest = x.dim(along) - sum(wanted) - 1

    def settled(size: int | Value) -> int | Value:
        if isinstance(size, Value):
            return ops.Select()(ops.Binary("lt")(size, 0), rest, size)
        return rest if size < 0 else size

    return build.split(x, along, list(map(settled, wanted)))


translates("SLICE")(strided.slice_by_size)


@translates("STRIDED_SLICE")
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """With `offset`, `end` counts from `begin`. Unlike TensorFlow, LiteRT heeds `begin_mask` on an axis it drops."""
    if begin_mask & shrink_axis_mask:
        starts = enumerate(entries(begin))
        begin = build.vector(*(0 if (begin_mask & shrink_axis_mask) >> i & 1 else start for i, start in starts))
    return strided.strided_slice(
        x,
        begin,
        begin + end if offset else end,
        strides,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


@translates("REVERSE_V2")
def reverse(x: Value, axes: Value) -> Value:
    require((axes.type.size or 0) <= x.rank, "it reverses more axes than there are")
    for axis in known(axes, "axes that are"):
        x = x.slice(axis, step=-1)
    return x


def _widths(x: Value, paddings: Value) -> list[list[int | Value]]:
    require(paddings.shape == (x.rank, 2), "it needs two widths for each axis")
    flat = entries(paddings.reshape(-1))
    return [flat[2 * axis : 2 * axis + 2] for axis in range(x.rank)]


@translates("PAD", "PADV2")
def pad(x: Value, paddings: Value, fill: Value | None = None) -> Value:
    return build.pad(x, _widths(x, paddings), fill=0 if fill is None else folded(fill))


@translates("MIRROR_PAD")
def mirror_pad(x: Value, paddings: Value, *, mode: int = 0) -> Value:
    return build.pad(x, _widths(x, paddings), "symmetric" if mode else "reflect")


@translates("TILE")
def tile(x: Value, multiples: Value) -> Value:
    return ops.Tile()(x, multiples)


@translates("BROADCAST_TO")
def broadcast_to(x: Value, shape: Value) -> Value:
    return ops.Broadcast()(x, shape)


@translates("BROADCAST_ARGS")
def broadcast_args(a: Value, b: Value) -> Value:
    rank = max(len(a.items), len(b.items))
    a, b = (build.concat([build.full([rank - len(x.items)], 1, x.dtype), x], 0) for x in (a, b))
    return ops.Select()(ops.Binary("eq")(a, 1), b, a)


@translates("FILL")
def fill(shape: Value, value: Value) -> Value:
    return ops.Broadcast()(folded(value).reshape(), shape)


@translates("ZEROS_LIKE")
def zeros_like(x: Value) -> Value:
    return ops.Broadcast()(np.zeros((), x.dtype), ops.Shape()(x))


@translates("RANGE")
def arange(start: Value, limit: Value, step: Value) -> Value:
    return ops.Range()(start.reshape(), limit.reshape(), step.reshape())
