"""The options of int8 quantization."""

from __future__ import annotations

from pathlib import Path

from mnnconv.errors import UsageError
from mnnconv.pipeline.options import parsers
from mnnconv.pipeline.options.inputs import ImageOptions
from mnnconv.pipeline.options.kinds import File, Integer, Names, Switch, Text, Value
from mnnconv.quantize.settings import METHODS, SCHEMES, Quantization


class AccuracyOptions(ImageOptions, section="Accuracy"):
    """The data that the loss of a smaller model is measured on, the limits on that loss, and the steps against it."""

    data: File[Path | None] = File("--data", "Real inputs: a folder of images or samples, or an .npy or .npz file.")
    min_agreement: Value[float | None] = Value(
        "--min-agreement",
        "Keep layers in float, or in more bits, until top-1 agrees this often, as in 0.95.",
        parsers.share,
        metavar="SHARE",
    )
    min_sqnr: Value[float | None] = Value(
        "--min-sqnr", "The same for each output's signal-to-noise ratio.", parsers.number, metavar="DB"
    )
    equalize: Switch = Switch("--equalize", "With 0, do not even out the channels' ranges.", default=True)
    bias_correction: Switch = Switch("--bias-correction", "With 0, keep the biases.", default=True)
    compensate: Switch = Switch("--compensate", "With 0, round each weight to the nearest.", default=True)


class CalibrationOptions(AccuracyOptions, section="Calibration"):
    samples: Integer[int | None] = Integer("--samples", "Use at most N samples, spread over the data.")
    validation: File[Path | None] = File(
        "--validation", "Samples to judge on; by default some of the data are held back."
    )
    threads: Integer[int | None] = Integer("-t --threads", "How many threads compute; by default one for each core.")


class QuantizationOptions(CalibrationOptions, section="Calibration"):
    skip: Names = Names("--skip", "Layers to leave in float: names or patterns, with commas.")
    scheme: Text[str] = Text(
        "--scheme",
        "Round activations to static ranges, dynamically, or not at all (weights); auto chooses for each layer.",
        choices=SCHEMES,
        default=SCHEMES[0],
    )
    method: Text[str] = Text(
        "--method", f"How ranges are chosen; {METHODS[0]} by default.", choices=METHODS, default=METHODS[0]
    )
    spare: Switch = Switch("--spare", "With 0, quantize even the few layers that make most of the error.", default=True)

    def quantization(self) -> Quantization:
        if self.data is None:
            raise UsageError(f"quantization needs {self.spelling('data')} to calibrate on")
        return Quantization(
            data=self.data,
            images=self.images(),
            samples=self.samples,
            validation=self.validation,
            min_agreement=self.min_agreement,
            min_sqnr=self.min_sqnr,
            skip=self.skip,
            scheme=self.scheme,
            method=self.method,
            equalize=self.equalize,
            bias_correction=self.bias_correction,
            compensate=self.compensate,
            spare=self.spare,
            threads=self.threads,
        )
