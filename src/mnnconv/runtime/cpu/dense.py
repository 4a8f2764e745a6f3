"""Dense layers and matrix products."""

from __future__ import annotations

import math
from functools import partial

from mnnconv.ir import Node
from mnnconv.ir.symbolic import same
from mnnconv.runtime.cpu import gemm, packing, paired, strassen
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE, Epilogue
from mnnconv.runtime.cpu.script import PASS_COST, Script
from mnnconv.runtime.planning import projections
from mnnconv.runtime.planning.fusion import FusedOp, fuse_product
from mnnconv.runtime.planning.layout import adjacent, factor, reshaped
from mnnconv.runtime.planning.view import View

# From this depth on, summing the lanes of each output costs little beside reading its weights.
MIN_DOT_DEPTH = 256


def dense(flow: Dataflow, node: Node) -> Step:
    """Layers that Strassen's method takes are not merged."""
    siblings = [other for other in projections.siblings(flow, node) if not _suits_strassen(flow, other)]
    if node in siblings and len(siblings) > 1:
        return Step(siblings, partial(_merged, siblings), early=True)
    layer = fuse_product(flow, node)
    return Step(layer.nodes, partial(_dense, layer))


def _suits_strassen(flow: Dataflow, node: Node) -> bool:
    x, w, _ = node.inputs
    columns, depth = w.type.sizes
    if flow.machine.half or flow.machine.spare_adders:
        return False
    return strassen.pays(flow.machine, math.prod(x.type.sizes[:-1]), depth, columns)


def _dense(layer: FusedOp, b: Builder) -> str:
    x, w, bias = layer.node.inputs
    y = b.output(layer.output, range(layer.output.rank))
    rows = reshaped(b, b[x], (*y.shape[:-1], b[x].shape[-1]))
    return layer.describe(linear(b, rows, b[w].transpose((1, 0)), y, Epilogue.of(b, layer, bias)))


def linear(b: Builder, x: View, w: View, y: View, post: Epilogue) -> str:
    """y = post(x @ w) for a matrix `w`. Returns the name of the algorithm."""
    if packing.takes_halves(b.machine, w, w.shape[0]):
        gemm.multiply(b, adjacent(b, x), packing.pack(b, w, half=True), y, post)
        return packing.named("gemm", half=True)
    one_row = same(y.size, y.shape[-1])
    if one_row and w.strides[0] == 1 and w.shape[0] >= MIN_DOT_DEPTH:
        sizes = {"depth": w.shape[0], "outputs": y.size, "w_stride": w.strides[1]}
        work = b.machine.vectors(w.size) * PASS_COST
        b.call("dot", b.machine.vectors(y.size), work, x=adjacent(b, x), w=w, y=y, post=post.arguments(), **sizes)
        return "dot"
    rows = math.prod(y.shape[:-1])
    in_pairs = not one_row and paired.suits(b, rows, w)
    if not in_pairs and strassen.suits(b.machine, rows, w) and y.pitch:
        strassen.emit(b, x, w, y, post)
        return "strassen"
    packed = packing.pack(b, w, paired=in_pairs)
    gemm.multiply(b, adjacent(b, x), packed, y, post)
    return packed.layout.named("gemm")


def _merged(nodes: list[Node], b: Builder) -> str:
    weights, biases = ([b[node.inputs[i]] for node in nodes] for i in (1, 2))
    y, algorithm = side_by_side(b, b[nodes[0].inputs[0]], weights, biases)
    projections.bind_results(b, nodes, y)
    return algorithm


def side_by_side(b: Builder, x: View, weights: list[View], biases: list[View]) -> tuple[View, str]:
    """Several layers as one product, and the algorithm's name. Their weights are constants [outputs, depth]."""
    x = adjacent(b, x)
    half = packing.takes_halves(b.machine, weights[0], x.shape[-1])
    in_pairs = all(paired.suits(b, math.prod(x.shape[:-1]), w.transpose((1, 0))) for w in weights)
    layout = packing.Panels.of(b.machine, x.shape[-1], sum(bias.size for bias in biases), half, in_pairs)

    def fill(script: Script, data: View) -> None:
        joined = View.empty((layout.columns, layout.depth))
        projections.join(script, weights, joined, 0)
        layout.fill(script, joined.transpose((1, 0)), data)

    w = packing.Matrices(layout, b.prepare(weights, "merged", layout.size, fill))
    bias = b.prepare(biases, "merged", layout.columns, lambda script, data: projections.join(script, biases, data, 0))
    y = View.empty((*x.shape[:-1], layout.columns))
    gemm.multiply(b, x, w, y, Epilogue({**NO_EPILOGUE.fields, "bias": bias}))
    return y, layout.named(f"gemm of {len(weights)} layers")


def matmul(flow: Dataflow, node: Node) -> Step:
    layer = fuse_product(flow, node)
    return Step(layer.nodes, partial(_matmul, layer))


def _matmul(layer: FusedOp, b: Builder) -> str:
    x, w = adjacent(b, factor(b, layer.node, 0)), factor(b, layer.node, 1)
    y = b.output(layer.output, range(x.rank))
    post = Epilogue.of(b, layer)
    if math.prod(w.shape[:-2]) == 1:
        return layer.describe(linear(b, x, w.transpose((w.rank - 2, w.rank - 1)), y, post))
    half = packing.takes_halves(b.machine, w, x.shape[-1])
    gemm.multiply(b, x.broadcast((*y.shape[:-1], x.shape[-1])), packing.pack(b, w, w.rank - 2, half), y, post)
    return layer.describe(packing.named("gemm", half))
