"""Layer, group and instance normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mnnconv.ir import Node, ops
from mnnconv.ir.symbolic import hint
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.formula import Formula
from mnnconv.runtime.gpu.reduction import LONG_ROW, as_rows, launch_teams, over_rows
from mnnconv.runtime.planning.layout import reshaped
from mnnconv.runtime.planning.view import View


def layer_norm(node: Node, b: Builder) -> str:
    op = node.op
    assert isinstance(op, ops.LayerNorm)
    x, *affine = (b[value] for value in node.inputs)
    if not op.rms and _needs_pieces(x, op.axis):
        _in_pieces(b, x, op.axis, op.epsilon, b.dense_output(node.output, x.order), affine)
        return "layer norm in pieces"
    axes = range(op.axis, x.rank)
    table = vec4.stacked(b, [reshaped(b, vector, (vector.size,)) for vector in affine]) if affine else None
    y = as_rows(b, b.dense_output(node.output, b.order_for_product(node.output) if len(axes) == 1 else None), axes)
    over_rows(b, "standardize", as_rows(b, x, axes), y, rms=op.rms, epsilon=op.epsilon, affine=table)
    return "layer norm"


def group_norm(node: Node, b: Builder) -> str:
    op, x = node.op, b[node.inputs[0]]
    assert isinstance(op, ops.GroupNorm)
    x, y = (view.split(1, op.groups, x.shape[1] // op.groups) for view in (x, b.dense_output(node.output, x.order)))
    shape = (*x.shape[:2], math.prod(x.shape[2:]))
    rows, results = x.reshape(shape), y.reshape(shape)
    if not rows or not results or _needs_pieces(x, 2):
        _in_pieces(b, x, 2, op.epsilon, y)
        return "group norm in pieces"
    over_rows(b, "standardize", rows, results, epsilon=op.epsilon)
    return "group norm"


def _needs_pieces(x: View, axis: int) -> bool:
    """Whether the axes from `axis` on make long rows that can be cut."""
    length = hint(math.prod(x.shape[axis:]))
    return length > LONG_ROW and hint(x.shape[-1]) < length


def _in_pieces(b: Builder, x: View, axis: int, epsilon: float, y: View, affine: Sequence[View] = ()) -> None:
    """Normalise over the axes from `axis` on, in any layout. Only the moments are computed now."""
    rows = x.shape[:axis]
    pieces, moments = View.empty((*x.shape[:-1], 2)), View.empty((math.prod(rows), 2))
    over_rows(b, "moments", x, pieces.section(-1, 0, 1))
    by_row = View.empty((math.prod(rows), math.prod(x.shape[axis:-1])))  # only its shape matters
    launch_teams(b, "join_moments", by_row, [], {"pieces": pieces, "y": moments, "epsilon": epsilon})
    ones = [1] * (x.rank - axis)
    mean, factor = (part.split(1, *ones).split(0, *rows).broadcast(x.shape) for part in moments.sections(1, [1, 1]))
    formula = Formula("mul", (Formula("sub", (x, mean)), factor))
    if affine:
        formula = Formula("multiply_add", (formula, *(vector.broadcast(x.shape) for vector in affine)))
    b.evaluate(formula, y)
