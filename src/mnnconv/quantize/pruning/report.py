"""What pruning removed, and what that cost."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.quantize.report import OutputReport, Survival


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    op: str
    channels: int
    kept: int


@dataclass(frozen=True)
class PruningReport:
    #: False if a target was missed, or if without one the loss is severe; `failure` then says by how much.
    passed: bool
    failure: str
    calibration_samples: int
    judged_samples: int
    #: Whether the judged samples took no part in the fit. That fails only where there are very few.
    held_out: bool
    skipped_files: int
    #: Of one run on the first sample. A multiply-add counts two.
    flops_before: int
    flops_after: int
    #: Of the float files.
    bytes_before: int
    bytes_after: int
    #: One run in our CPU runtime, on this machine.
    seconds_before: float
    seconds_after: float
    outputs: tuple[OutputReport, ...]
    #: Of a detector.
    detections: Survival | None
    #: Those that lost outputs, in the order in which they run.
    layers: tuple[PrunedLayer, ...]
    #: The fastest run in stock MNN on this machine, if it is installed.
    stock_seconds_before: float | None = None
    stock_seconds_after: float | None = None
