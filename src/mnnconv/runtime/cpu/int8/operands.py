"""The two ends of an int8 kernel: the bytes that it reads, and how it rounds what it writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.ir import I8, U8, Node, Value, ops
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.fusion import NO_CLIP
from mnnconv.schema.int8.grid import Grid


def byte_type(machine: Machine) -> np.dtype:
    """That of activations: `byte` in `bytes.h`."""
    return I8 if machine.isa == "neon" else U8


def is_bytes(x: Value) -> bool:
    """Whether `x` is dequantized from bytes with one scale, which are computed in each run."""
    return isinstance(x.op, ops.Dequantize) and Grid.of(x) is not None


@dataclass(frozen=True)
class QuantizedInput:
    """The value (integers - zero) * scale."""

    integers: Value
    scale: float
    zero: int

    @staticmethod
    def of(x: Value) -> QuantizedInput:
        integers, scale, zero = x.inputs
        return QuantizedInput(integers, scale.items[0], zero.items[0])


@dataclass(frozen=True)
class OutputStage:
    """A node with the clip and the Quantize after it. Without a Quantize there is no `grid`, and it ends in floats."""

    nodes: list[Node]
    clip: ops.Clip
    grid: Grid | None

    @staticmethod
    def of(flow: Dataflow, node: Node) -> OutputStage:
        """`node` may be the clip or the Quantize itself."""
        nodes, clip = [node], node.op if isinstance(node.op, ops.Clip) else getattr(node.op, "act", None)
        reader = flow.sole_reader(node.output)
        if not clip and reader and isinstance(reader.op, ops.Clip):
            nodes.append(reader)
            clip, reader = reader.op, flow.sole_reader(reader.output)
        if reader and is_rounding(reader):
            nodes.append(reader)
        return OutputStage(nodes, clip or NO_CLIP, Grid.of(nodes[-1].output))

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def step(self) -> float:
        """The unit in which the kernel counts results."""
        return self.grid.scale if self.grid else 1

    @property
    def rounding(self) -> dict[str, Any]:
        """A C `rounding`."""
        if not self.grid:
            return {"low": self.clip.low, "high": self.clip.high, "floats": True}
        grid = self.grid.within(self.clip)
        return {"low": grid.low - grid.zero, "high": grid.high - grid.zero, "zero": self.output.inputs[2].items[0]}

    def describe(self, kernel: str) -> str:
        return f"int8 {kernel}" if self.grid else f"int8 {kernel} to float"


def is_rounding(node: Node) -> bool:
    """A Quantize to bytes with one scale."""
    return isinstance(node.op, ops.Quantize) and Grid.of(node.output) is not None
