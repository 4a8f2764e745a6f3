"""Reverse-mode differentiation of the ops that a transformer is made of. The gradients are IR too."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, Node, Value, build, ops
from mnnconv.ir.graph import ancestors
from mnnconv.ir.op import Composite

# Functions of one number are differentiated by central differences over this distance.
_DELTA = 1 / 64


def gradients(y: Value, seed: Value, sources: Collection[Value]) -> dict[Value, Value]:
    """The gradient of sum(y * seed) at `sources`, and at each value between them and `y`. Shapes must be static."""
    found = {y: seed}
    for node in reversed(list(ancestors([y], stop=lambda x: x in sources))):
        if node.output not in found:
            continue
        outer, varying = found[node.output], [i for i, x in enumerate(node.inputs) if x.dtype == F32 and not x.fixed]
        if isinstance(node.op, Composite):
            inner = gradients(node.op.expand(*node.inputs), outer, set(node.inputs))
            parts = [(x, inner[x]) for x in dict.fromkeys(node.inputs) if x in inner]
        else:
            parts = [(node.inputs[i], _summed_to(_through(node, i, outer), node.inputs[i])) for i in varying]
        for x, part in parts:
            found[x] = found[x] + part if x in found else part
    return found


def _through(node: Node, index: int, outer: Value) -> Value:
    """The gradient at one input of `node`, from the gradient at its output."""
    x, y = node.inputs[index], node.output
    match node.op, index:
        case (ops.Binary("add"), _) | (ops.Broadcast(), 0):
            return outer
        case ops.Binary("mul"), _:
            return outer * node.inputs[1 - index]
        case ops.Unary("neg"), 0:
            return -outer
        case ops.Unary() as function, 0:
            return outer * (function(x + _DELTA) - function(x - _DELTA)) * (0.5 / _DELTA)
        case ops.Select(), 1:
            return ops.Select()(node.inputs[0], outer, 0.0)
        case ops.Dense(act=None), 0:
            return ops.MatMul()(outer, node.inputs[1])
        case ops.MatMul(False, transposed), 0:
            return ops.MatMul(transpose_b=not transposed)(outer, node.inputs[1])
        case ops.MatMul(False, transposed), 1:
            operands = (outer, node.inputs[0]) if transposed else (node.inputs[0], outer)
            return ops.MatMul(transpose_a=True)(*operands)
        case ops.Softmax(axis), 0:
            return y * (outer - build.reduce("sum", outer * y, [axis], keepdims=True))
        case ops.LayerNorm(axis, epsilon, True), 0:
            axes, inner = range(axis, x.rank), outer * node.inputs[1] if node.inputs[1:] else outer
            square = build.reduce("mean", x * x, axes, keepdims=True) + epsilon
            along = build.reduce("mean", inner * x, axes, keepdims=True) / square
            return (inner - x * along) / ops.Unary("sqrt")(square)
        case ops.Reshape() | ops.Squeeze() | ops.Unsqueeze(), 0:
            return outer.reshape(*x.type.sizes)
        case ops.Transpose(perm), 0:
            return outer.transpose(np.argsort(perm).tolist())
        case ops.Concat(axis), _:
            return build.split(outer, axis, [part.dim(axis) for part in node.inputs])[index]
        case ops.Slice((axis,), (1,)), 0:
            start, end, _ = slice(*(bound.items[0] for bound in node.inputs[1:])).indices(x.dim(axis))
            return build.pad(outer, [(start, x.dim(axis) - end) if i == axis else (0, 0) for i in range(x.rank)])
    raise UnsupportedError(f"the gradient of {node.op}")


def _summed_to(gradient: Value, x: Value) -> Value:
    """Undo the broadcasting of `x`."""
    sizes = (1,) * (gradient.rank - x.rank) + x.type.sizes
    axes = [axis for axis, size in enumerate(sizes) if size != gradient.dim(axis)]
    return (build.reduce("sum", gradient, axes) if axes else gradient).reshape(*x.type.sizes)
