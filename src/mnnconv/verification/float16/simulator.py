"""Runs a file op by op in NumPy, with a chosen set of its ops in float16."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.ir import F32, Const, Graph, Node, ShapeError, Type, Value, constant, ops, rewrite, specialize
from mnnconv.runtime.feeds import arrange
from mnnconv.verification.float16 import arithmetic

#: Is called with each node, its inputs and its results.
Watcher = Callable[[Node, Sequence[np.ndarray], Sequence[np.ndarray]], None]


class Simulator:
    """`candidates` are the nodes that stock computes in float16, in the order in which they run."""

    def __init__(self, path: Path, feeds: Mapping[str, np.ndarray]) -> None:
        graph = schema.read(path).graph
        self.inputs = arrange(graph.inputs, feeds)
        self.graph = rewrite(specialize(graph, [Type.of(array) for array in self.inputs]), _as_stock_expands)
        net = schema.load(path, weights=False)
        every_op = [*net.oplists, *(op for subgraph in net.subgraphs for op in subgraph.nodes)]
        self.file_ops = {op.name: op.type for op in every_op if op.name}
        nodes = [node for node in self.graph.all_nodes() if not node.output.fixed]
        in_int8 = {node.name for node in nodes if isinstance(node.op, ops.Quantize) and node.name}
        self.candidates = [
            node
            for node in nodes
            if node.name not in in_int8 and arithmetic.has_float16_kernel(node, self.file_ops.get(node.name, ""))
        ]

    def run(self, halves: Container[Node] = (), watch: Watcher | None = None) -> dict[str, np.ndarray]:
        """The outputs, with the nodes `halves` in float16."""
        with np.errstate(all="ignore"):
            return dict(zip(self.graph.outputs, _run(self.graph, self.inputs, halves, watch), strict=True))


def _as_stock_expands(node: Node) -> Value | None:
    """Stock makes LRN of other ops, so its squares are stored."""
    return node.op.expand(*node.inputs) if isinstance(node.op, ops.LRN) else None


def _run(
    graph: Graph, inputs: Sequence[np.ndarray], halves: Container[Node], watch: Watcher | None
) -> list[np.ndarray]:
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    unread = graph.use_counts()

    def read(x: Value) -> np.ndarray:
        if x.fixed:
            return np.asarray(constant(x))
        unread[x] -= 1
        return arrays[x] if unread[x] else arrays.pop(x)

    for node in graph.nodes:
        if node.output.fixed:
            continue
        given = [read(x) for x in node.inputs]
        if isinstance(node.op, ops.Control):
            results = node.op.run(lambda body, arguments: _run(body, arguments, halves, watch), *given)
        else:
            _check_shapes(node, given)
            results = in_float16(node, given, halves) if node in halves else node.op.compute(given)
            if watch:
                watch(node, given, results)
        arrays.update(zip(node.outputs, results, strict=True))
    return [read(y) for y in graph.results]


def in_float16(node: Node, arrays: Sequence[np.ndarray], halves: Container[Node] = ()) -> Sequence[np.ndarray]:
    """An input is converted first, unless one of `halves` made it."""
    converted = [
        arithmetic.saturated(array) if x.dtype == F32 and x.node not in halves else array
        for x, array in zip(node.inputs, arrays, strict=True)
    ]
    return arithmetic.compute(node, converted)


def _check_shapes(node: Node, arrays: Sequence[np.ndarray]) -> None:
    """Those that depend on the data, which float16 may have changed."""
    if not all(t.static for t in (*node.types, *(x.type for x in node.inputs))):
        try:
            node.op.types(*map(Const, arrays))
        except ShapeError as error:
            raise ShapeError(f"node {node.name!r}: {error}") from None
