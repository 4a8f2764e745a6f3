"""Grouping a graph's nodes into steps, each of which becomes one kernel call or a few."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from mnnconv.ir import Graph, Node, Value

Builder = TypeVar("Builder")


@dataclass
class Step(Generic[Builder]):
    """`emit` writes the commands, binds the results, and returns how a profile describes them.

    The first of `nodes` names the step. The step runs at the position of its last node, when all inputs are ready, so
    other steps may read only that node's results. An `early` step runs at the position of its first node instead.
    """

    nodes: Sequence[Node]
    emit: Callable[[Builder], str]
    early: bool = False


class Dataflow:
    """Who reads each value, and which nodes already belong to a step."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.results = set(graph.results)
        self.taken: set[Node] = set()
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for x in node.inputs:
                self.readers[x].append(node)

    def sole_reader(self, value: Value) -> Node | None:
        """The node that a value's producer can be fused with: nothing else needs the value, or has taken the node."""
        readers = self.readers[value]
        alone = len(readers) == 1 and value not in self.results and readers[0] not in self.taken
        return readers[0] if alone else None

    def steps(self, step_from: Callable[[Self, Node], Step[Builder]]) -> list[Step[Builder]]:
        """The steps in the order in which they run. `step_from` is called for each node that no step has taken."""
        positions = {node: position for position, node in enumerate(self.graph.nodes)}
        steps = []
        for node in self.graph.nodes:
            if node not in self.taken:
                steps.append(step_from(self, node))
                self.taken.update(steps[-1].nodes)
        return sorted(steps, key=lambda step: (min if step.early else max)(map(positions.__getitem__, step.nodes)))
