"""Runs a file op by op in NumPy, with a chosen set of its ops in float16."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.ir import F32, Const, Graph, Node, ShapeError, Type, Value, constant, ops, rewrite, specialize
from mnnconv.runtime.feeds import arrange
from mnnconv.verification.float16 import arithmetic

#: Is called with each node that runs in float32, its inputs and its results.
Watcher = Callable[[Node, Sequence[np.ndarray], Sequence[np.ndarray]], None]


class Simulator:
    """`candidates` are the nodes that stock computes in float16, in the order in which they run."""

    def __init__(self, path: Path, feeds: Mapping[str, np.ndarray]) -> None:
        graph = schema.read(path, as_written=True, fed={name: x.shape for name, x in feeds.items()}).graph
        self.inputs = arrange(graph.inputs, feeds)
        self.graph = rewrite(specialize(graph, [Type.of(array) for array in self.inputs]), _as_stock_expands)
        net = schema.load(path, weights=False)
        every_op = [*net.oplists, *(op for subgraph in net.subgraphs for op in subgraph.nodes)]
        self._file_ops = {op.name: op.type for op in every_op if op.name}
        nodes = [node for node in self.graph.all_nodes() if not node.output.fixed]
        in_int8 = {node.name for node in nodes if isinstance(node.op, ops.Quantize) and node.name}
        self.candidates = [
            node
            for node in nodes
            if node.name not in in_int8 and arithmetic.has_float16_kernel(node, self.file_op(node))
        ]

    def file_op(self, node: Node) -> str:
        """The type of the op of the file that a node came from."""
        return self._file_ops.get(node.name, type(node.op).__name__)

    def run(self, halves: Collection[Node] = (), watch: Watcher | None = None) -> dict[str, np.ndarray]:
        """The outputs, with the nodes `halves` in float16."""
        with np.errstate(all="ignore"):
            results = _Run(self, halves, watch).graph(self.graph, self.inputs)
        return dict(zip(self.graph.outputs, results, strict=True))


def _as_stock_expands(node: Node) -> Value | None:
    """Stock makes LRN of other ops, so its squares are stored."""
    return node.op.expand(*node.inputs) if isinstance(node.op, ops.LRN) else None


class _Run:
    def __init__(self, simulator: Simulator, halves: Collection[Node], watch: Watcher | None) -> None:
        self._simulator, self._halves, self._watch = simulator, set(halves), watch

    def graph(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        unread = graph.use_counts()

        def read(x: Value) -> np.ndarray:
            if x.fixed:
                return np.asarray(constant(x))
            unread[x] -= 1
            return arrays[x] if unread[x] else arrays.pop(x)

        for node in graph.nodes:
            if not node.output.fixed:
                results = self._node(node, [read(x) for x in node.inputs])
                arrays.update(zip(node.outputs, results, strict=True))
        return [read(y) for y in graph.results]

    def _node(self, node: Node, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if isinstance(node.op, ops.Control):
            return node.op.run(self.graph, *arrays)
        _check_shapes(node, arrays)
        if node in self._halves:
            converted = list(map(self._converted, node.inputs, arrays))
            return arithmetic.compute(node, converted, self._simulator.file_op(node))
        is_comparison = isinstance(node.op, ops.Binary) and node.op.kind in ops.COMPARISONS
        if is_comparison and any(map(self._holds_float16, node.inputs)):
            # A comparison is in float32, but the Module API holds every constant in float16.
            arrays = list(map(self._converted, node.inputs, arrays))
        results = node.op.compute(arrays)
        if self._watch:
            self._watch(node, arrays, results)
        return results

    def _holds_float16(self, x: Value) -> bool:
        """A float32 op that picks among float16 values gives such values too."""
        op = x.op
        if isinstance(op, ops.TopK) or (isinstance(op, ops.Reduce) and op.kind in ("max", "min")):
            return self._holds_float16(x.inputs[0])
        return x.node in self._halves

    def _converted(self, x: Value, array: np.ndarray) -> np.ndarray:
        return array if x.node in self._halves or x.dtype != F32 else arithmetic.saturated(array)


def _check_shapes(node: Node, arrays: Sequence[np.ndarray]) -> None:
    """Those that depend on the data, which float16 may have changed."""
    if not all(t.static for t in (*node.types, *(x.type for x in node.inputs))):
        try:
            node.op.types(*map(Const, arrays))
        except ShapeError as error:
            raise ShapeError(f"node {node.name!r}: {error}") from None
