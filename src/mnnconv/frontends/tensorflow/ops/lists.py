"""TF 2's tensor lists and TF 1's tensor arrays, as tensors with one row for each item."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes.strided import entries
from mnnconv.frontends.registry import Registry
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.reachability import Step
from mnnconv.frontends.tensorflow.table import RESTATED, Symbolic, translates
from mnnconv.ir import I32, I64, Const, Dims, Value, as_value, build, ops

on_lists = Registry(ignores=(*RESTATED, "dtype", "element_dtype", "element_shape", "element_shape_except0"))


def same(a: Value, b: Value, depth: int = 6) -> bool:
    """Whether two sizes are plainly equal. TensorFlow repeats its arithmetic on a shape wherever it needs it."""
    if isinstance(a, Const) and isinstance(b, Const):
        return a.array.size <= 32 and np.array_equal(a.array, b.array)
    alike = depth > 0 and a.op is not None and a.op == b.op and (a.index, len(a.inputs)) == (b.index, len(b.inputs))
    return a is b or (alike and all(same(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs, strict=True)))


@dataclass(frozen=True)
class TensorList(Symbolic):
    """Either `rows` holds every item, or `items` holds those written so far at known positions. The rest are zeros.

    A list that a loop fills for the sake of concatenating it has only the result of that, `joined`.
    """

    ops = on_lists
    what = "a tensor list"

    dtype: np.dtype
    length: Value
    item_dims: tuple[int | Value, ...] | None = None
    grows: bool = False
    items: Mapping[int, Value] = field(default_factory=dict)
    rows: Value | None = None
    joined: Value | None = None

    @property
    def blank(self) -> bool:
        return self.rows is None and self.joined is None and not self.items

    def dense(self) -> Value:
        if self.rows is not None:
            return self.rows
        if self.joined is not None or _differ(*self.items.values()):
            raise UnsupportedError("a tensor list whose items differ in shape can only be concatenated")
        if self.items:
            zeros = build.full(next(iter(self.items.values())).dims(), 0, self.dtype)
            return build.stack([self.items.get(i, zeros) for i in range(self.length.items[0])], 0)
        if self.item_dims is None:
            raise UnsupportedError("a tensor list that is read before the shape of its items is known")
        return build.full([self.length, *self.item_dims], 0, self.dtype)

    def shaped(self, dims: Any) -> TensorList:
        """A blank list takes the shape of its items from the first op that gives one."""
        return replace(self, item_dims=tuple(dims)) if self.blank and dims is not None else self

    def holding(self, rows: Value, length: Value | None = None) -> TensorList:
        return TensorList(rows.dtype, length or as_value(rows.dim(0)), grows=self.grows, rows=rows)

    def starting_with(self, rows: Value, count: Value) -> TensorList:
        """This blank list with its first `count` items written."""
        if same(count, self.length) or self.length.items == (0,):
            return self.holding(rows, count)
        return self.holding(_padded(rows, self.length - count))

    def reaching(self, length: Value) -> TensorList:
        """This list, padded with zeros to at least that length."""
        longer = ops.Binary("max")(self.length, length)
        if self.rows is None and (self.blank or isinstance(longer, Const)):
            return replace(self, length=longer)
        return self.holding(_padded(self.dense(), length - self.length), longer)


def _padded(rows: Value, count: Value) -> Value:
    zeros = build.full([ops.Binary("max")(count, 0), *rows.dims()[1:]], 0, rows.dtype)
    return build.concat([rows, zeros], 0)


def _differ(*items: Value) -> bool:
    sizes = zip(*(x.shape for x in items), strict=False)
    return len({x.rank for x in items}) > 1 or any(len(set(axis) - {None}) > 1 for axis in sizes)


def _dims(shape: Value) -> tuple[int | Value, ...] | None:
    """The sizes in an `element_shape`, unless it leaves any open with -1."""
    if shape.rank != 1 or shape.shape[0] is None or -1 in shape.items:
        return None
    return tuple(size if isinstance(size, int) else ops.Binary("max")(size, 0) for size in entries(shape))


def _count_of_range(indices: Value) -> Value | None:
    """n, if `indices` is 0, 1, ..., n - 1."""
    if isinstance(indices, Const):
        return Const(indices.array.size) if np.array_equal(indices.array, np.arange(indices.array.size)) else None
    counts = isinstance(indices.op, ops.Range) and (indices.inputs[0].items, indices.inputs[2].items) == ((0,), (1,))
    return indices.inputs[1] if counts else None


@translates("TensorListReserve")
def reserve(element_shape: Value, length: Value, *, element_dtype: str) -> TensorList:
    return TensorList(dtype_of(element_dtype), length.astype(I32).reshape(), _dims(element_shape))


@translates("EmptyTensorList")
def empty(element_shape: Value, capacity: Value, *, element_dtype: str) -> TensorList:
    return reserve(element_shape, Const(0), element_dtype=element_dtype)


@translates("TensorListFromTensor", ignores=["element_dtype"])
def from_tensor(x: Value, element_shape: Value) -> TensorList:
    return TensorList(x.dtype, as_value(x.dim(0)), rows=x)


@translates("TensorListScatter", "TensorListScatterV2", ignores=["element_dtype"])
def from_scattered(x: Value, indices: Value, element_shape: Value, length: Value | None = None) -> TensorList:
    return scatter(TensorList(x.dtype, Const(0) if length is None else ops.Binary("max")(length, 0)), x, indices)


@translates("TensorListSplit", ignores=["element_dtype"])
def from_pieces(x: Value, element_shape: Value | None, lengths: Value) -> TensorList:
    pieces = build.split(x, 0, entries(lengths))
    return TensorList(x.dtype, Const(len(pieces)), items=dict(enumerate(pieces)))


@on_lists("TensorListLength")
def length_of(source: TensorList) -> Value:
    return source.length


@on_lists("TensorListGetItem")
def get(source: TensorList, index: Value, element_shape: Value | None = None) -> Value:
    index = index.reshape()
    if index.items[0] in source.items:
        return source.items[index.items[0]]
    return ops.Gather(0, negative=False)(_rows(source, element_shape), index)


def _rows(source: TensorList, element_shape: Value | None) -> Value:
    return (source.shaped(_dims(element_shape)) if source.blank and element_shape else source).dense()


@on_lists("TensorListSetItem")
def put(target: TensorList, index: Value, item: Value, *, resize_if_index_out_of_bounds: bool = False) -> TensorList:
    index, target = index.reshape(), target.shaped(item.dims())
    if resize_if_index_out_of_bounds or target.grows:
        target = target.reaching(index + 1)
    if target.rows is None and target.joined is None and isinstance(index, Const) and isinstance(target.length, Const):
        return replace(target, items={**target.items, index.items[0]: item})
    return _written(target, index.reshape(1), item.unsqueeze(0))


def _written(target: TensorList, indices: Value, items: Value) -> TensorList:
    rows = target.dense()
    if rows.rank != items.rank or any(
        len({a, b} - {None}) > 1 for a, b in zip(rows.shape[1:], items.shape[1:], strict=True)
    ):
        raise UnsupportedError("a tensor list whose items differ in shape can only be concatenated")
    return target.holding(ops.ScatterND()(rows, indices.unsqueeze(1), items), target.length)


@on_lists("TensorListPushBack")
def push(target: TensorList, item: Value) -> TensorList:
    if target.rows is None and isinstance(target.length, Const):
        return put(target, target.length, item, resize_if_index_out_of_bounds=True)
    return target.holding(build.concat([target.shaped(item.dims()).dense(), item.unsqueeze(0)], 0))


@on_lists("TensorListPopBack")
def pop(source: TensorList, element_shape: Value) -> tuple[TensorList, Value]:
    rows = _rows(source, element_shape)
    return source.holding(rows.slice(0, 0, -1)), rows.slice(0, -1).squeeze(0)


@on_lists("TensorListStack", ignores=["num_elements"])
def stack(source: TensorList, element_shape: Value) -> Value:
    return _rows(source, element_shape)


@on_lists("TensorListGather")
def gather(source: TensorList, indices: Value, element_shape: Value | None = None) -> Value:
    rows, count = _rows(source, element_shape), _count_of_range(indices)
    if count is None:
        return ops.Gather(0, negative=False)(rows, indices)
    return rows if same(count, source.length) else rows.slice(0, 0, count)


@on_lists("TensorListScatterIntoExistingList")
def scatter(target: TensorList, x: Value, indices: Value) -> TensorList:
    count = _count_of_range(indices)
    if target.blank and count is not None:
        return target.starting_with(x, count)
    return _written(target.shaped(x.dims()[1:]).reaching(build.reduce("max", indices) + 1), indices, x)


@on_lists("TensorListResize")
def resize(source: TensorList, length: Value) -> TensorList:
    if source.blank:
        return replace(source, length=length)
    return source.holding(source.reaching(length).dense().slice(0, 0, length), length)


@on_lists("TensorListConcat", "TensorListConcatV2")
def concatenate(source: TensorList, *hints: Value, step: Step) -> list[Value]:
    """The items joined along their first axis, and the length of each."""
    if source.joined is not None:
        return [source.joined]
    if source.items and len(source.items) == source.length.items[0]:
        items = [item for _, item in sorted(source.items.items())]
        return [build.concat(items, 0), build.vector(*(item.dim(0) for item in items)).astype(I64)]
    rows = source.dense()
    count, each, *rest = rows.dims()
    joined = ops.Reshape(allow_zero=True)(rows, build.vector(count * each, *rest))
    return [joined, ops.Broadcast()(as_value(each), build.vector(count)).astype(I64)] if 1 in step.wanted else [joined]


# A tensor array is a handle and a "flow" that orders the ops on it. Here the flow is the list; the handle is not read.


@translates("TensorArrayV3", ignores=["clear_after_read", "identical_element_shapes", "tensor_array_name"])
def new_array(
    size: Value, *, dtype: str, element_shape: Dims | None = None, dynamic_size: bool = False
) -> tuple[TensorList, TensorList]:
    dims: Any = None if element_shape is None or None in element_shape else element_shape
    array = TensorList(dtype_of(dtype), size.reshape(), dims, dynamic_size)
    return array, array


@on_lists("TensorArrayReadV3")
def read_array(handle: None, index: Value, flow: TensorList) -> Value:
    return get(flow, index)


@on_lists("TensorArrayWriteV3")
def write_array(handle: None, index: Value, item: Value, flow: TensorList) -> TensorList:
    return put(flow, index, item)


@on_lists("TensorArrayGatherV3")
def gather_array(handle: None, indices: Value, flow: TensorList) -> Value:
    return gather(flow, indices)


@on_lists("TensorArrayScatterV3")
def scatter_array(handle: None, indices: Value, x: Value, flow: TensorList) -> TensorList:
    return scatter(flow, x, indices)


@on_lists("TensorArraySplitV3")
def split_array(handle: None, x: Value, lengths: Value, flow: TensorList) -> TensorList:
    return replace(from_pieces(x, None, lengths), grows=flow.grows)


@on_lists("TensorArrayConcatV3")
def concatenate_array(handle: None, flow: TensorList, *, step: Step) -> list[Value]:
    return concatenate(flow, step=step)


@on_lists("TensorArraySizeV3")
def size_of_array(handle: None, flow: TensorList) -> Value:
    return flow.length
