"""Dense layers and matrix products."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from mnnconv.ir import F32, Node, Value, ops
from mnnconv.runtime.gpu import gemm, vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.epilogue import Epilogue, layer_step
from mnnconv.runtime.gpu.normalized import with_norm
from mnnconv.runtime.gpu.prologue import with_prologue
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.planning import projections
from mnnconv.runtime.planning.dataflow import Dataflow, Step
from mnnconv.runtime.planning.fusion import FusedOp, fuse_product
from mnnconv.runtime.planning.layout import factor, reshaped
from mnnconv.runtime.planning.view import View


def can_multiply(node: Node) -> bool:
    shape = node.types[0].sizes
    depth = max(node.inputs[0].type.sizes[-2 if getattr(node.op, "transpose_a", False) else -1], 1)
    batched = isinstance(node.op, ops.MatMul) and math.prod(node.inputs[1].type.sizes[:-2]) > 1
    entries = math.prod(shape[:-2]) if batched else 1
    return depth <= gemm.MAX_DEPTH and shape[-1] <= gemm.MAX_COLUMNS and entries <= gemm.MAX_ENTRIES


def _matrix(script: Script, x: View) -> View:
    return reshaped(script, x, (x.size // x.shape[-1], x.shape[-1]))


def _linear(b: Builder, x: View | Node, w: View, y: View, post: Epilogue) -> str:
    """y = post(x @ w) for one matrix `w`. A node for `x` is a layer norm that has yet to be computed."""
    post = post.with_residual(post.residual and _matrix(b, post.residual))
    result = _matrix(b, y)

    def emit(script: Script, rows: View, prologue: dict[str, Any]) -> str:
        return f"gemm {gemm.multiply(script, _matrix(script, rows), w, result, post, **prologue)}"

    return with_norm(b, x, w.shape[-1], emit) if isinstance(x, Node) else with_prologue(b, x, str(w.shape), emit)


def dense(flow: Dataflow, node: Node, norm: Node | None = None) -> Step[Builder]:
    siblings = projections.siblings(flow, node)
    columns = sum(other.types[0].sizes[-1] for other in siblings)
    if node in siblings and len(siblings) > 1 and columns <= gemm.MAX_COLUMNS:
        return Step(siblings, partial(_merged, norm, siblings), early=True)
    return layer_step(fuse_product(flow, node), partial(_dense, norm))


def match_norm(flow: Dataflow, node: Node) -> Step[Builder] | None:
    """A layer norm over the last axis, and the one step of dense layers that needs it."""
    if not isinstance(node.op, ops.LayerNorm) or node.op.axis != node.output.rank - 1 or node.output in flow.results:
        return None
    readers = flow.readers[node.output]
    if not readers or not all(_reads_rows(flow, reader, node.output) for reader in readers):
        return None
    step = dense(flow, readers[0], node)
    alone = all(reader in step.nodes for reader in readers)
    return Step([node, *step.nodes], step.emit, step.early) if alone else None


def _reads_rows(flow: Dataflow, node: Node, rows: Value) -> bool:
    return isinstance(node.op, ops.Dense) and node not in flow.taken and rows not in node.inputs[1:]


def _dense(norm: Node | None, layer: FusedOp, b: Builder) -> str:
    x, w, bias = layer.node.inputs
    y = b.vec4_output(layer.output, layer.output.rank - 1)
    return _linear(b, norm or b[x], b[w].transpose((1, 0)), y, Epilogue.of(b, layer, bias))


def _merged(norm: Node | None, nodes: list[Node], b: Builder) -> str:
    x, columns = nodes[0].inputs[0], sum(node.types[0].sizes[-1] for node in nodes)
    *rows, depth = x.type.sizes

    def joined(parts: list[View], whole: View) -> View:
        return b.prepare(parts, "merged", whole, lambda script: projections.join(script, parts, whole, -1))

    weights = [b[node.inputs[1]].transpose((1, 0)) for node in nodes]
    w = joined(weights, vec4.empty((depth, columns), b.context.float_dtype))
    bias = joined([b[node.inputs[2]] for node in nodes], vec4.empty((columns,), F32))
    y = vec4.empty((*rows, columns), b.context.float_dtype)
    projections.bind_results(b, nodes, y)
    return f"{_linear(b, norm or b[x], w, y, Epilogue({'bias': bias}))} of {len(nodes)} layers"


def matmul(flow: Dataflow, node: Node) -> Step[Builder]:
    return layer_step(fuse_product(flow, node), _matmul)


def _matmul(layer: FusedOp, b: Builder) -> str:
    x, w = factor(b, layer.node, 0), factor(b, layer.node, 1)
    y, post = b.vec4_output(layer.output, x.rank - 1), Epilogue.of(b, layer)
    if math.prod(w.shape[:-2]) == 1:
        return _linear(b, x, w.transpose((w.rank - 2, w.rank - 1)), y, post)
    return f"gemm {gemm.multiply(b, x, w, y, post)}"
