"""The inner tensors of a run, a batch at a time. Those of a speech model take many gigabytes together."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from mnnconv.ir import Graph, Type, Value, ancestors, ops
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.executor import Executor
from mnnconv.verification.layers.pieces import Piece

T = TypeVar("T")

BATCH_BYTES = 128 << 20


def frontier(values: Iterable[Value], given: Container[Value]) -> set[Value]:
    """Those of `given` that `values` are, or are computed from directly."""
    values = list(values)
    nodes = ancestors(values, lambda x: x.fixed or x in given)
    return {x for x in (*values, *(x for node in nodes for x in node.inputs)) if x in given}


class BatchedRun:
    """One run of `graph` that goes on from batch to batch. `held` has its inputs, and the tensors not yet released."""

    def __init__(self, graph: Graph, arrays: Sequence[np.ndarray], backends: Sequence[Backend]) -> None:
        self.graph, self.backends = graph, backends
        self._arrays = arrays
        self.held = dict(zip(graph.inputs, arrays, strict=True))

    def batches(self, values: Sequence[Value]) -> list[list[Value]]:
        """`values` in order, in groups of at most `BATCH_BYTES`, or of one tensor."""
        batches: list[list[Value]] = []
        room = 0
        for y, size in zip(values, self._sizes(values), strict=True):
            if size > room or not batches:
                batches.append([])
                room = BATCH_BYTES
            batches[-1].append(y)
            room -= size
        return batches

    def _sizes(self, values: Sequence[Value]) -> list[int]:
        """In bytes. Shapes that depend on the data take a run."""
        shapes = Graph.positional(self.graph.inputs, [ops.Shape()(y) for y in values])
        found = Executor(shapes, self.backends).run(self._arrays)
        return [math.prod(shape.tolist()) * y.dtype.itemsize for y, shape in zip(values, found, strict=True)]

    def compute(self, batch: Sequence[Value]) -> None:
        piece = Piece.making(batch, self.held)
        arrays = [self.held[x] for x in piece.reads]
        inputs = [Value(Type.of(array)) for array in arrays]
        mapping = piece.replayed(inputs)
        graph = Graph.positional(inputs, [mapping.get(y, y) for y in batch])
        self.held.update(zip(batch, Executor(graph, self.backends).run(arrays), strict=True))

    def release(self, remaining: Iterable[Value]) -> None:
        """Drop the tensors that none of `remaining` needs."""
        self.held = kept(self.held, {*frontier(remaining, self.held), *self.graph.inputs})


def kept(tensors: Mapping[Value, T], needed: Container[Value]) -> dict[Value, T]:
    return {x: item for x, item in tensors.items() if x in needed}
