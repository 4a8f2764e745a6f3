"""Recognising softmax(q @ k * scale + mask) @ v."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.ir import Const, Node, Value, ops
from mnnconv.runtime.planning.flow import Flow


@dataclass(frozen=True)
class Attention:
    """`scores` and `weighting` are the two products. With `zero_nans`, weights that are NaN become zeros."""

    nodes: list[Node]
    scores: Node
    weighting: Node
    scale: float
    mask: Value | None
    zero_nans: bool


def match(flow: Flow, node: Node) -> Attention | None:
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
    return Attention([*nodes, last], node, last, scale, mask, bool(guard))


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
