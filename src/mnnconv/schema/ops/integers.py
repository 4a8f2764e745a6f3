"""Exact integer products, and the checked ops that stand for int64. See `schema.integers`."""

from __future__ import annotations

import itertools
from dataclasses import astuple

from mnnconv.ir import I32, I64, Const, Type, Value, build, ops
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import same
from mnnconv.schema.rules import Native, Rules, Target

rules = Rules()

CHECKED_KINDS = ("add", "sub", "mul", "pow")


def integer_type(out: Target) -> str:
    """The value of an op's type field. Stock ignores it, and our reader checks the ops that say int64."""
    return "DT_INT64" if out.may_overflow else "DT_INT32"


@rules.lowers(ops.CheckedBinary)
def lower_checked_binary(op: ops.CheckedBinary, out: Target, a: Value, b: Value) -> Value:
    return ops.Binary(op.kind)(a.astype(I64), b.astype(I64)).astype(I32)


@rules.lowers(ops.CheckedReduce)
def lower_checked_reduce(op: ops.CheckedReduce, out: Target, x: Value) -> Value:
    return ops.Reduce(*astuple(op))(x.astype(I64)).astype(I32)


@rules.lowers(ops.CheckedCast)
def lower_checked_cast(op: ops.CheckedCast, out: Target, x: Value) -> Value:
    return x.astype(I64).astype(I32)


def lower_product(out: Target, a: Value, b: Value) -> Value:
    """Stock's reductions multiply integers exactly, and wrap, so the factors are stacked and reduced."""
    factors = []
    for x, other in ((a, b), (b, a)):
        shape = ops.Shape()(other)
        covers = ops.Broadcast().shortcut(x, shape) is not None
        factors.append(x if covers else Native("BroadcastTo", None, out.types)(x, shape))  # a constant stays small
    stacked = Type(out.type.dtype, (2, *out.type.shape))
    pair = Native("Pack", t.PackParam(axis=0), (stacked,))(*factors)
    table = t.ReductionParam(operation="PROD", dim=(0,), dType=integer_type(out))
    if pair.rank <= 2:
        return out("Reduction", table, pair)
    table.keepDims = True  # OpenCL with images misplaces the result if an early axis is dropped
    return Native("Reduction", table, (Type(out.type.dtype, (1, *out.type.shape)),))(pair).squeeze(0)


def stacked_factors(pair: Value) -> tuple[Value, Value] | None:
    """The two tensors that `pair` stacks along its first axis, without the broadcasts that `lower_product` adds."""
    if pair.op != ops.Concat(0) or [x.shape[0] for x in pair.inputs] != [1, 1]:
        return None
    a, b = (x.inputs[0] if x.op == ops.Unsqueeze((0,)) else x.squeeze(0) for x in pair.inputs)
    for first, second in itertools.product(_before_broadcast(a), _before_broadcast(b)):
        if same(a, _broadcast_like(first, second)) and same(b, _broadcast_like(second, first)):
            return first, second
    return a, b


def _before_broadcast(x: Value) -> list[Value]:
    """What `x` may be a broadcast of."""
    if isinstance(x, Const) and x.array.size and (x.array == x.array.flat[0]).all():
        return [build.take(x.reshape(-1), 0), x]
    return [x.inputs[0], x] if x.op == ops.Broadcast() else [x]


def _broadcast_like(x: Value, other: Value) -> Value:
    return ops.Broadcast()(x, ops.Shape()(other))
