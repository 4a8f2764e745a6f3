"""Running nodes one by one through their NumPy meaning: the reference backend, and the fallback for rare ops."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from mnnconv.ir import Const, Graph, Node, ShapeError, Type, Value, ops
from mnnconv.runtime.backend import EagerBackend, Timing, flops
from mnnconv.runtime.binding import Binding

#: Runs the subgraph of an If or a Loop.
SubgraphRunner = Callable[[Graph, Sequence[np.ndarray], "list[Timing] | None"], Sequence[np.ndarray]]


class HostProgram:
    """Unlike a backend's program it takes any shapes, and its outputs may be views of inputs or constants."""

    def __init__(self, graph: Graph, run_subgraph: SubgraphRunner, eager: EagerBackend | None = None) -> None:
        self._graph = graph
        self._run_subgraph = run_subgraph
        self._eager_kernels = {node: eager.eager_kernel(node) for node in graph.nodes} if eager else {}
        self._outputs = [node.outputs for node in graph.nodes]
        last_reader = {x: node for node in graph.nodes for x in node.inputs if not isinstance(x, Const)}
        self._expiring: dict[Node, list[Value]] = {node: [] for node in graph.nodes}
        for x in last_reader.keys() - set(graph.results):
            self._expiring[last_reader[x]].append(x)

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        arrays = dict(zip(self._graph.inputs, inputs, strict=True))
        for node, outputs in zip(self._graph.nodes, self._outputs, strict=True):
            try:
                results = self._step(node, read(node.inputs, arrays), timings)
            except ShapeError as error:
                raise ShapeError(f"node {node.name!r}: {error}") from None
            arrays.update(zip(outputs, results, strict=True))
            for x in self._expiring[node]:
                del arrays[x]
        return read(self._graph.results, arrays)

    def bind(self, binding: Binding) -> None:
        """The sizes are those of the arrays."""

    def _step(self, node: Node, arrays: list[np.ndarray], timings: list[Timing] | None) -> Sequence[np.ndarray]:
        if isinstance(node.op, ops.Control):
            return node.op.run(lambda graph, arguments: self._run_subgraph(graph, arguments, timings), *arrays)
        if not all(t.static for t in (*node.types, *(x.type for x in node.inputs))):
            node.op.types(*map(Const, arrays))  # the checks that had to wait for the real shapes
        start, eager = time.perf_counter(), self._eager_kernels.get(node)
        results = (eager.compute(*arrays),) if eager else node.op.compute(arrays)
        if timings is not None:
            seconds = time.perf_counter() - start
            ran = Node(node.op, tuple(map(Const, arrays)), tuple(map(Type.of, results)), node.name)
            op, (kernel, backend) = type(node.op).__name__, eager[:2] if eager else ("numpy", "reference")
            timings.append(Timing(node.name, op, kernel, backend, results[0].shape, flops(ran), seconds))
        return results


def read(values: Sequence[Value], arrays: dict[Value, np.ndarray]) -> list[np.ndarray]:
    return [x.array if isinstance(x, Const) else arrays[x] for x in values]
