"""Which nodes a backend runs, and the function that makes a step of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from mnnconv.ir import F32, Const, LateConst, Node, Op, ops
from mnnconv.runtime.planning import movement
from mnnconv.runtime.planning.dataflow import Builder, Dataflow, Step

Flow = TypeVar("Flow", bound=Dataflow)

ELEMENTWISE = (ops.Unary, ops.Binary, ops.Select, ops.Clip, ops.LeakyRelu, ops.Elu, ops.ChannelAffine, ops.PRelu)


class Entry(NamedTuple):
    """How a backend runs one op. `dtypes` are those that the op's data may have."""

    step: Callable[[Any, Node], Step[Any]]
    dtypes: Collection[np.dtype] = (F32,)
    condition: Callable[[Node], bool] = lambda node: True


@dataclass(frozen=True, kw_only=True)
class Registry(Generic[Flow, Builder]):
    #: By the exact class of the op, so that a subclass with another meaning is not taken for its base.
    entries: Mapping[type[Op], Entry]
    #: Patterns of several ops. Each is tried at the first node of its pattern, before that node's own entry.
    fusions: Sequence[Callable[[Flow, Node], Step[Builder] | None]]
    #: The dtypes of the tensors that the backend can hold. A constant parameter may have any.
    dtypes: Collection[np.dtype]
    max_rank: int
    max_elements: int

    def supports(self, node: Node) -> bool:
        entry = self.entries.get(type(node.op))
        if entry is None:
            return False
        for x in node.inputs[node.op.data]:
            if x.dtype not in entry.dtypes:
                return False
        shapes: list[Any] = [t.shape for t in node.types]
        for x in node.inputs:
            if x.dtype not in self.dtypes and not isinstance(x, Const | LateConst):
                return False
            shapes.append(x.shape)
        for shape in shapes:
            if len(shape) > self.max_rank or math.prod(shape) > self.max_elements:
                return False
        return entry.condition(node)

    def step_from(self, flow: Flow, node: Node) -> Step[Builder]:
        for match in self.fusions:
            if step := match(flow, node):
                return step
        return self.entries[type(node.op)].step(flow, node)


def unfused(emit: Callable[[Node, Builder], str]) -> Callable[[Dataflow, Node], Step[Builder]]:
    """The step of an op that is fused with nothing."""
    return lambda flow, node: Step([node], partial(emit, node))


def constant_parameters(node: Node) -> bool:
    return all(isinstance(x, Const | LateConst) for x in node.inputs[1:])


def movement_entries(dtypes: Collection[np.dtype], max_rank: int) -> dict[type[Op], Entry]:
    """The ops that need only views and a backend's `copy`."""
    return {
        ops.Transpose: Entry(unfused(movement.transpose), dtypes),
        ops.Broadcast: Entry(unfused(movement.broadcast), dtypes),
        ops.Slice: Entry(unfused(movement.strided_slice), dtypes, constant_parameters),
        ops.Concat: Entry(unfused(movement.concat), dtypes),
        ops.Tile: Entry(unfused(movement.tile), dtypes, lambda node: 2 * node.inputs[0].rank <= max_rank),
        ops.Pad: Entry(unfused(movement.pad), dtypes, movement.can_pad),
        **dict.fromkeys([ops.Reshape, ops.Squeeze, ops.Unsqueeze], Entry(unfused(movement.reshape), dtypes)),
    }
