"""The typed SSA graph that every part of mnnconv speaks.

Calling an op makes a node: `ops.Softmax(axis=1)(x)`. Its type is inferred then, and it folds if its inputs are
constants. There is no graph to add it to: `Graph(inputs, outputs)` finds its nodes from the outputs.
"""

# `value` comes first because it completes the cycle between values and ops.
from mnnconv.ir.value import Const, LateConst, Node, Operand, Value, as_value  # isort: skip
from mnnconv.ir import build, ops
from mnnconv.ir.graph import Graph, ancestors, constant
from mnnconv.ir.op import Composite, Op, named, op_name
from mnnconv.ir.rewrite import Rule, inline, replay, rewrite, specialize
from mnnconv.ir.trace import branch, loop
from mnnconv.ir.types import (
    BOOL,
    DTYPES,
    F32,
    I8,
    I32,
    I64,
    INT_MAX,
    U8,
    Dim,
    Dims,
    Perm,
    ShapeError,
    Type,
    channels_first,
    channels_last,
    inverse,
    normal_axis,
)

__all__ = [
    "BOOL",
    "DTYPES",
    "F32",
    "I8",
    "I32",
    "I64",
    "INT_MAX",
    "U8",
    "Composite",
    "Const",
    "Dim",
    "Dims",
    "Graph",
    "LateConst",
    "Node",
    "Op",
    "Operand",
    "Perm",
    "Rule",
    "ShapeError",
    "Type",
    "Value",
    "ancestors",
    "as_value",
    "branch",
    "build",
    "channels_first",
    "channels_last",
    "constant",
    "inline",
    "inverse",
    "loop",
    "named",
    "normal_axis",
    "op_name",
    "ops",
    "replay",
    "rewrite",
    "specialize",
]
