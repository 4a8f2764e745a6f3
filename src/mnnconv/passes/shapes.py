"""Rules that shorten chains of casts, reshapes and transposes, and fold shape arithmetic. None touches a weight."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mnnconv.ir import BOOL, F32, I32, I64, INT_MAX, Const, LateConst, Node, Value, ops, sizes
from mnnconv.ir.symbolic import same
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES, moves_data


@rule(ops.Cast)
def merge_casts(node: Node) -> Value | None:
    """A cast that loses nothing makes no difference to the next one."""
    match node.inputs[0]:
        case Value(op=ops.Cast(middle), inputs=[x]) if np.can_cast(x.dtype, middle):
            wanted = node.output.dtype
            if middle != F32 or wanted == BOOL or np.can_cast(x.dtype, wanted):
                return x.astype(wanted)
    return None


def _narrow(x: Value) -> Value | None:
    """The int32 value that an int64 one was widened from."""
    match x:
        case Value(op=ops.Cast(), inputs=[source]) if (source.dtype, x.dtype) == (I32, I64):
            return source
        case Const(array) if x.dtype == I64 and sizes.items(x) and -INT_MAX <= array.min() <= array.max() <= INT_MAX:
            return x.astype(I32)
    return None


@rule(ops.Gather, ops.Slice, ops.Concat, ops.Broadcast, ops.Tile, *RESHAPES)
def keep_shapes_int32(node: Node) -> Value | None:
    """Sizes that were cast from int32 to int64 are moved, and passed as parameters, in int32."""
    if not any(isinstance(x.op, ops.Cast) and _narrow(x) for x in node.inputs):
        return None
    data = node.inputs[node.op.data]
    parameters = node.inputs[len(data) :]
    narrow = [y for x in data if x.rank <= 1 and (y := _narrow(x))]
    if len(narrow) == len(data):
        return node.op(*narrow, *parameters).astype(I64)
    if any(x.node and _narrow(x) for x in parameters):
        return node.op(*data, *(_narrow(x) or x for x in parameters))
    return None


@rule(ops.Shape, ops.Gather, ops.Slice, ops.Concat, ops.Binary, ops.Reduce)
def fold_known_sizes(node: Node) -> Value | None:
    y = node.output
    items = sizes.items(y)
    if items and all(isinstance(n, int) for n in items):
        return Const(np.array(items, y.dtype).reshape(y.type.sizes))
    return None


@rule(ops.Gather)
def read_size_earlier(node: Node) -> Value | None:
    """A size that a copying op keeps is read from its input, so that the op need not run only for its shape."""
    match node.inputs[0], sizes.items(node.output):
        case Value(op=ops.Shape(), inputs=[x]), [size] if x.op and x.op.copies and node.output.rank == 0:
            source = x.inputs[0]
            if isinstance(size, sizes.Unknown) and size in sizes.dims(source):
                return source.dim(sizes.dims(source).index(size))
    return None


@rule(*RESHAPES)
def merge_reshapes(node: Node) -> Value | None:
    x, wanted = node.inputs[0], sizes.dims(node.output)
    if same(sizes.dims(x), wanted):
        return x
    return sizes.reshaped(x.inputs[0], wanted) if isinstance(x.op, RESHAPES) else None


@rule(ops.Reshape)
def fix_reshape_target(node: Node) -> Value | None:
    """A target computed from the input's own shape becomes a constant with 0 and -1."""
    x, shape = node.inputs
    return None if isinstance(shape, Const | LateConst) else sizes.reshaped(x, sizes.dims(node.output))


@rule(*RESHAPES)
def keep_reduced_axes(node: Node) -> Value | None:
    """A reshape that puts back the axes that a reduction dropped is its `keepdims`."""
    match node.inputs[0]:
        case Value(op=ops.Reduce(keepdims=False) as reduce, inputs=[x]):
            kept = replace(reduce, keepdims=True)(x)
            if node.inputs[0].uses == 1 and sizes.dims(kept) == sizes.dims(node.output):
                return kept
    return None


@rule(ops.Transpose)
def merge_transposes(node: Node) -> Value | None:
    match node.output:
        case Value(op=ops.Transpose(second), inputs=[Value(op=ops.Transpose(first), inputs=[x])]):
            perm = tuple(first[axis] for axis in second)
            if node.inputs[0].uses == 1 or moves_data(node.inputs[0], second) or not moves_data(x, perm):
                return x.transpose(perm)
    return None


@rule(ops.Transpose)
def transpose_to_reshape(node: Node) -> Value | None:
    """A transpose that moves only axes of size 1 moves no data."""
    match node.output:
        case Value(op=ops.Transpose(perm), inputs=[x]) if not moves_data(x, perm):
            return sizes.reshaped(x, sizes.dims(node.output))
    return None


@rule(ops.MatMul)
def transpose_into_matmul(node: Node) -> Value | None:
    def swapped(x: Value) -> bool:
        return x.op == ops.Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))

    match node.op, node.inputs:
        case ops.MatMul(transpose_a, transpose_b), [a, b] if swapped(a) or swapped(b):
            product = ops.MatMul(transpose_a != swapped(a), transpose_b != swapped(b))
            return product(*(x.inputs[0] if swapped(x) else x for x in (a, b)))
    return None


@rule(ops.Broadcast)
def drop_identity_broadcast(node: Node) -> Value | None:
    x = node.inputs[0]
    return x if same(sizes.dims(x), sizes.dims(node.output)) else None


@rule(ops.Slice)
def drop_whole_slice(node: Node) -> Value | None:
    """x[0 : its own size] == x"""
    match node.op, node.inputs:
        case ops.Slice(axes, steps), [x, starts, ends] if set(steps) == {1} and all(n == 0 for n in starts.items):
            cuts = zip(axes, sizes.items(ends), strict=False)
            if sizes.items(ends) and all(end in (sizes.dims(x)[axis], INT_MAX) for axis, end in cuts):
                return x
    return None


@rule(ops.Reduce)
def drop_identity_reduction(node: Node) -> Value | None:
    match node.op, node.inputs:
        case ops.Reduce(_, axes, keepdims), [x] if all(x.shape[axis] == 1 for axis in axes):
            return x if keepdims else x.squeeze(*axes)
    return None


RULES = (
    merge_casts,
    fold_known_sizes,
    keep_shapes_int32,
    read_size_earlier,
    merge_reshapes,
    fix_reshape_target,
    keep_reduced_axes,
    drop_identity_broadcast,
    drop_whole_slice,
    drop_identity_reduction,
)
#: These hide transposes, so they wait until the layout is settled.
AFTER_LAYOUT = (merge_transposes, transpose_to_reshape, transpose_into_matmul)
