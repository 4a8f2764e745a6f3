"""Rules that move a layer norm behind the ops that only rearrange its rows, such as a partition into windows.

A kernel reads rows wherever they lie, so the norm then does the copying. They run when a model is planned.
"""

from __future__ import annotations

from mnnconv.ir import Node, Value, named, ops
from mnnconv.ir.symbolic import same
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES


@rule(ops.Transpose, *RESHAPES)
def rearrange_ahead_of_norm(node: Node) -> Value | None:
    y, last = node.inputs[0], node.inputs[0].rank - 1
    if not _normalises_rows(y, readers=1):
        return None
    if isinstance(node.op, ops.Transpose):
        keeps_rows = node.op.perm[-1] == last
    else:
        keeps_rows = same(node.output.shape[-1:], y.shape[-1:])
    return _norm_of(y, node.op(y.inputs[0], *node.inputs[1:])) if keeps_rows else None


@rule(ops.Concat)
def roll_ahead_of_norm(node: Node) -> Value | None:
    assert isinstance(node.op, ops.Concat)
    parts, last = node.inputs, node.output.rank - 1
    if node.op.axis == last or not all(isinstance(x.op, ops.Slice) and last not in x.op.axes for x in parts):
        return None
    y = parts[0].inputs[0]
    if not _normalises_rows(y, readers=len(parts)) or any(x.inputs[0] is not y or x.uses > 1 for x in parts):
        return None
    return _norm_of(y, node.op(*(x.op(y.inputs[0], *x.inputs[1:]) for x in parts if x.op)))


def _normalises_rows(y: Value, readers: int) -> bool:
    return isinstance(y.op, ops.LayerNorm) and y.op.axis == y.rank - 1 and y.uses == readers


def _norm_of(y: Value, x: Value) -> Value:
    """The norm that gives `y`, over the rows of `x`."""
    assert y.node is not None
    assert isinstance(y.op, ops.LayerNorm)
    with named(y.node.name):
        return ops.LayerNorm(x.rank - 1, y.op.epsilon, y.op.rms)(x, *y.inputs[1:])


RULES = (rearrange_ahead_of_norm, roll_ahead_of_norm)
