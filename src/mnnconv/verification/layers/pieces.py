"""A few ops of a graph, run apart from the rest."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import Graph, Node, ShapeError, Type, Value, ancestors, ops, replay
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.executor import Executor
from mnnconv.verification.layers.noise import Noise


@dataclass(frozen=True)
class Piece:
    """The `nodes` that compute `result` from `reads`."""

    nodes: tuple[Node, ...]
    reads: tuple[Value, ...]
    result: Value

    @staticmethod
    def ending_at(result: Value, given: Container[Value]) -> Piece:
        return Piece.making([result], given)

    @staticmethod
    def making(results: Sequence[Value], given: Container[Value]) -> Piece:
        """A piece that computes all of `results`. Its `result` is the last."""
        wanted = set(results)
        nodes = tuple(ancestors(results, lambda x: x.fixed or (x in given and x not in wanted)))
        made = set(nodes)
        inputs = (x for node in nodes for x in node.inputs if not x.fixed)
        reads = (x for x in inputs if x in given or x.node not in made)
        return Piece(nodes, tuple(dict.fromkeys(reads)), results[-1])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.nodes if node.name))

    def applied(self, arguments: Sequence[Value]) -> Value:
        """Its result from other values."""
        return self.replayed(arguments)[self.result]

    def replayed(self, arguments: Sequence[Value]) -> dict[Value, Value]:
        """What each of its values becomes. An input that was on an int8 grid is put back on it."""
        given = {x: _rounded_like(x, argument) for x, argument in zip(self.reads, arguments, strict=True)}
        mapping = dict(given)
        for node in self.nodes:
            replay([node], mapping)
            mapping |= {y: given[y] for y in node.outputs if y in given}
        return mapping

    def run(
        self, arrays: Mapping[Value, np.ndarray], backends: Sequence[Backend], noise: Noise | None = None
    ) -> np.ndarray | None:
        """None if the arrays do not fit it."""
        given = [arrays[x] for x in self.reads]
        inputs = [Value(Type.of(array)) for array in given]
        try:
            graph = Graph.positional(inputs, [self.applied(inputs)])
            if noise:
                graph, given = noise.added(graph, given)
            return Executor(graph, backends).run(given)[0]
        except ShapeError:
            return None


def _rounded_like(model: Value, x: Value) -> Value:
    if isinstance(model.op, ops.Dequantize) and all(parameter.fixed for parameter in model.inputs[1:]):
        return model.op(ops.Quantize(model.op.axis)(x, *model.inputs[1:]), *model.inputs[1:])
    return x
