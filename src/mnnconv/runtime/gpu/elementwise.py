"""Element-wise ops, casts, the two ends of a quantized tensor, and gathering."""

from __future__ import annotations

from functools import partial

import numpy as np

from mnnconv.ir import BOOL, F32, Node, ops
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.script import element_format, walk
from mnnconv.runtime.planning.dataflow import Dataflow, Step
from mnnconv.runtime.planning.elementwise import along, elementwise_layer, operation_of
from mnnconv.runtime.planning.fusion import NO_CLIP, FusedOp
from mnnconv.runtime.planning.layout import leading_order
from mnnconv.runtime.planning.movement import gather_one
from mnnconv.runtime.planning.view import View

_NAMES = {"keep": "float", "min": "lower", "max": "higher"}


def can_compute(node: Node) -> bool:
    return node.inputs[0].dtype == F32 or getattr(node.op, "kind", None) not in ("pow", "shl", "shr")


def elementwise(flow: Dataflow, node: Node) -> Step[Builder]:
    layer = elementwise_layer(flow, node)
    return Step(layer.nodes, partial(_emit, layer))


def _emit(layer: FusedOp, b: Builder) -> str:
    name, operands = operation_of(layer, b)
    y = b.output(layer.output, leading_order(layer.output.type.sizes, operands))
    b.compute(_NAMES.get(name, name), operands, y, layer.clip, layer.function, layer.alpha)
    return layer.describe("element-wise")


def cast(node: Node, b: Builder) -> str:
    """A comparison's missing operand reads as zero."""
    source, result = node.inputs[0], node.output
    if result.dtype == BOOL:
        operation = "ne" if source.dtype == F32 else "int_ne"
    elif source.dtype == F32:
        operation = "to_int"
    else:
        operation = "to_float" if result.dtype == F32 else "keep"
    b.compute(operation, [b[source]], b.output(result, b[source].order))
    return "element-wise"


def quantization(node: Node, b: Builder) -> str:
    """Quantized weights become floats once, in single precision like any other constant."""
    op, integers = node.op, node.inputs[2].dtype
    assert isinstance(op, ops.Quantize | ops.Dequantize)
    x, *parameters = (b[value] for value in node.inputs)
    operands = [x, *(along(parameter, op.axis, x.rank) for parameter in parameters)]
    name, clip = "dequantize", NO_CLIP
    if isinstance(op, ops.Quantize):
        name, clip = "quantize", ops.Clip(np.iinfo(integers).min, np.iinfo(integers).max)
    if all(operand.buffer.origin for operand in operands):
        y = b[node.output] = View.empty(x.shape, None, node.output.dtype)
    else:
        y = b.dense_output(node.output, x.order)
    b.prepare(operands, name, y, lambda script: script.compute(name, operands, y, clip))
    return name


def gather(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Gather)
    source, positions = node.inputs
    x, axis, added = b[source], node.op.axis, positions.rank
    if gather_one(node, b):
        return "view"
    y, indices, after = b.dense_output(node.output), b[positions], x.rank - axis - 1
    views = {
        "y": y,
        "x": x.view(y.shape, (*x.strides[:axis], *[0] * added, *x.strides[axis + 1 :])),
        "indices": indices.view(y.shape, (*[0] * axis, *indices.strides, *[0] * after)),
    }
    formats = [element_format(view) for view in (y, x, indices)]
    b.gathers.append(node)
    bounds = {"size": x.shape[axis], "step": x.strides[axis], "fault": b.fault, "mark": len(b.gathers)}
    b.launch_tuned("elementwise.gather", (y.size,), formats=formats, **bounds, **walk(views))
    return "gather"
