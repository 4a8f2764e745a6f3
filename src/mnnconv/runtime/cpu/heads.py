"""Pointwise convolutions of one image that each fill less than a vector, as a detector's heads do, in one product."""

from __future__ import annotations

from functools import partial

from mnnconv.ir import Node, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.dense import side_by_side
from mnnconv.runtime.planning import projections
from mnnconv.runtime.planning.fusion import fuse_epilogue


def match(flow: Dataflow, node: Node) -> Step | None:
    """The step of `node` and its siblings, if together they take fewer vectors."""
    heads = projections.siblings(flow, node, _is_head)
    if node not in heads or flow.machine.vectors(sum(map(_outputs, heads))) == len(heads):
        return None
    return Step(heads, partial(_merged, heads), early=True)


def _outputs(node: Node) -> int:
    return node.inputs[1].type.sizes[0]


def _is_head(flow: Dataflow, node: Node) -> bool:
    """A narrow pointwise convolution with no epilogue."""
    op = node.op
    if not isinstance(op, ops.Conv) or op.groups != 1:
        return False
    pads = not isinstance(op.pads, str) and any(map(any, op.pads))
    if pads or {*node.inputs[1].type.sizes[2:], *op.strides} != {1} or _outputs(node) >= flow.machine.lanes:
        return False
    return not fuse_epilogue(flow, node, channels=1, residual=True).stages


def _merged(heads: list[Node], b: Builder) -> str:
    weights = [b[node.inputs[1]].transpose((0, 1)) for node in heads]
    y, algorithm = side_by_side(b, b[heads[0].inputs[0]].move(1, -1), weights, [b[node.inputs[2]] for node in heads])
    projections.bind_results(b, heads, y.move(-1, 1), axis=1)
    return algorithm
