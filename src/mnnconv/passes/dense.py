"""Rules that find dense layers, and clear away the reshapes and transposes around them."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np

from mnnconv.ir import F32, Const, Node, Value, inverse, named, ops, sizes
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES, moves_data
from mnnconv.passes.quantized import rearranged

# The runtime keeps packed weights by identity, so a kernel must give the same matrix for each shape of the input.
_matrices: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()


@rule(ops.MatMul)
def matmul_to_dense(node: Node) -> Value | None:
    match node.op, node.inputs:
        case ops.MatMul(transpose_a, transpose_b), [x, w] if w.fixed and w.rank <= x.rank and not x.fixed:
            if not w.type.static or not w.type.size or any(n != 1 for n in w.shape[:-2]):
                return None
            w = w.squeeze(*range(w.rank - 2))
            w = w if transpose_b else w.transpose((1, 0))
            x = x.transpose((*range(x.rank - 2), -1, -2)) if transpose_a else x
            return ops.Dense()(x, w, np.zeros(w.type.sizes[0], F32))
    return None


@rule(*RESHAPES)
def pointwise_conv_to_dense(node: Node) -> Value | None:
    """A file holds a dense layer as a 1x1 convolution over 1x1 images, between two reshapes."""
    match node.inputs[0]:
        case Value(op=ops.Conv(groups=1) as conv, inputs=[x, w, bias], uses=1, node=Node(name=name)) as y:
            if not isinstance(x.op, RESHAPES) or any(n != 1 for n in (*w.shape[2:], *x.shape[2:], *y.shape[2:])):
                return None
            if np.any(conv.explicit_pads(w.type.sizes[2:], w.type.sizes[2:])):
                return None
            spatial_axes = tuple(range(2, x.rank))
            if w not in _matrices:
                matrix = w.squeeze(*spatial_axes) if isinstance(w, Const) else rearranged(w, ops.Squeeze(spatial_axes))
                if matrix is None:
                    return None
                _matrices[w] = matrix
            with named(name):
                dense = ops.Dense(conv.act)(x.squeeze(*spatial_axes), _matrices[w], bias)
            return sizes.reshaped(dense, sizes.dims(node.output)) or node.op(
                dense.unsqueeze(*spatial_axes), *node.inputs[1:]
            )
    return None


@rule(*RESHAPES)
def unflatten_dense(node: Node) -> Value | None:
    """A dense layer takes any leading axes, so they need not be merged before it and split after it."""
    match node.inputs[0]:
        case Value(op=ops.Dense() as dense, inputs=[flat, w, bias], uses=1, node=Node(name=name)):
            if isinstance(flat.op, RESHAPES) and flat.inputs[0].shape[-1:] == w.shape[1:] != (None,):
                with named(name):
                    y = dense(flat.inputs[0], w, bias)
                return sizes.reshaped(y, sizes.dims(node.output))
    return None


@rule(ops.Dense)
def permute_dense_weights(node: Node) -> Value | None:
    """Flattening in another order before a dense layer only reorders the columns of its weights."""
    flat, w, bias = node.inputs
    match flat:
        case Value(op=ops.Reshape(), inputs=[Value(op=ops.Transpose(perm), inputs=[x]) as y, _]) if w.fixed:
            runs = sizes.runs(sizes.dims(y), sizes.dims(flat))
            flattened_axes, feature_axes = runs[-1] if runs else ([], [])
            if feature_axes != [flat.rank - 1] or not flattened_axes or not moves_data(x, perm):
                return None
            first_moved = next(axis for axis, place in enumerate(perm) if axis != place)
            first = min(flattened_axes[0], first_moved)
            features = y.shape[first:]
            if None in features or sizes.volume(sizes.dims(y)[first:]) != w.shape[1]:
                return None
            if isinstance(w.op, ops.Dequantize) and w.op.axis == 1:
                return None
            order = (0, *(axis - first + 1 for axis in inverse(perm)[first:]))
            moved = w.reshape(0, *sizes.dims(y)[first:]).transpose(order).reshape(0, -1)  # type: ignore[arg-type]
            flattened = sizes.reshaped(x, sizes.dims(flat))
            return flattened and node.op(flattened, moved, bias)
    return None
