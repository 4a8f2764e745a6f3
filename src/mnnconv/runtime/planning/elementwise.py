"""Element-wise nodes in the form that kernels take: function(clip(operation(operands)))."""

from __future__ import annotations

from mnnconv.ir import BOOL, F32, I32, Const, Node, ops
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.fusion import FusedOp, function_of, fuse_epilogue
from mnnconv.runtime.planning.layout import ViewTable, scalar
from mnnconv.runtime.planning.view import View

_INTEGER_NAMES = {"min": "lower", "max": "higher"}
_POWERS = {2.0: "square", -1.0: "reciprocal"}


def elementwise_layer(flow: Dataflow, node: Node) -> FusedOp:
    match node.op, node.inputs:
        case ops.Binary("pow"), [x, Const(power)] if power.size == 1 and power.item() in _POWERS:
            return FusedOp([node], node.output, function=_POWERS[power.item()])
        case ops.Clip() as clip, _:
            return FusedOp([node], node.output, clip=clip)
        case op, [x] if x.dtype == F32 and (function := function_of(op)):
            return FusedOp([node], node.output, function=function[0], alpha=function[1])
        case ops.Select(), _:
            return FusedOp([node], node.output)
    return fuse_epilogue(flow, node)


def along(vector: View, axis: int | None, rank: int) -> View:
    """A vector that broadcasts along one axis of a tensor of that rank. With no axis it is one number."""
    return vector if axis is None else vector.split(0, vector.size, *[1] * (rank - axis - 1))


def operation_of(layer: FusedOp, b: ViewTable) -> tuple[str, list[View]]:
    """The name of a layer's operation, and its operands. "keep" passes its one operand on."""
    node = layer.node
    x, *others = (b[value] for value in node.inputs)
    dtype = node.inputs[0].dtype
    match node.op:
        case ops.Select():
            return "select", [x, *others]
        case ops.PerChannel(axis) as op:
            vectors = [along(vector, axis, x.rank) for vector in others]
            return "prelu" if isinstance(op, ops.PRelu) else "multiply_add", [x, *vectors]
        case ops.Binary("pow") if layer.function != "identity" and not layer.stages:
            return "keep", [x]
        case ops.Binary(kind):
            return kind if dtype == F32 else f"int_{_INTEGER_NAMES.get(kind, kind)}", [x, *others]
        case ops.Unary("not"):
            return "int_xor", [x, scalar(1 if dtype == BOOL else -1, I32)]
        case ops.Unary("neg" | "square" as kind) if dtype != F32:
            return "int_mul", [x, x if kind == "square" else scalar(-1, I32)]
        case ops.Unary(kind) if dtype != F32:
            return f"int_{kind}", [x]
    return "keep", [x]
