"""Element-wise ops on floats, int32 and booleans, and casts."""

from __future__ import annotations

from functools import partial

from mnnconv.ir import BOOL, F32, I8, I32, U8, Node, ops
from mnnconv.runtime.cpu.arithmetic import compute, narrow, widen
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.planning.elementwise import elementwise_layer, operation_of
from mnnconv.runtime.planning.fusion import FusedOp
from mnnconv.runtime.planning.layout import leading_order, scalar


def can_compute(node: Node) -> bool:
    match node.op:
        case ops.Unary(kind) if node.inputs[0].dtype != F32:
            return kind in ("not", "neg", "square")
        case ops.Binary(kind) if node.inputs[0].dtype != F32:
            return kind not in ("pow", "sqdiff", "shl", "shr")
    return True


def elementwise(flow: Dataflow, node: Node) -> Step:
    layer = elementwise_layer(flow, node)
    return Step(layer.nodes, partial(_emit, layer))


def _emit(layer: FusedOp, b: Builder) -> str:
    name, operands = operation_of(layer, b)
    y = b.output(layer.output, leading_order(layer.output.type.sizes, operands))
    compute(b, name, operands, y, layer.clip, layer.function, layer.alpha)
    return layer.describe("element-wise")


def cast(node: Node, b: Builder) -> str:
    """Bytes are converted through int32."""
    source, result = node.inputs[0], node.output
    x = b[source] if b[source].itemsize == 4 else widen(b, b[source])
    if result.dtype == BOOL:
        x = compute(b, "ne" if source.dtype == F32 else "int_ne", [x, scalar(0)], dtype=I32)
    elif source.dtype == F32:
        x = compute(b, "to_int", [x], dtype=I32)
    elif result.dtype == F32:
        x = compute(b, "int_to_float", [x])
    b[result] = narrow(b, x, result.dtype) if result.dtype in (I8, U8) else x
    return "element-wise"
