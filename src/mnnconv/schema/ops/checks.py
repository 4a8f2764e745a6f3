"""Assertions. Stock has no such op, but it fails on a reshape that changes the number of elements."""

from __future__ import annotations

import re

from mnnconv.errors import UnsupportedError
from mnnconv.ir import I32, Value, ops
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import same, was_bool
from mnnconv.schema.rules import Rules, Target

rules = Rules()

# The name of the reshape's target holds the message, before any suffix that makes the name unique.
_NAME = re.compile(r"assertion: (.*?)(#\d+)?", re.DOTALL)


@rules.lowers(ops.Assert)
def lower_assert(op: ops.Assert, out: Target, x: Value, condition: Value) -> Value:
    """A reshape of `x` to its own shape, in which every size grows by one if the condition is false."""
    if condition.items == (False,):
        raise UnsupportedError(op.message)
    if x.rank == 0:
        return op(x.unsqueeze(0), condition).squeeze(0)
    shape = ops.Shape()(x) + ops.Unary("not")(condition).astype(I32)
    shape.name = f"assertion: {op.message}"
    return out("Reshape", t.Reshape(), x, shape)


def as_assertion(x: Value, shape: Value) -> Value | None:
    """The assertion that a reshape of `x` to `shape` stands for, if `lower_assert` wrote it."""
    named = _NAME.fullmatch(shape.name)
    if not named or shape.op != ops.Binary("add") or not same(shape.inputs[0], ops.Shape()(x)):
        return None
    failed = was_bool(shape.inputs[1])
    if failed is None or failed.rank:
        return None
    holds = failed.inputs[0] if failed.op == ops.Unary("not") else ops.Unary("not")(failed)
    return ops.Assert(named[1])(x, holds)
