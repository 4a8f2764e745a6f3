"""Rules for what lies around a merged op: a sequence that was cut into steps and is joined again, and projections."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mnnconv.ir import F32, Const, Node, Value, build, ops, sizes
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES


class _Piece(NamedTuple):
    """`source` at one position along `axis`."""

    source: Value
    axis: int
    position: int


def _piece(y: Value) -> _Piece | None:
    while isinstance(y.op, RESHAPES) and sizes.without_units(y) == sizes.without_units(y.inputs[0]):
        y = y.inputs[0]
    match y.op, y.inputs:
        case ops.Gather(axis), [x, Const(index)] if index.size == 1 and (count := x.shape[axis]):
            return _Piece(x, axis, index.item() % count)
        case ops.Slice(axes) as cut, [x, Const(starts), Const(ends)] if len(axes) == 1 and y.shape[axes[0]] == 1:
            return _Piece(x, axes[0], range(x.shape[axes[0]] or 0)[cut.index(x.rank, starts, ends)[axes[0]]][0])
        case ops.Recurrent(), _ if y.node and y.index == 1 and y.shape[0] == 1 and (count := y.inputs[0].shape[0]):
            return _Piece(y.node.output, 0, count - 1)
    return None


@rule(ops.Concat)
def join_pieces(node: Node) -> Value | None:
    """Neighbouring parts that are positions of one tensor are taken from it together."""
    assert isinstance(node.op, ops.Concat)
    axis = node.op.axis
    if node.output.dtype != F32:
        return None
    pieces = {x: piece for x in node.inputs if x.shape[axis] == 1 and (piece := _piece(x))}
    parts: list[Value] = []
    for origin, group in itertools.groupby(node.inputs, lambda x: pieces[x][:2] if x in pieces else None):
        members = list(group)
        joined = _joined([pieces[x] for x in members], members[0], axis) if origin and len(members) > 1 else None
        parts += [joined] if joined else members
    return node.op(*parts) if len(parts) < len(node.inputs) else None


def _joined(pieces: Sequence[_Piece], part: Value, axis: int) -> Value | None:
    source, along, first = pieces[0]
    positions = [piece.position for piece in pieces]
    if positions == list(range(first, first + len(pieces))):
        taken = source.slice(along, first, first + len(pieces))
    else:
        taken = build.take(source, positions, along)
    taken = taken.transpose((along, *(i for i in range(source.rank) if i != along)))
    others = (n for i, n in enumerate(sizes.dims(part)) if i != axis)
    stack = sizes.reshaped(taken, (len(pieces), *others))
    return stack and stack.transpose((*range(1, axis + 1), 0, *range(axis + 1, part.rank)))


@rule(ops.Recurrent)
def fold_projection(node: Node) -> Sequence[Value] | None:
    """A dense layer before the op becomes part of its input weights, where that takes fewer multiplications."""
    x, w, r, bias, *rest = node.inputs
    move = x.op if x.op == ops.Transpose((1, 0, 2)) and x.uses == 1 else None
    match x.inputs[0] if move else x, w, bias:
        case Value(op=ops.Dense(None), inputs=[source, Const(matrix), Const(shift)], uses=1), Const(w_), Const(bias_):
            (middle, features), gates = matrix.shape, bias_.size
            folded_cost, separate_cost = features * gates, features * middle + middle * gates
            if folded_cost <= separate_cost:
                return node.op.apply(move(source) if move else source, w_ @ matrix, r, bias_ + w_ @ shift, *rest)
    return None
