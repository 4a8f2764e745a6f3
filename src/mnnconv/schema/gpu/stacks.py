"""The neutral ops through which a loop stacks its results, so that they are on the CPU."""

from __future__ import annotations

from mnnconv.ir import Const, Value, ops
from mnnconv.schema.float16.limits import number


def _is_always_true(condition: Value) -> bool:
    if condition.op == ops.Binary("or"):
        condition = condition.inputs[0]
    return isinstance(condition, Const) and bool(condition.array.all())


def plain_entry(y: Value) -> Value | None:
    """A shift by 0 is `x`. So is a band without limits, which is read as one selection for each side."""
    if y.op == ops.Binary("shl") and y.inputs[1].rank == 0 and number(y.inputs[1]) == 0:
        return y.inputs[0]
    match y:
        case Value(op=ops.Select(), inputs=[upper, Value(op=ops.Select(), inputs=[lower, x, _]), _]):
            return x if _is_always_true(upper) and _is_always_true(lower) and x.type == y.type else None
    return None


def plain_stack(y: Value) -> Value | None:
    """The axes that make a matrix of each entry are taken off the stack again."""
    match y:
        case Value(op=ops.Squeeze(axes=removed), inputs=[Value(op=ops.Unsqueeze(axes=added), inputs=[stack])]):
            return stack if removed == added and isinstance(stack.op, ops.Loop) else None
    return None
