"""Running a graph: a plan for each set of input shapes, made on first use and kept."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv import passes
from mnnconv.ir import Graph, Type, ops, specialize
from mnnconv.runtime.backend import Backend, Program, Timing
from mnnconv.runtime.host import HostProgram, read
from mnnconv.runtime.partition import Piece, expand_composites, partition

MAX_PLANS = 16

# What follows a value-dependent shape is planned again for each new shape only if it holds one of these.
# Otherwise it is light work on a few boxes or indices, which NumPy finishes sooner than a plan is made.
_HEAVY = (ops.Windowed, ops.Dense, ops.MatMul, ops.Recurrent, ops.Resize)


class Executor:
    """Nodes run on the first of `backends` that supports them, and through NumPy if none does. Not thread-safe."""

    def __init__(self, graph: Graph, backends: Sequence[Backend]) -> None:
        self.graph = graph
        self.backends = backends
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> Plan:
        key = tuple(shapes)
        plan = self._plans.pop(key, None) or Plan(self._specialized(key), self.backends)
        self._plans[key] = plan  # a dict keeps its order, so the first is the least recently used
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def run(self, arrays: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        """The outputs, each of which owns its memory."""
        rest: Executor | None = self
        results = list(arrays)
        while rest is not None:
            plan = rest.plan([array.shape for array in results])
            results, rest = plan.run(results, timings), plan.rest
        return results

    def _specialized(self, shapes: Sequence[tuple[int, ...]]) -> Graph:
        graph = self.graph
        types = [Type(x.dtype, shape) for x, shape in zip(graph.inputs, shapes, strict=True)]
        if types != [x.type for x in graph.inputs]:
            graph = specialize(graph, types)
        return passes.tidy(expand_composites(graph, self.backends))


class Plan:
    """Compiled pieces, run in order. If there is a `rest`, `run` gives its inputs and it gives the outputs."""

    def __init__(self, graph: Graph, backends: Sequence[Backend]) -> None:
        self._inputs = graph.inputs
        self._backends = backends
        self.pieces, rest = partition(graph, backends)
        self._results = graph.results
        self.rest: Executor | None = None
        if rest and any(isinstance(node.op, _HEAVY) for node in rest.graph.nodes):
            self.rest, self._results = Executor(rest.graph, backends), rest.reads
        elif rest:
            self.pieces.append(rest)
        self._programs = [self._compile(piece) for piece in self.pieces]
        fresh = {y for piece in self.pieces if piece.backend for y in piece.makes}
        self._borrowed = [i for i, y in enumerate(self._results) if y not in fresh or y in self._results[:i]]

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None) -> list[np.ndarray]:
        arrays = dict(zip(self._inputs, inputs, strict=True))
        for piece, program in zip(self.pieces, self._programs, strict=True):
            arguments = [np.asarray(arrays[x], order="C") for x in piece.reads]
            arrays.update(zip(piece.makes, program.run(arguments, timings), strict=True))
        results = read(self._results, arrays)
        if self.rest is None:
            for i in self._borrowed:
                results[i] = np.array(results[i], order="C")
        return results

    def _compile(self, piece: Piece) -> Program:
        if piece.backend:
            return piece.backend.compile(piece.graph)
        executors = {g: Executor(g, self._backends) for node in piece.graph.nodes for g in node.op.subgraphs}
        return HostProgram(piece.graph, lambda graph, arrays, timings: executors[graph].run(arrays, timings))
