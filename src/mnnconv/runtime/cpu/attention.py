"""softmax(q @ k * scale + mask) @ v as one kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mnnconv.ir import Const, Node, Value, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dense import factor
from mnnconv.runtime.cpu.flow import Flow, Step
from mnnconv.runtime.cpu.script import nest
from mnnconv.runtime.cpu.strided import FUNCTION_COST, adjacent
from mnnconv.runtime.cpu.tensor import merge_axes

BLOCK_ROWS = 48


def match(flow: Flow, node: Node) -> Step | None:
    """From the product of queries and keys."""
    if not isinstance(node.op, ops.MatMul):
        return None
    nodes, scale, mask = [node], 1.0, None

    def upcoming() -> Node | None:
        return flow.sole_reader(nodes[-1].output)

    while (reader := upcoming()) and reader.types == node.types and (factor := _scaling(reader)):
        nodes.append(reader)
        scale *= factor
    if reader and reader.op == ops.Binary("add") and reader.types == node.types:
        (mask,) = (x for x in reader.inputs if x is not nodes[-1].output)
        nodes.append(reader)
    if not (reader := upcoming()) or reader.op != ops.Softmax(node.output.rank - 1):
        return None
    nodes.append(reader)
    guard = _nan_guard(flow, reader.output)
    nodes += guard
    last = upcoming()
    if (
        not last
        or last.op not in (ops.MatMul(), ops.MatMul(transpose_b=True))
        or last.inputs[0] is not nodes[-1].output
    ):
        return None
    if last.output.shape[:-1] != node.output.shape[:-1]:
        return None
    return Step([*nodes, last], Attention(node, last, scale, mask, bool(guard)).emit)


def _nan_guard(flow: Flow, weights: Value) -> list[Node]:
    """The nodes of where(weights != weights, 0, weights), which PyTorch exports for rows that are wholly masked."""
    match flow.readers[weights]:
        case [test, _, select] if test.op == ops.Binary("ne") and test.inputs == (weights, weights):
            match select.op, select.inputs:
                case ops.Select(), [condition, Const(zero), kept] if condition.node is test and kept is weights:
                    private = flow.sole_reader(condition) and weights not in flow.results
                    return [test, select] if private and select.types[0] == weights.type and not zero.any() else []
    return []


def _scaling(node: Node) -> float | None:
    """The constant that a node multiplies by."""
    match node.op, node.inputs:
        case (ops.Binary("mul"), [Const(factor), _] | [_, Const(factor)]) if factor.size == 1:
            return factor.item()
        case ops.Binary("div"), [_, Const(divisor)] if divisor.size == 1 and divisor.item():
            return 1 / divisor.item()
    return None


@dataclass(frozen=True)
class Attention:
    scores: Node
    weighting: Node
    scale: float
    mask: Value | None
    zero_nans: bool

    def emit(self, b: Builder) -> str:
        *batch, queries, keys = self.scores.types[0].sizes
        q, k, v = adjacent(b, factor(b, self.scores, 0)), factor(b, self.scores, 1), factor(b, self.weighting, 1)
        q, k, v = (x.broadcast((*batch, *x.shape[-2:])) for x in (q, k, v))
        mask = None
        if self.mask:
            mask = b[self.mask]
            mask = adjacent(b, mask.broadcast((*mask.shape[:-1], keys))).broadcast((*batch, queries, keys))
        # With the heads inside the queries, the usual transpose and reshape that follow are free.
        order = (*range(q.rank - 3), q.rank - 2, q.rank - 3, q.rank - 1) if q.rank > 3 else None
        y = b.dense_output(self.weighting.output, order)

        views = {"q": q, "k": k, "v": v, "y": y, **({"mask": mask} if mask else {})}
        loops = merge_axes(batch, *(x.strides[:-2] for x in views.values()))
        loop_nest, strides, entries = nest(loops, *(f"{name}_strides" for name in views))
        depth, width, padded = q.shape[-1], v.shape[-1], b.machine.padded
        blocks = math.ceil(queries / BLOCK_ROWS)
        b.call(
            "attention",
            entries * blocks,
            entries * queries * b.machine.vectors(keys) * (depth + width + FUNCTION_COST),
            scratch=4 * ((depth + BLOCK_ROWS) * padded(keys) + keys * padded(width) + BLOCK_ROWS),
            queries=queries,
            keys=keys,
            depth=depth,
            width=width,
            blocks=blocks,
            scale=self.scale,
            zero_nans=self.zero_nans,
            k_column=k.strides[-1],
            v_column=v.strides[-1],
            batch=loop_nest,
            **views,
            **{f"{name}_row": x.strides[-2] for name, x in views.items()},
            **strides,
        )
        return "attention"
