"""The ops that stock's float16 backend leaves to its float32 one. Three faults lie between the two.

A comparison runs in float32. If only one operand has been through float16, a tensor is no longer equal to its own
maximum or to a copy of itself. So the other operand is rounded too.

In the Session API, a constant is converted to float16 in place for the first op that needs it so, and a float32 op
that came earlier then reads garbage. So such an op gets a constant of its own.

The Module API cuts a graph into parts at control flow and at data-dependent shapes. A part copies an input from the
other backend only if the input's address has changed, and within a loop a new tensor often has the address of the last
one. So in a loop no tensor may change backends on entering a part: every op that reads from the other backend has a
neutral op just before it, and every float that the float32 backend computes goes through one just after.
"""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.ir import F32, Type, Value, ops
from mnnconv.schema import tables as t
from mnnconv.schema.float16.limits import number

#: Ops of which all or a part is float32, though their results are floats.
_FLOAT32_OPS = frozenset({
    "Cast", "CumSum", "ELU", "Interp", "RandomNormal", "RandomUniform", "Range", "Reduction", "ScatterElements",
    "ScatterNd",
})  # fmt: skip
_READ_NO_ELEMENTS = frozenset({"If", "While", "Shape"})

#: The integer input that each of these ops reads on the float16 backend, when its result is a float.
INTEGER_INPUTS = {"Select": 0, "GatherV2": 1, "GatherElements": 1, "GatherND": 1, "ScatterElements": 1, "ScatterNd": 0}


def runs_in_float32(kind: str, results: Sequence[Type]) -> bool:
    return kind not in _READ_NO_ELEMENTS and (kind in _FLOAT32_OPS or any(result.dtype != F32 for result in results))


def gives_float32(kind: str) -> bool:
    """Whether the floats that an op gives may be held in float32, as the Module API holds a file's inputs."""
    return kind in _FLOAT32_OPS or kind in ("Input", "TopKV2", "If", "While")


def may_be_rounded_unalike(kinds: Sequence[str]) -> bool:
    """Of the results of two ops. A constant is a threshold, and inputs and casts are not rounded at all."""
    return "Const" not in kinds and not set(kinds) <= {"Input", "Cast"}


def float32_copy() -> t.CastParam:
    """The table of a cast that changes nothing but the backend that holds the tensor."""
    return t.CastParam(srcT="DT_FLOAT", dstT="DT_FLOAT")


def is_float32_copy(table: t.Table | None) -> bool:
    return isinstance(table, t.CastParam) and table.srcT == table.dstT == "DT_FLOAT"


def without_neutral_op(y: Value) -> Value:
    """`x`, where `y` is a float `x * 1` or an integer `x + 0`."""
    op, neutral = (ops.Binary("mul"), 1) if y.dtype == F32 else (ops.Binary("add"), 0)
    if y.op == op and y.inputs[1].rank == 0 and number(y.inputs[1]) == neutral:
        return y.inputs[0]
    return y
