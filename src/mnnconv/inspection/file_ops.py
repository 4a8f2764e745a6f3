"""The ops of a file as a backend meets them, with the types and the producers of their inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, Dim, Type
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import from_blob
from mnnconv.schema.session_api import READ_ONLY_SHAPES

#: The op types whose table names one member of a family, such as ERF.
FAMILIES = ("BinaryOp", "UnaryOp", "Reduction")
_PICKING = ("Concat", "Reshape", "StridedSlice", "TopKV2")
_UNKNOWN = Type(F32, ())


@dataclass(frozen=True)
class FileOp:
    op: t.Op
    inputs: Sequence[Type]
    #: The op that produces each input, or None for an input of a subgraph.
    producers: Sequence[t.Op | None]
    #: Whether each output is read by an op or is an output of the graph.
    used: Sequence[bool]
    #: The body, if the op is a loop.
    body: t.SubGraphProto | None = None
    #: The op that computed the elements of the first input, which others may have moved or picked from since.
    origin: t.Op | None = None

    @property
    def kernel(self) -> str:
        return kernel_name(self.op)

    @property
    def first(self) -> Type:
        return self.inputs[0] if self.inputs else _UNKNOWN

    @property
    def rank(self) -> int:
        return len(self.first.shape)

    def size(self, axis: int) -> Dim:
        """Of the first input. An axis that it lacks has size 1."""
        return self.first.shape[axis] if -self.rank <= axis < self.rank else 1

    def produced_by(self, index: int) -> str:
        """The kernel name of the op that produces an input, or "" if there is none."""
        producer = self.producers[index] if index < len(self.producers) else None
        return kernel_name(producer) if producer else ""

    def constant(self, index: int) -> np.ndarray | None:
        producer = self.producers[index] if index < len(self.producers) else None
        return from_blob(producer.main) if producer and isinstance(producer.main, t.Blob) else None

    def integer(self, index: int) -> int | None:
        """The value of an input that is a constant of one element."""
        array = self.constant(index)
        return int(array.item()) if array is not None and array.size == 1 else None


def kernel_name(op: t.Op) -> str:
    """The op's type, followed by the member of a family, as in "UnaryOp ERF"."""
    match op.main:
        case t.BinaryOp(opType=member) | t.UnaryOp(opType=member) | t.ReductionParam(operation=member):
            if op.type in FAMILIES:  # a scatter has a BinaryOp's table too
                return f"{op.type} {member}"
    return op.type


def run_time_ops(
    graph: t.SubGraphProto, types: Mapping[int, Type], subgraphs: Sequence[t.SubGraphProto]
) -> Iterator[FileOp]:
    """The ops that depend on the values of an input. Stock computes the others ahead, on the CPU."""
    producers = {index: op for op in graph.nodes for index in op.outputIndexes}
    origins = dict(producers)
    bodies = {subgraph.name: subgraph for subgraph in subgraphs}
    read = {*graph.outputs, *(index for op in graph.nodes for index in op.inputIndexes)}
    varying = set(graph.inputs)
    for op in graph.nodes:
        if op.type == "Input":
            varying.update(op.outputIndexes)
        elif op.type not in READ_ONLY_SHAPES and not varying.isdisjoint(op.inputIndexes):
            varying.update(op.outputIndexes)
            inputs = [types.get(index, _UNKNOWN) for index in op.inputIndexes]
            body = bodies.get(op.main.body_graph) if isinstance(op.main, t.WhileParam) else None
            used = [index in read for index in op.outputIndexes]
            origin = origins.get(op.inputIndexes[0])
            if origin and op.type in _PICKING:
                origins.update(dict.fromkeys(op.outputIndexes[:1], origin))
            yield FileOp(op, inputs, [producers.get(index) for index in op.inputIndexes], used, body, origin)
