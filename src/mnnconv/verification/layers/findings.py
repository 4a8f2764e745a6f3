"""What a comparison of layers finds."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

#: `inherited`: right in itself, but past the limit through its inputs. `rounding`: inexact, as its precision allows.
Status = Literal["ok", "inherited", "rounding", "fault"]
Cause = Literal["file", "translation", "backend", "stock", "rounding", "quantization"]


def status_of(fault: bool, inexact: bool, past_limit: bool) -> Status:
    if fault:
        return "fault"
    if inexact:
        return "rounding"
    return "inherited" if past_limit else "ok"


@dataclass(frozen=True)
class LayerComparison:
    """The piece of a file between tensors that its source has too. An error is None if shapes or NaNs differ."""

    node: str  # the chief one of `source_nodes`
    op: str
    source_nodes: tuple[str, ...]
    file_ops: tuple[str, ...]  # the names of the file's ops that compute it
    tensor: str  # the source's name for its result
    shape: tuple[int | None, ...]
    rel_l2: float | None  # in a run of the whole file
    own_rel_l2: float | None  # when it is fed the source's tensors
    status: Status
    part: str = ""  # the part of the tensor that the own error is of; empty for the whole


@dataclass(frozen=True)
class Amplifier:
    """A layer that is right, but turns a small error in its input into a large one, as Sin and ArgMax can."""

    layer: LayerComparison
    input_rel_l2: float


@dataclass(frozen=True)
class Divergence:
    layer: LayerComparison
    cause: Cause
    explanation: str
    amplifier: Amplifier | None = None


@dataclass(frozen=True)
class Reproducer:
    """The files that hold the diverging layer alone."""

    model: Path
    source: Path
    inputs: Path
    fails: bool = True  # whether they too fail when they are verified


@dataclass(frozen=True)
class Layers:
    """`layers` are in an order in which they can run."""

    layers: tuple[LayerComparison, ...]
    first_divergence: Divergence | None = None
    reproducer: Reproducer | None = None

    @property
    def passed(self) -> bool:
        return not self.failure

    @property
    def failure(self) -> str:
        faults = [layer for layer in self.layers if layer.status == "fault"]
        if not faults:
            return ""
        first = faults[0]
        how = "another shape, or NaN" if first.own_rel_l2 is None else f"its own relative L2 is {first.own_rel_l2:.2e}"
        where = f" in its part {first.part}" if first.part else ""
        others = f", and {len(faults) - 1} more after it" if len(faults) > 1 else ""
        return f"layer {first.node!r} differs from the source ({how}{where}){others}"
