"""Rules for Quantize and Dequantize: weights stay integers, and only an exactly redundant pair goes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mnnconv.ir import I8, U8, Const, Node, Value, ops, sizes
from mnnconv.ir.packed import MOVES, PackedWeights, is_blocked
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES


def rearranged(w: Value, op: ops.Transpose | ops.Reshape | ops.Squeeze | ops.Unsqueeze, *shape: Value) -> Value | None:
    """`op` applied to the integers under a Dequantize, if its channel axis survives."""
    if not isinstance(w.op, ops.Dequantize):
        return None
    if is_blocked(w):
        return _repacked(op(w, *shape))
    (q, scale, zero), axis = w.inputs, w.op.axis
    moved = op(q, *shape)
    if axis is None:
        return w.op(moved, scale, zero)
    if isinstance(op, ops.Transpose):
        return replace(w.op, axis=op.perm.index(axis))(moved, scale, zero)
    if q.shape[axis] == 1:
        return replace(w.op, axis=None)(moved, scale.reshape(), zero.reshape())
    for before, after in sizes.runs(sizes.dims(q), sizes.dims(moved)):
        if axis in before and len(after) == 1:
            # The new axis merges the channels with others, each element of which repeats their parameters.
            index = np.indices([q.type.sizes[each] for each in before])[before.index(axis)].ravel()
            return replace(w.op, axis=after[0])(moved, *(ops.Gather(0)(v, index) for v in (scale, zero)))
    return None


def _repacked(y: Value) -> Value | None:
    """Blocked weights that were moved, under one Dequantize again, unless that takes more scales."""
    if y.op is None or not isinstance(y.op, MOVES) or not (packed := PackedWeights.of(y)):
        return None
    scales = sum(np.prod(x.inputs[1].type.sizes) for x in y.inputs[y.op.data])
    return packed.value() if packed.scale.size <= scales else None


@rule(ops.Slice, ops.Concat, ops.Gather)
def cut_or_join_blocks(node: Node) -> Value | None:
    """As when a model splits or merges the weights of attention's three projections."""
    return _repacked(node.output) if all(map(is_blocked, node.inputs[node.op.data])) else None


@rule(ops.Transpose, *RESHAPES)
def rearrange_integers(node: Node) -> Value | None:
    w, *shape = node.inputs
    if node.output.fixed and isinstance(node.op, (ops.Transpose, *RESHAPES)):
        return rearranged(w, node.op, *shape)
    return None


@rule(ops.Quantize)
def drop_requantize(node: Node) -> Value | None:
    """Quantizing what was just dequantized with the same parameters gives the same bytes back."""
    match node.op, node.inputs:
        case ops.Quantize(axis), [
            Value(op=ops.Dequantize(other), inputs=[q, Const(old_scale), Const(old_zero)]),
            Const(scale),
            Const(zero),
        ] if axis == other and q.dtype == zero.dtype and q.dtype in (I8, U8):
            ordinary = np.all((np.abs(scale) > 1e-30) & (np.abs(scale) < 1e30))
            if ordinary and np.array_equal(scale, old_scale) and np.array_equal(zero, old_zero):
                return q
    return None


RULES = (rearrange_integers, cut_or_join_blocks, drop_requantize)
