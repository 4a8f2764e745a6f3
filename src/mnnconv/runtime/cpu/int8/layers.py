"""Convolutions and dense layers on bytes, with the sum that may follow them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mnnconv.ir import Node, channels_last, constant, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE
from mnnconv.runtime.cpu.int8 import depthwise, product
from mnnconv.runtime.cpu.int8.elementwise import ADD, can_combine, mixture
from mnnconv.runtime.cpu.int8.operands import OutputStage, QuantizedInput, byte_type, is_bytes
from mnnconv.runtime.cpu.int8.weights import Weights
from mnnconv.runtime.cpu.separable import is_depthwise
from mnnconv.runtime.cpu.windows import Convolution
from mnnconv.runtime.planning.layout import adjacent, pitched
from mnnconv.runtime.planning.view import View


def can_multiply(node: Node) -> bool:
    return _weights(node) is not None and all(bias.fixed for bias in node.inputs[2:])


def _weights(node: Node) -> Weights | None:
    match node.op:
        case ops.Conv() | ops.Dense():
            return Weights.of(node.inputs[1], 0)
        case ops.MatMul(transpose_a=False, transpose_b=outputs_first) if node.inputs[1].rank == 2:
            return Weights.of(node.inputs[1], 0 if outputs_first else 1)
    return None


@dataclass(frozen=True)
class _Sum:
    """The layer's rounded result, `own`, is added to `other`."""

    own: QuantizedInput
    other: QuantizedInput
    nodes: list[Node]
    stage: OutputStage


def step(flow: Dataflow, node: Node) -> Step:
    stage = OutputStage.of(flow, node)
    total = None if is_depthwise(node) else _sum_after(flow, stage)
    return Step([*stage.nodes, *(total.nodes if total else ())], partial(_emit, stage, total))


def _sum_after(flow: Dataflow, layer: OutputStage) -> _Sum | None:
    undo = flow.sole_reader(layer.output)
    add = flow.sole_reader(undo.output) if undo and is_bytes(undo.output) else None
    if not undo or not add or add.op != ADD or not can_combine(add) or add.inputs[0].shape != add.inputs[1].shape:
        return None
    (other,) = (x for x in add.inputs if x is not undo.output)
    stage = OutputStage.of(flow, add)
    return (
        _Sum(QuantizedInput.of(undo.output), QuantizedInput.of(other), [undo, *stage.nodes], stage)
        if stage.grid
        else None
    )


def _emit(stage: OutputStage, total: _Sum | None, b: Builder) -> str:
    node, result = stage.nodes[0], (total.stage if total else stage).output
    source, w = QuantizedInput.of(node.inputs[0]), _weights(node)
    assert w is not None
    bias = np.asarray(constant(node.inputs[2]), np.float64) if node.inputs[2:] else 0
    settings: dict[str, Any] = {"scales": w.scaling(b, source, bias, stage.step), "last": stage.rounding}
    channels = 1 if isinstance(node.op, ops.Conv) else -1
    x = b[source.integers].move(channels, -1)
    y = b.output(result, channels_last(result.rank) if channels == 1 else range(result.rank)).move(channels, -1)
    if total:
        mix = mixture(replace(total.own, zero=total.own.zero - stage.rounding["zero"]), total.other, total.stage.step)
        residual = pitched(b, b[total.other.integers].move(channels, -1))
        settings |= {"first": stage.rounding, "last": total.stage.rounding, "mix": mix, "residual": residual}

    if not isinstance(op := node.op, ops.Conv):
        product.emit(b, adjacent(b, x), w, y, 1, settings)
        return stage.describe("gemm + add" if total else "gemm")
    taps = b[w.integers].move(1, -1)
    pads = tuple(before for before, _ in op.explicit_pads(x.shape[1:-1], taps.shape[1:-1]))
    conv = Convolution(x, taps, y.shape, op.strides, op.dilations, pads, op.groups, NO_EPILOGUE)
    zero = np.array(source.zero, byte_type(b.machine))
    if is_depthwise(node):
        depthwise.emit(b, conv.planar(), w, y if y.rank == 4 else y.unsqueeze(1), zero, settings)
        return stage.describe("depthwise")
    product.emit(b, conv.patches(b, View.of(zero)), w, y, op.groups, settings)
    ungrouped = "direct" if max(conv.kernel) > 1 else "gemm"
    kernel = "grouped" if op.groups > 1 else ungrouped
    return stage.describe(f"{kernel} + add" if total else kernel)
