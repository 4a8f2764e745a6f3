"""Rolls, and the reshapes and transposes around them, as one read through a table of positions.

Swin shifts its windows so. No strides can say it, and as slices and concatenations it would take a copy for each part.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from mnnconv.ir import F32, I32, Const, Node, Value, ops
from mnnconv.ir.symbolic import is_symbolic
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.planning.dataflow import Dataflow, Step
from mnnconv.runtime.planning.layout import dense_copy
from mnnconv.runtime.planning.view import View

_VIEWS = (ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.Slice)


def match(flow: Dataflow, node: Node) -> Step[Builder] | None:
    if not _is_view(node):
        return None
    nodes = _roll(flow, node) or [node]
    while nodes[-1].output not in flow.results and (link := _link(flow, flow.readers[nodes[-1].output])):
        nodes += link
    if not any(isinstance(other.op, ops.Concat) for other in nodes):
        return None
    return Step(nodes, partial(_emit, nodes))


def _is_view(node: Node) -> bool:
    if not isinstance(node.op, _VIEWS) or not all(isinstance(x, Const) for x in node.inputs[1:]):
        return False
    return node.output.dtype == F32 and not is_symbolic(*node.inputs[0].shape, *node.output.shape)


def _roll(flow: Dataflow, node: Node) -> list[Node]:
    """If `node` is one of the views of a tensor that are all joined again: those, and their concatenation."""
    concat = flow.sole_reader(node.output)
    if not concat or not isinstance(concat.op, ops.Concat):
        return []
    parts = [x.node for x in concat.inputs if x.node and flow.sole_reader(x) and x.node not in flow.taken]
    same_source = all(_is_view(part) and part.inputs[0] is node.inputs[0] for part in parts)
    return [*parts, concat] if same_source and len(parts) == len(concat.inputs) else []


def _link(flow: Dataflow, readers: Sequence[Node]) -> list[Node]:
    """The nodes that rearrange a tensor with these readers into one other tensor."""
    if not readers or not all(_is_view(reader) and reader not in flow.taken for reader in readers):
        return []
    if len(readers) == 1:
        return list(readers)
    roll = _roll(flow, readers[0])
    return roll if set(roll[:-1]) == set(readers) else []


def _emit(nodes: Sequence[Node], b: Builder) -> str:
    source, result = nodes[0].inputs[0], nodes[-1].output
    x = b[source]
    if is_symbolic(x.offset, *x.strides):
        x = dense_copy(b, x)
    b.settle(x)
    axes = (np.arange(size, dtype=I32) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    arrays: dict[Value, np.ndarray] = {source: np.asarray(sum(np.ix_(*axes)), I32)}
    for node in nodes:
        arrays[node.output] = node.op.eval(
            *(v.array if isinstance(v, Const) and v is not source else arrays[v] for v in node.inputs)
        )
    positions = arrays[result]
    strides, gaps = [0] * result.rank, [0] * result.rank
    for axis in reversed(range(result.rank)):
        if positions.shape[axis] > 1:
            steps = np.diff(positions, axis=axis)
            gaps[axis] = int(np.abs(steps).min())
            if steps.min() == steps.max():  # the table needs no such axis
                strides[axis], positions = int(steps.min()), positions.take([0], axis)
    y = b.output(result, sorted(range(result.rank), key=lambda axis: -gaps[axis] or -np.inf))
    b.compute("take", [x.view(y.shape, strides), View.of(np.ascontiguousarray(positions))], y)
    return "shuffle"
