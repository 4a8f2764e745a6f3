"""The options of quantization-aware training."""

from __future__ import annotations

from pathlib import Path

from mnnconv.pipeline.options.inputs import ImageOptions
from mnnconv.pipeline.options.kinds import File, Integer, Names, Text
from mnnconv.pipeline.options.quantization import QuantizationOptions
from mnnconv.quantize.settings import Quantization


class TrainingOptions(ImageOptions):
    """Those of `QuantizationOptions` that say where the scales start."""

    data: File[Path | None] = QuantizationOptions.data
    samples: Integer[int | None] = QuantizationOptions.samples
    skip: Names = QuantizationOptions.skip
    method: Text[str] = QuantizationOptions.method
    threads: Integer[int | None] = QuantizationOptions.threads

    def quantization(self) -> Quantization:
        return QuantizationOptions.of(self.stated).quantization()
