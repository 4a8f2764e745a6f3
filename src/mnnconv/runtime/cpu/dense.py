"""Dense layers and matrix products."""

from __future__ import annotations

import math
from functools import partial

from mnnconv.ir import Const, Node, ops
from mnnconv.runtime.cpu import gemm, strassen
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE, Epilogue
from mnnconv.runtime.cpu.flow import Flow, Step
from mnnconv.runtime.cpu.script import PASS_COST, Script
from mnnconv.runtime.planning.layer import Layer, follow
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import adjacent, factor, reshaped

# From this depth on, summing the lanes of each output costs little beside reading its weights.
MIN_DOT_DEPTH = 256


def _follow(flow: Flow, node: Node) -> Layer:
    return follow(flow, node, len(node.types[0].shape) - 1, residual=True)


def dense(flow: Flow, node: Node) -> Step:
    layer = _follow(flow, node)
    siblings = _siblings(flow, node) if _mergeable(flow, layer) else []
    if len(siblings) > 1:
        return Step(siblings, partial(_merged, siblings), early=True)
    return Step(layer.nodes, partial(_dense, layer))


def _dense(layer: Layer, b: Builder) -> str:
    x, w, bias = layer.node.inputs
    y = b.output(layer.output, range(layer.output.rank))
    rows = reshaped(b, b[x], (*y.shape[:-1], b[x].shape[-1]))
    return layer.describe(linear(b, rows, b[w].transpose((1, 0)), y, Epilogue.of(b, layer, bias)))


def linear(b: Builder, x: Tensor, w: Tensor, y: Tensor, post: Epilogue) -> str:
    """y = post(x @ w) for a matrix `w`. Returns the name of the algorithm."""
    if y.size == y.shape[-1] and w.strides[0] == 1 and w.shape[0] >= MIN_DOT_DEPTH:
        sizes = {"depth": w.shape[0], "outputs": y.size, "w_stride": w.strides[1]}
        work = b.machine.vectors(w.size) * PASS_COST
        b.call("dot", b.machine.vectors(y.size), work, x=adjacent(b, x), w=w, y=y, post=post.arguments(), **sizes)
        return "dot"
    if strassen.suits(b.machine, math.prod(y.shape[:-1]), w) and y.pitch:
        strassen.emit(b, x, w, y, post)
        return "strassen"
    gemm.multiply(b, adjacent(b, x), gemm.pack(b, w), y, post)
    return "gemm"


def _mergeable(flow: Flow, layer: Layer) -> bool:
    x, w, bias = layer.node.inputs
    plain = not layer.stages and isinstance(w, Const) and isinstance(bias, Const)
    return plain and not strassen.pays(flow.machine, math.prod(x.type.sizes[:-1]), *w.type.sizes[::-1])


def _siblings(flow: Flow, node: Node) -> list[Node]:
    """The plain dense layers that read the same input, such as attention's three projections."""
    readers = flow.readers[node.inputs[0]]
    layers = [other for other in readers if isinstance(other.op, ops.Dense) and other not in flow.taken]
    return [other for other in layers if _mergeable(flow, _follow(flow, other))]


def _merged(nodes: list[Node], b: Builder) -> str:
    """One product with the weights side by side. Each layer's result is a slice of the whole."""
    x = adjacent(b, b[nodes[0].inputs[0]])
    weights, biases = ([b[node.inputs[i]] for node in nodes] for i in (1, 2))
    layout = gemm.Panels.of(b.machine, x.shape[-1], sum(bias.size for bias in biases))

    def join(script: Script, parts: list[Tensor], whole: Tensor) -> Tensor:
        start = 0
        for part in parts:
            script.copy(part, whole.slice(0, start, start := start + part.shape[0]))
        return whole

    def fill(script: Script, data: Tensor) -> None:
        layout.fill(script, join(script, weights, Tensor.empty((layout.columns, layout.depth))).transpose((1, 0)), data)

    w = gemm.Matrices(layout, b.prepare(weights, "merged", layout.size, fill))
    bias = b.prepare(biases, "merged", layout.columns, lambda script, data: join(script, biases, data))
    y = Tensor.empty((*x.shape[:-1], layout.columns))
    gemm.multiply(b, x, w, y, Epilogue({**NO_EPILOGUE.fields, "bias": bias}))
    start = 0
    for node, part in zip(nodes, biases, strict=True):
        b[node.output] = y.slice(-1, start, start := start + part.size)
    return f"gemm of {len(nodes)} layers"


def matmul(flow: Flow, node: Node) -> Step:
    layer = _follow(flow, node)
    return Step(layer.nodes, partial(_matmul, layer))


def _matmul(layer: Layer, b: Builder) -> str:
    x, w = adjacent(b, factor(b, layer.node, 0)), factor(b, layer.node, 1)
    y = b.output(layer.output, range(x.rank))
    post = Epilogue.of(b, layer)
    if math.prod(w.shape[:-2]) == 1:
        return layer.describe(linear(b, x, w.transpose((w.rank - 2, w.rank - 1)), y, post))
    gemm.multiply(b, x.broadcast((*y.shape[:-1], x.shape[-1])), gemm.pack(b, w, w.rank - 2), y, post)
    return layer.describe("gemm")
