"""Reading and writing elements by their positions."""

from __future__ import annotations

import math

from mnnconv.ir import F32, I32, INT_MAX, Const, Node, Value, ops
from mnnconv.runtime.cpu.arithmetic import compute
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.script import PASS_COST
from mnnconv.runtime.planning.layout import dense, scalar
from mnnconv.runtime.planning.movement import gather_one
from mnnconv.runtime.planning.view import Sizes, View


def can_gather(node: Node) -> bool:
    positions = node.inputs[1]
    if not isinstance(positions, Const):
        return positions.dtype == I32
    return int(positions.array.min()) >= -INT_MAX and int(positions.array.max()) <= INT_MAX


def gather(node: Node, b: Builder) -> str:
    """The result keeps the input's order in memory, with the axes of the indices in place of the gathered one."""
    if gather_one(node, b):
        return "view"
    assert isinstance(node.op, ops.Gather)
    x, positions, axis = b[node.inputs[0]], node.inputs[1], node.op.axis
    order, result_order = x.order, list[int]()
    for i in order:
        if i == axis:
            result_order += range(axis, axis + positions.rank)
        else:
            result_order.append(i if i < axis else i + positions.rank - 1)
    y = b.dense_output(node.output, result_order)
    inner = math.prod(x.shape[i] for i in order[order.index(axis) + 1 :])
    _transfer(b, dense(b, x, order), y, positions, x.shape[axis : axis + 1], inner)
    return "gather"


def gather_nd(node: Node, b: Builder) -> str:
    source, positions = node.inputs
    x, depth = dense(b, b[source]), positions.type.sizes[-1]
    _transfer(b, x, b.dense_output(node.output), positions, x.shape[:depth], math.prod(x.shape[depth:]))
    return "gather"


def scatter_nd(node: Node, b: Builder) -> str:
    source, positions, updates = node.inputs
    y, depth = b.dense_output(node.output), positions.type.sizes[-1]
    b.copy(b[source], y)
    _transfer(b, y, dense(b, b[updates]), positions, y.shape[:depth], math.prod(y.shape[depth:]), scatter=True)
    return "scatter"


def can_scatter(node: Node) -> bool:
    """The updates replace, and are not broadcast."""
    source, positions, updates = node.inputs
    return node.op == ops.ScatterND() and can_gather(node) and updates.type == ops.GatherND().infer(source, positions)


def assertion(node: Node, b: Builder) -> str:
    """Reads a table of one element, at a position that is out of range unless the condition holds."""
    x, condition = node.inputs
    position = compute(b, "int_eq", [b[condition], scalar(0, I32)], dtype=I32)
    cell = {"cells": 1, "count": 1, "bytes": F32.itemsize, "depth": 1, "sizes": (1,)}
    b.call("gather", 1, 0, table=scalar(0), list=View.empty(()), indices=position, **cell)
    b[node.output] = b[x]
    return "check"


def _transfer(
    b: Builder, table: View, listed: View, positions: Value, sizes: Sizes, inner: int, scatter: bool = False
) -> None:
    """Of several updates to one cell the last must stay, so a scatter is not shared among threads."""
    indices = dense(b, View.of(positions.array.astype(I32)) if isinstance(positions, Const) else b[positions])
    items = listed.size // inner
    b.call(
        "gather",
        items,
        0 if scatter else items * b.machine.vectors(inner) * PASS_COST,
        table=table,
        list=listed,
        indices=indices,
        cells=math.prod(sizes),
        count=indices.size // len(sizes),
        bytes=inner * table.itemsize,
        scatter=scatter,
        depth=len(sizes),
        sizes=sizes,
    )
