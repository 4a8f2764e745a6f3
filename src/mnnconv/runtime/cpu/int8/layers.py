"""Convolutions and dense layers on bytes, with the sum that may follow them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mnnconv.ir import Node, channels_last, constant, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE
from mnnconv.runtime.cpu.flow import Flow, Step
from mnnconv.runtime.cpu.int8 import depthwise, product
from mnnconv.runtime.cpu.int8.elementwise import ADD, can_combine, mixture
from mnnconv.runtime.cpu.int8.operands import Bytes, Ending, byte_type, is_bytes
from mnnconv.runtime.cpu.int8.weights import Weights
from mnnconv.runtime.cpu.separable import is_depthwise
from mnnconv.runtime.cpu.windows import Convolution
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import adjacent, pitched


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

    own: Bytes
    other: Bytes
    nodes: list[Node]
    ending: Ending


def step(flow: Flow, node: Node) -> Step:
    ending = Ending.of(flow, node)
    total = None if is_depthwise(node) else _sum_after(flow, ending)
    return Step([*ending.nodes, *(total.nodes if total else ())], partial(_emit, ending, total))


def _sum_after(flow: Flow, layer: Ending) -> _Sum | None:
    undo = flow.sole_reader(layer.output)
    add = flow.sole_reader(undo.output) if undo and is_bytes(undo.output) else None
    if not undo or not add or add.op != ADD or not can_combine(add) or add.inputs[0].shape != add.inputs[1].shape:
        return None
    (other,) = (x for x in add.inputs if x is not undo.output)
    ending = Ending.of(flow, add)
    return _Sum(Bytes.of(undo.output), Bytes.of(other), [undo, *ending.nodes], ending) if ending.grid else None


def _emit(ending: Ending, total: _Sum | None, b: Builder) -> str:
    node, result = ending.nodes[0], (total.ending if total else ending).output
    source, w = Bytes.of(node.inputs[0]), _weights(node)
    assert w is not None
    bias = np.asarray(constant(node.inputs[2]), np.float64) if node.inputs[2:] else 0
    settings: dict[str, Any] = {"scales": w.scaling(b, source, bias, ending.step), "last": ending.rounding}
    channels = 1 if isinstance(node.op, ops.Conv) else -1
    x = b[source.integers].move(channels, -1)
    y = b.output(result, channels_last(result.rank) if channels == 1 else range(result.rank)).move(channels, -1)
    if total:
        mix = mixture(replace(total.own, zero=total.own.zero - ending.rounding["zero"]), total.other, total.ending.step)
        residual = pitched(b, b[total.other.integers].move(channels, -1))
        settings |= {"first": ending.rounding, "last": total.ending.rounding, "mix": mix, "residual": residual}

    if not isinstance(op := node.op, ops.Conv):
        product.emit(b, adjacent(b, x), w, y, 1, settings)
        return ending.describe("gemm + add" if total else "gemm")
    taps = b[w.integers].move(1, -1)
    pads = tuple(before for before, _ in op.explicit_pads(x.shape[1:-1], taps.shape[1:-1]))
    conv = Convolution(x, taps, y.shape, op.strides, op.dilations, pads, op.groups, NO_EPILOGUE)
    zero = np.array(source.zero, byte_type(b.machine))
    if is_depthwise(node):
        depthwise.emit(b, conv.planar(), w, y if y.rank == 4 else y.unsqueeze(1), zero, settings)
        return ending.describe("depthwise")
    product.emit(b, conv.patches(b, Tensor.of(zero)), w, y, op.groups, settings)
    kernel = "grouped" if op.groups > 1 else "direct" if max(conv.kernel) > 1 else "gemm"
    return ending.describe(f"{kernel} + add" if total else kernel)
