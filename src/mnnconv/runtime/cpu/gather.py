"""Taking elements by their positions along an axis."""

from __future__ import annotations

import math

from mnnconv.ir import I32, Const, Node, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.script import PASS_COST
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import dense


def can_gather(node: Node) -> bool:
    return node.inputs[1].dtype == I32 or isinstance(node.inputs[1], Const)


def gather(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Gather)
    source, positions = node.inputs
    x, axis, added = b[source], node.op.axis, positions.rank
    if isinstance(positions, Const) and positions.array.size == 1:
        index = positions.items[0] % x.shape[axis]
        b[node.output] = x.slice(axis, index, index + 1).split(axis, *positions.type.sizes)
        return "view"
    order = x.order
    x = dense(b, x, order)
    indices = dense(b, Tensor.of(positions.array.astype(I32)) if isinstance(positions, Const) else b[positions])
    renumbered = (range(axis, axis + added) if i == axis else [i if i < axis else i + added - 1] for i in order)
    y = b.dense_output(node.output, [i for group in renumbered for i in group])
    inner = math.prod(x.shape[i] for i in order[order.index(axis) + 1 :])
    items = y.size // inner
    sizes = {"size": x.shape[axis], "count": indices.size, "bytes": inner * x.itemsize}
    b.call("gather", items, items * b.machine.vectors(inner) * PASS_COST, x=x, indices=indices, y=y, **sizes)
    return "gather"
