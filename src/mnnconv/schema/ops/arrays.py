"""Tensor arrays, which stock's converter writes for TensorFlow's loops and ONNX's sequences. They are only read.

An array is one tensor with its elements along a new first axis, so they must have one shape. The ops take a handle,
which says nothing, and then their arguments, with the array among them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, I32, Op, Type, Value, as_value, build, normal_axis, ops
from mnnconv.schema import tables as t
from mnnconv.schema.rules import Rules, Site, integers

rules = Rules()


@dataclass(frozen=True)
class Unwritten(Op):
    """(size): an array whose elements have no type yet. The first write replaces it."""

    folds = False

    def infer(self, size: Value) -> Type:
        return Type(F32, (None,))

    def eval(self, size: np.ndarray) -> np.ndarray:
        return np.zeros(0, F32)


def started(array: Value, like: Value) -> Value:
    """If `array` is unwritten, zeros of its size with elements like those of the array `like`; unknown sizes are 0."""
    if not isinstance(array.op, Unwritten) or isinstance(like.op, Unwritten):
        return array
    return build.full([array.inputs[0], *(n or 0 for n in like.shape[1:])], 0, like.dtype)


def _length(array: Value) -> Value:
    return array.inputs[0] if isinstance(array.op, Unwritten) else as_value(array.dim(0))


def _written(array: Value) -> Value:
    if isinstance(array.op, Unwritten):
        raise UnsupportedError("reading a tensor array before anything is written to it")
    return array


def _fitted(array: Value, rows: Value, length: Value) -> Value:
    """`array` with at least `length` elements, and with the sizes of `rows` where its own were not yet known."""
    array = started(array, rows)
    pairs = zip(array.dims()[1:], rows.dims()[1:], strict=True)
    gaps = [as_value(new) * ops.Binary("eq")(old, 0).astype(I32) for old, new in pairs]
    gaps = [gap if n in (0, None) else as_value(0) for gap, n in zip(gaps, array.shape[1:], strict=True)]
    widths = [ops.Binary("max")(length - array.dim(0), 0), *gaps]
    return build.pad(array, [(0, 0 if width.items == (0,) else width) for width in widths])


@rules.raises("TensorArray")
def raise_array(site: Site, size: Value) -> list[Value]:
    site.gives = site.op.defaultDimentionFormat
    return [Unwritten()(size.reshape())] * 2


@rules.raises("TensorArraySize")
def raise_size(site: Site, handle: Value, array: Value) -> Value:
    return _length(array).unsqueeze(0)


@rules.raises("TensorArrayRead", "TensorArrayGather")
def raise_read(site: Site, handle: Value, index: Value, array: Value) -> Value:
    site.gives = site.tags[2]
    return build.take(_written(array), index.reshape() if site.op.type == "TensorArrayRead" else index)


@rules.raises("TensorArrayWrite", "TensorArrayScatter")
def raise_write(site: Site, handle: Value, index: Value, rows: Value, array: Value) -> Value:
    site.gives = site.tags[3]
    index, rows = index.reshape(-1, 1), rows.unsqueeze(0) if site.op.type == "TensorArrayWrite" else rows
    return ops.ScatterND()(_fitted(array, rows, build.reduce("max", index) + 1), index, rows)


@rules.raises("TensorArrayInsert")
def raise_insert(site: Site, handle: Value, index: Value, element: Value, array: Value) -> Value:
    site.gives = site.tags[3]
    rows, index = element.unsqueeze(0), index.reshape()
    array = _fitted(array, rows, as_value(0))
    return build.concat([array.slice(0, 0, index), rows, array.slice(0, index)], 0)


@rules.raises("TensorArrayErase")
def raise_erase(site: Site, handle: Value, index: Value, array: Value) -> Value:
    site.gives = site.tags[2]
    index = index.reshape() % _length(_written(array))
    return build.concat([array.slice(0, 0, index), array.slice(0, index + 1)], 0)


@rules.raises("TensorArraySplit")
def raise_split(site: Site, handle: Value, x: Value, lengths: Value, array: Value) -> Value:
    table = site.table(t.TensorArray)
    site.gives = site.tags[3]
    axis = normal_axis(table.axis, x.rank)
    sizes = {1} if table.identical_element_shapes else set(integers(lengths, "the lengths of a split"))
    if len(sizes) != 1:
        raise UnsupportedError("a tensor array with elements of different shapes")
    pieces = x.reshape(*x.dims()[:axis], -1, sizes.pop(), *x.dims()[axis + 1 :])
    array = pieces.transpose((axis, *(i for i in range(pieces.rank) if i != axis)))
    return array if table.keepdims else array.squeeze(axis + 1)


@rules.raises("TensorArrayConcat")
def raise_concat(site: Site, handle: Value, array: Value) -> Value:
    table = site.table(t.TensorArray)
    site.gives = site.tags[1]
    axis = normal_axis(table.axis, _written(array).rank - (not table.new_axis))
    y = array.transpose((*range(1, axis + 1), 0, *range(axis + 1, array.rank)))
    return y if table.new_axis else y.reshape(*y.dims()[:axis], -1, *y.dims()[axis + 2 :])
