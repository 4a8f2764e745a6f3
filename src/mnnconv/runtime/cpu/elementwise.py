"""Element-wise ops on floats, int32 and booleans, and casts."""

from __future__ import annotations

from functools import partial

import numpy as np

from mnnconv.ir import BOOL, F32, I8, Node, Value, ops
from mnnconv.runtime.cpu.arithmetic import compute
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.flow import Flow, Step
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.elementwise import elementwise_layer, operation_of
from mnnconv.runtime.planning.layer import Layer
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import dense, leading_order, scalar


def can_compute(node: Node) -> bool:
    match node.op:
        case ops.Unary(kind) if node.inputs[0].dtype != F32:
            return kind in ("not", "neg", "square")
        case ops.Binary(kind) if node.inputs[0].dtype != F32:
            return kind not in ("pow", "sqdiff", "shl", "shr")
    return True


def elementwise(flow: Flow, node: Node) -> Step:
    layer = elementwise_layer(flow, node)
    return Step(layer.nodes, partial(_emit, layer))


def _emit(layer: Layer, b: Builder) -> str:
    name, operands = operation_of(layer, b)
    y = b.output(layer.output, leading_order(layer.output.type.sizes, operands))
    compute(b, name, operands, y, layer.clip, layer.function, layer.alpha)
    return layer.describe("element-wise")


def cast(node: Node, b: Builder) -> str:
    """By way of int32."""
    source, result = node.inputs[0], node.output
    x = b[source] if b[source].itemsize == 4 else widen(b, b[source], source.dtype)
    if result.dtype == BOOL:
        x = compute(b, "ne" if source.dtype == F32 else "int_ne", [x, scalar(0)])
    elif source.dtype == F32:
        x = compute(b, "to_int", [x])
    elif result.dtype == F32:
        x = compute(b, "int_to_float", [x])
    b[result] = narrow(b, x) if _in_bytes(result) else x
    return "element-wise"


def _in_bytes(value: Value) -> bool:
    return value.dtype.itemsize == 1 and value.dtype != BOOL


def widen(script: Script, x: Tensor, dtype: np.dtype) -> Tensor:
    """Bytes of `dtype` as int32."""
    return _convert(script, "from_signed_byte" if dtype == I8 else "from_unsigned_byte", x, 4)


def narrow(script: Script, x: Tensor) -> Tensor:
    """The low byte of each int32."""
    return _convert(script, "to_byte", x, 1)


def _convert(script: Script, kind: str, x: Tensor, itemsize: int) -> Tensor:
    order = x.order
    y = Tensor.empty(x.shape, order, itemsize)
    script.call("convert", y.size, y.size / 4, kind=kind, x=dense(script, x, order), y=y)
    return y
