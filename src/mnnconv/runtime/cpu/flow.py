"""Steps and their grouping, for the CPU."""

from __future__ import annotations

from mnnconv.ir import Graph
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.planning import flow

Step = flow.Step[Builder]


class Flow(flow.Flow):
    """What is worth fusing depends on the machine."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        super().__init__(graph)
        self.machine = machine
