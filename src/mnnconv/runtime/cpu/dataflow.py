"""Steps and their grouping, for the CPU."""

from __future__ import annotations

from mnnconv.ir import Graph
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.planning import dataflow

Step = dataflow.Step[Builder]


class Dataflow(dataflow.Dataflow):
    """It also has the machine, which decides what is worth fusing."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        super().__init__(graph)
        self.machine = machine
