"""What a quantization did and what it cost. Every figure is finite, so that JSON can hold it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

#: "int8" has static ranges, "dynamic" rounds its input at run time, and "weights" computes in float.
Mode = Literal["int8", "dynamic", "weights", "float"]

_MAX_DECIBELS = 200.0


def decibels(noise: float) -> float:
    """The signal-to-noise ratio, from noise power over signal power."""
    if not noise < math.inf:
        return -_MAX_DECIBELS
    return min(max(-10 * math.log10(noise), -_MAX_DECIBELS), _MAX_DECIBELS) if noise > 0 else _MAX_DECIBELS


@dataclass(frozen=True)
class OutputReport:
    """An output of a quantized model against the float model's."""

    name: str
    #: Both are those of the output's worst part, which `part` names.
    sqnr_db: float
    rel_l2: float
    #: The mean over the samples, and for embeddings over their vectors.
    cosine: float
    #: How often the largest score is the same one; None where the output holds no scores of classes.
    agreement: float | None = None
    #: A cautious forecast of the agreement on other data, made only for an agreement target.
    expected_agreement: float | None = None
    #: As in `[:, 4:84] (from 'scores')`; empty for the whole output.
    part: str = ""

    @property
    def subject(self) -> str:
        """The output and its worst part, for a message."""
        return f"{self.name!r} {self.part}".rstrip()


@dataclass(frozen=True)
class Survival:
    """Of the detections that the float model `found`, how many the quantized one `kept`; and how many it `added`."""

    found: int
    kept: int
    added: int

    @property
    def share(self) -> float | None:
        return self.kept / self.found if self.found else None


@dataclass(frozen=True)
class LayerReport:
    name: str
    op: str
    mode: Mode
    #: Why a layer is float: "skipped", "sensitive", "target", "speed", or "loss" to avoid a severe one.
    reason: str = ""
    #: At the layer's result, from its own rounding alone.
    sqnr_db: float | None = None
    #: At the layer's result, with the noise of all the layers before it.
    accumulated_sqnr_db: float | None = None
    #: At the model's outputs, from this layer's rounding alone, where that was measured.
    output_sqnr_db: float | None = None


@dataclass(frozen=True)
class Report:
    #: False if an accuracy target was missed, or if without one the loss is severe; `failure` then says by how much.
    passed: bool
    failure: str
    method: str
    calibration_samples: int
    judged_samples: int
    #: Whether the judged samples took no part in calibration. That fails only where there are very few.
    held_out: bool
    skipped_files: int
    float_bytes: int
    int8_bytes: int
    #: One run in our CPU runtime, on this machine.
    float_seconds: float
    int8_seconds: float
    outputs: tuple[OutputReport, ...]
    #: In the order in which they run.
    layers: tuple[LayerReport, ...]
    #: The memory mode that an app must give stock MNN, for dynamic layers to compute in int8.
    stock_memory: Literal["normal", "low"] = "normal"
    #: None unless the model is a detector.
    detections: Survival | None = None
    #: The fastest run in stock MNN on this machine, if it is installed. The int8 file runs in `stock_memory`.
    stock_float_seconds: float | None = None
    stock_int8_seconds: float | None = None
    #: If `stock_memory` is "low": the int8 file without that setting.
    stock_normal_memory_seconds: float | None = None

    def worst_layers(self, count: int) -> list[LayerReport]:
        """Of the quantized ones: by their effect on the outputs if that is known for all, else by their own."""
        layers = [layer for layer in self.layers if layer.mode != "float" and layer.sqnr_db is not None]
        measured = all(layer.output_sqnr_db is not None for layer in layers)
        return sorted(layers, key=lambda layer: (layer.output_sqnr_db if measured else layer.sqnr_db) or 0)[:count]
