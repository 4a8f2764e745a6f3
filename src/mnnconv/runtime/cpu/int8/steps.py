"""Which nodes run in integers, and the step that each begins."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from mnnconv.ir import Const, Node, constant, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.int8 import dot, elementwise, layers, pooling
from mnnconv.runtime.cpu.int8.operands import OutputStage, is_bytes, is_rounding
from mnnconv.runtime.cpu.int8.ops import Lookup, MaxPool
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.view import View


def converts(node: Node) -> bool:
    """Whether a Quantize or a Dequantize has a step: for bytes with one scale, and for any constant."""
    constants = isinstance(node.op, ops.Dequantize) and all(isinstance(x, Const) for x in node.inputs)
    return constants or is_rounding(node) or is_bytes(node.output)


def conversion(flow: Dataflow, node: Node) -> Step:
    """A Dequantize does nothing unless some reader needs its floats."""
    if isinstance(node.op, ops.Quantize):
        return _quantize(flow, OutputStage.of(flow, node))
    wanted = node.output in flow.results or not all(map(_computation, flow.readers[node.output]))
    emit = _dequantize_once if node.output.fixed else elementwise.dequantize
    return Step([node], partial(emit, node) if wanted else lambda b: "view")


def match(flow: Dataflow, node: Node) -> Step | None:
    if isinstance(node.op, ops.Clip):
        stage = OutputStage.of(flow, node)
        return _quantize(flow, stage) if stage.grid else None
    if isinstance(node.op, Lookup | MaxPool):
        return Step([node], partial(elementwise.look_up if isinstance(node.op, Lookup) else pooling.maximum, node))
    step = _computation(node)
    return step(flow, node) if step else None


def _quantize(flow: Dataflow, stage: OutputStage) -> Step:
    return Step(stage.nodes, partial(elementwise.quantize, flow, stage))


def _computation(node: Node) -> Callable[[Dataflow, Node], Step] | None:
    """What makes the step of a node that needs no floats from any Dequantize."""
    if not node.inputs or not is_bytes(node.inputs[0]):
        return dot.step if dot.can_dot(node) else None
    if layers.can_multiply(node):
        return layers.step
    if elementwise.can_combine(node):
        return partial(_with_output_stage, elementwise.combine)
    return partial(_with_output_stage, pooling.average) if pooling.can_average(node) else None


def _with_output_stage(emit: Callable[[OutputStage, Builder], str], flow: Dataflow, node: Node) -> Step:
    stage = OutputStage.of(flow, node)
    return Step(stage.nodes, partial(emit, stage))


def _dequantize_once(node: Node, b: Builder) -> str:
    """Weights for a float kernel."""
    shape = node.types[0].sizes

    def fill(script: Script, data: View) -> None:
        script.copy(View.of(np.asarray(constant(node.output))), data.split(0, *shape))

    data = b.prepare([b[x] for x in node.inputs], node.op, b[node.inputs[0]].size, fill)
    b[node.output] = data.split(0, *shape)
    return "view"
