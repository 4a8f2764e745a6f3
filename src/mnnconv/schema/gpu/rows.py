"""Ops along an axis, which the image backends compute rightly only for some ranks and axes."""

from __future__ import annotations

from dataclasses import replace

from mnnconv.ir import Value, build, ops
from mnnconv.ir.types import product
from mnnconv.schema.gpu.pieces import whole_of
from mnnconv.schema.idioms import again, same, sizes_of, unreshaped, wanted_sizes, with_shape
from mnnconv.schema.reshapes import as_rows

#: An image has four axes. The last one also holds all further axes of its tensor.
IMAGE_RANK = 4
_WIDTH = IMAGE_RANK - 1


def _reshaped_result(y: Value, kind: type) -> Value | None:
    """The result of an op of that kind, if `y` is a reshape of one."""
    return y.inputs[0] if isinstance(y.op, ops.Reshape) and type(y.inputs[0].op) is kind else None


def _earlier_shapes(result: Value) -> list[Value]:
    """The tensors that an op's first input is a reshape of."""
    return unreshaped(result.inputs[0])[1:]


def layer_norm_of_rows(y: Value) -> Value | None:
    """OpenCL with images cannot start at the batch or within the width, and misreads a scale by channel."""
    if not isinstance(op := y.op, ops.LayerNorm):
        return None
    x, *affine = y.inputs
    first_right_axis = 2 if affine else 1
    if first_right_axis <= op.axis <= _WIDTH:
        return None
    dims = x.dims()
    rows = as_rows(x, op.axis, build.volume(dims[op.axis :])).unsqueeze(0, 1)
    return with_shape(replace(op, axis=_WIDTH)(rows, *(v.reshape(-1) for v in affine)), *dims)


def plain_layer_norm(y: Value) -> Value | None:
    result = _reshaped_result(y, ops.LayerNorm)
    if result is None or result.rank != IMAGE_RANK or getattr(result.op, "axis", None) != _WIDTH:
        return None
    length = result.shape[_WIDTH]
    for x in _earlier_shapes(result):
        axis = next((axis for axis in range(x.rank) if product(x.shape[axis:]) == length), None)
        if length and axis is not None and wanted_sizes(y) == sizes_of(x):
            return again(result, x, *(v.reshape(*x.dims()[axis:]) for v in result.inputs[1:]), axis=axis)
    return None


def reduction_in_place(y: Value) -> Value | None:
    """OpenCL with images reduces one whole axis of the image, and leaves the others where they are.

    Over several axes, stock itself reshapes the tensor first.
    """
    if type(op := y.op) is not ops.Reduce or len(op.axes) != 1:
        return None
    (x,), (axis,) = y.inputs, op.axes
    within_width = x.rank > IMAGE_RANK and axis >= _WIDTH
    if not op.keepdims:
        moves_axes = x.rank > 2 and axis < x.rank - 1
        return replace(op, keepdims=True)(x).squeeze(axis) if moves_axes or within_width else None
    if not within_width:
        return None
    before, length, after = x.dims()[:axis], x.dim(axis), x.dims()[axis + 1 :]
    reduced = replace(op, axes=(1,))(as_rows(x, axis, length, build.volume(after)))
    return with_shape(reduced, *before, 1, *after)


def plain_reduction(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Squeeze((0,)), inputs=[Value(op=ops.Unsqueeze((0,)), inputs=[x])]):
            return x  # a product of integers, which is written as a reduction
        case Value(op=ops.Squeeze((axis,)), inputs=[Value(op=ops.Reduce(_, axes, True), inputs=[x]) as result]):
            return again(result, x, keepdims=False) if axes == (axis,) else None
        case Value(op=ops.Reshape(), inputs=[Value(op=ops.Reduce(_, (1,), True), inputs=[rows]) as result, _]):
            if rows.rank != 3 or None in rows.shape[1:]:
                return None
            for x in _earlier_shapes(result):
                for axis in range(_WIDTH, x.rank):
                    sizes = sizes_of(x)
                    same_rows = (x.shape[axis], product(x.shape[axis + 1 :])) == rows.shape[1:]
                    if same_rows and wanted_sizes(y) == [*sizes[:axis], 1, *sizes[axis + 1 :]]:
                        return again(result, x, axes=(axis,))
    return None


def softmax_of_rows(y: Value) -> Value | None:
    """OpenCL with images takes the first axis of the width for the whole width. It leaves later axes to the CPU."""
    if type(op := y.op) is not ops.Softmax or y.rank <= IMAGE_RANK or op.axis != _WIDTH:
        return None
    (x,) = y.inputs
    rows = as_rows(x, op.axis, x.dim(op.axis), build.volume(x.dims()[op.axis + 1 :]))
    return with_shape(replace(op, axis=1)(rows), *x.dims())


def plain_top_k(y: Value) -> Value | None:
    """The lowering of TopK makes a matrix of its input where Vulkan's image kernel needs one."""
    result = _reshaped_result(y, ops.TopK)
    if result is None or result.rank != 2 or getattr(result.op, "axis", None) != 1:
        return None
    rows, k = result.inputs
    for x in _earlier_shapes(result):
        same_rows = rows.shape[1] is not None and x.shape[-1:] == rows.shape[1:]
        if same_rows and wanted_sizes(y) == [*sizes_of(x)[:-1], *k.items]:
            return again(result, x, k, axis=x.rank - 1)
    return None


def plain_sorted_rows(y: Value) -> Value | None:
    """One TopK, for one of each row."""
    first = y.inputs[0]
    if y.op != ops.Concat(0) or not isinstance(first.op, ops.TopK) or first.op.axis == 0:
        return None
    k = first.inputs[1]
    if any((row.op, row.index) != (first.op, first.index) or not same(row.inputs[1], k) for row in y.inputs):
        return None
    x = whole_of([row.inputs[0] for row in y.inputs], 0)
    return x and again(first, x, k)
