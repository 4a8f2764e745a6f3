"""What a comparison of layers finds."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

#: `inherited`: right in itself, but past the limit through its inputs. `rounding`: inexact, as its precision allows.
Status = Literal["ok", "inherited", "rounding", "fault"]
Cause = Literal["file", "translation", "backend", "rounding", "quantization"]


@dataclass(frozen=True)
class LayerComparison:
    """The piece of a file between tensors that its source has too. An error is None if shapes or NaNs differ."""

    node: str  # the chief one of `source_nodes`
    op: str
    source_nodes: tuple[str, ...]
    file_ops: tuple[str, ...]  # the names of the file's ops that compute it
    tensor: str  # the source's name for its result
    shape: tuple[int, ...]
    rel_l2: float | None  # in a run of the whole file
    own_rel_l2: float | None  # when it is fed the source's tensors
    status: Status


@dataclass(frozen=True)
class Divergence:
    layer: LayerComparison
    cause: Cause
    explanation: str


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
        return not any(layer.status == "fault" for layer in self.layers)
