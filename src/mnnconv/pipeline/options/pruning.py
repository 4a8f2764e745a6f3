"""The options of pruning."""

from __future__ import annotations

from mnnconv.errors import UsageError
from mnnconv.pipeline.options import parsers
from mnnconv.pipeline.options.kinds import Names, Value
from mnnconv.pipeline.options.quantization import CalibrationOptions
from mnnconv.quantize.settings import Pruning


class PruningOptions(CalibrationOptions, section="Pruning"):
    flops: Value[float | None] = Value(
        "--flops", "The share of the arithmetic to keep, as in 0.8.", parsers.share, metavar="SHARE"
    )
    min_agreement: Value[float | None] = Value(
        "--min-agreement",
        "Top-1 must agree this often, as in 0.95. Without --flops, prune as far as that allows.",
        parsers.share,
        metavar="SHARE",
    )
    min_sqnr: Value[float | None] = Value(
        "--min-sqnr", "The same for each output's signal-to-noise ratio.", parsers.number, metavar="DB"
    )
    skip: Names = Names("--skip", "Layers to leave whole: names or patterns, with commas.")

    def pruning(self) -> Pruning:
        if self.data is None:
            raise UsageError(f"pruning needs {self.spelling('data')} to choose the channels and refit the weights")
        if not self.changed("flops", "min_agreement", "min_sqnr"):
            flops, agreement, sqnr = map(self.spelling, ("flops", "min_agreement", "min_sqnr"))
            raise UsageError(f"say how far to prune, with {flops}, {agreement} or {sqnr}")
        return Pruning(
            flops=self.flops,
            data=self.data,
            images=self.images(),
            samples=self.samples,
            validation=self.validation,
            skip=self.skip,
            min_agreement=self.min_agreement,
            min_sqnr=self.min_sqnr,
            threads=self.threads,
        )
