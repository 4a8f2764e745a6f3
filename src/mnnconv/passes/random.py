"""What follows from the range of uniform random numbers, as in a dropout."""

from __future__ import annotations

from mnnconv.ir import F32, Const, Node, Value, ops
from mnnconv.passes.driver import rule

_UNIFORM = ops.Random("uniform")


@rule(ops.Binary)
def certain_comparison(node: Node) -> Value | None:
    """No uniform number is below 0, so a dropout at that rate draws nothing."""
    match node.op, node.inputs:
        case ops.Binary("ge" | "lt" as kind), [noise, Const(bound)] if noise.op == _UNIFORM and (bound <= 0).all():
            return ops.Broadcast()(ops.Binary(kind)(0.0, bound), *noise.inputs)
    return None


@rule(ops.Unary)
def floor_of_noisy_sum(node: Node) -> Value | None:
    """floor(x + u) = ceil(x) - (u < ceil(x) - x). In float16 the sum of TF 1's dropout, 1 + u, could round up to 2."""
    (total,) = node.inputs
    if node.op != ops.Unary("floor") or total.op != ops.Binary("add"):
        return None
    for x, noise in (total.inputs, total.inputs[::-1]):
        if noise.op == _UNIFORM:
            above = ops.Unary("ceil")(x)
            return above - ops.Binary("lt")(noise, above - x).astype(F32)
    return None


RULES = (certain_comparison, floor_of_noisy_sum)
