"""Dense layers and matrix products."""

from __future__ import annotations

import math
from functools import partial

from mnnconv.ir import Node, ops
from mnnconv.runtime.opencl import gemm, quads
from mnnconv.runtime.opencl.builder import Builder
from mnnconv.runtime.opencl.epilogue import Epilogue, layer_step
from mnnconv.runtime.opencl.script import Script
from mnnconv.runtime.planning.flow import Flow, Step
from mnnconv.runtime.planning.layer import Layer, follow
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import factor, reshaped


def can_multiply(node: Node) -> bool:
    shape = node.types[0].sizes
    depth = max(node.inputs[0].type.sizes[-2 if getattr(node.op, "transpose_a", False) else -1], 1)
    batched = isinstance(node.op, ops.MatMul) and math.prod(node.inputs[1].type.sizes[:-2]) > 1
    entries = math.prod(shape[:-2]) if batched else 1
    return depth <= gemm.MAX_DEPTH and shape[-1] <= gemm.MAX_COLUMNS and entries <= gemm.MAX_ENTRIES


def _follow(flow: Flow, node: Node) -> Layer:
    return follow(flow, node, len(node.types[0].shape) - 1, residual=True)


def _matrix(script: Script, x: Tensor) -> Tensor:
    return reshaped(script, x, (x.size // x.shape[-1], x.shape[-1]))


def _linear(b: Builder, x: Tensor, w: Tensor, y: Tensor, post: Epilogue) -> str:
    """y = post(x @ w) for one matrix `w`."""
    post = post.with_residual(post.residual and _matrix(b, post.residual))
    return f"gemm {gemm.multiply(b, _matrix(b, x), w, _matrix(b, y), post)}"


def dense(flow: Flow, node: Node) -> Step[Builder]:
    readers = [other for other in flow.readers[node.inputs[0]] if other not in flow.taken]
    siblings = [other for other in readers if _mergeable(flow, other)]
    if (
        node in siblings
        and len(siblings) > 1
        and sum(other.types[0].sizes[-1] for other in siblings) <= gemm.MAX_COLUMNS
    ):
        return Step(siblings, partial(_merged, siblings), early=True)
    return layer_step(_follow(flow, node), _dense)


def _dense(layer: Layer, b: Builder) -> str:
    x, w, bias = layer.node.inputs
    y = b.quad_output(layer.output, layer.output.rank - 1)
    return _linear(b, b[x], b[w].transpose((1, 0)), y, Epilogue.of(b, layer, bias))


def _mergeable(flow: Flow, node: Node) -> bool:
    """A plain dense layer, such as one of attention's three projections."""
    constant = isinstance(node.op, ops.Dense) and not any(x.node or not x.fixed for x in node.inputs[1:])
    return constant and not _follow(flow, node).stages


def _merged(nodes: list[Node], b: Builder) -> str:
    """One product with the weights side by side. Each layer's result is a slice of the whole."""
    x, columns = b[nodes[0].inputs[0]], sum(node.types[0].sizes[-1] for node in nodes)

    def parts(whole: Tensor) -> list[Tensor]:
        start = 0
        return [whole.slice(whole.rank - 1, start, start := start + node.types[0].sizes[-1]) for node in nodes]

    def joined(sources: list[Tensor], whole: Tensor) -> Tensor:
        def fill(script: Script) -> None:
            for source, part in zip(sources, parts(whole), strict=True):
                script.copy(source, part)

        return b.prepare(sources, "merged", whole, fill)

    w = joined(
        [b[node.inputs[1]].transpose((1, 0)) for node in nodes], quads.empty((x.shape[-1], columns), b.shop.real)
    )
    bias = joined([b[node.inputs[2]] for node in nodes], quads.empty((columns,), 4))
    y = quads.empty((*x.shape[:-1], columns), b.shop.real)
    for node, part in zip(nodes, parts(y), strict=True):
        b[node.output] = part
    return f"{_linear(b, x, w, y, Epilogue({'bias': bias}))} of {len(nodes)} layers"


def matmul(flow: Flow, node: Node) -> Step[Builder]:
    return layer_step(_follow(flow, node), _matmul)


def _matmul(layer: Layer, b: Builder) -> str:
    x, w = factor(b, layer.node, 0), factor(b, layer.node, 1)
    y, post = b.quad_output(layer.output, x.rank - 1), Epilogue.of(b, layer)
    if math.prod(w.shape[:-2]) == 1:
        return _linear(b, x, w.transpose((w.rank - 2, w.rank - 1)), y, post)
    return f"gemm {gemm.multiply(b, x, w, y, post)}"
