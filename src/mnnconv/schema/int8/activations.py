"""Activations in int8, which stock looks up in a table of their results."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from mnnconv.ir import F32, I8, Op, Value, ops
from mnnconv.schema import tables as t
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.layers import may_ignore_range
from mnnconv.schema.int8.markers import RESULT, marked
from mnnconv.schema.rules import ANY, Native

#: The functions that get a table, each with the op that a GPU backend computes in its place.
TABULATED: Mapping[Op, str] = {
    ops.Unary("silu"): "SILU",
    ops.Unary("hardswish"): "HARDSWISH",
    ops.Unary("gelu"): "GELU_STANDARD",
    ops.Unary("gelu_tanh"): "GELU",
    ops.Unary("sigmoid"): "SIGMOID",
    ops.Unary("tanh"): "TANH",
}
#: A table starts at this integer. For -128, stock reads the byte before it.
FIRST_ENTRY = -127


def within_table(grid: Grid) -> Grid:
    """A grid for the same range, whose integers all have an entry."""
    if grid.low >= FIRST_ENTRY:
        return grid
    ratio = (grid.high - grid.low) / (grid.high - FIRST_ENTRY)
    zero = FIRST_ENTRY + round((grid.zero - grid.low) / ratio)
    return Grid(float(F32.type(grid.scale * ratio)), zero, FIRST_ENTRY, grid.high)


def int8_activation(op: Op, x: Value, before: Grid, after: Grid) -> Value | None:
    """`op` from `x` on the grid `before` to a result on `after`, or None if `x` may fall outside the table."""
    if not _is_within_table(x, before):
        return None
    (results,) = op.compute([((np.arange(FIRST_ENTRY, 128) - before.zero) * before.scale).astype(F32)])
    entries = (np.rint(results / F32.type(after.scale)) + after.zero).clip(after.low, after.high).astype(I8)
    table = t.UnaryOp(opType=TABULATED[op], T="DT_FLOAT", tableInt8=entries)
    return marked(RESULT, Native("UnaryOp", table, (x.type,), ANY)(x), after)


def _is_within_table(x: Value, grid: Grid) -> bool:
    match x.op:
        case Native(table=t.Relu6(minValue=low)):
            return grid.within(ops.Clip(low, math.inf)).low >= FIRST_ENTRY
        case Native(type=kind, table=t.TensorQuantInfo(min=low)) if kind == RESULT:
            return low >= FIRST_ENTRY and not may_ignore_range(x.inputs[0])
    return False
