"""All the options of converting, quantizing, pruning, verifying and timing a model, and the work that they ask for."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnnconv.errors import UsageError
from mnnconv.pipeline.options.checks import CheckOptions, GateOptions
from mnnconv.pipeline.options.compression import CompressionOptions
from mnnconv.pipeline.options.inputs import ImageOptions, InputOptions, ShapedInputOptions
from mnnconv.pipeline.options.kinds import File, Flag, Integer, Names, NewFile, ShapeRanges, Table
from mnnconv.pipeline.options.model import ModelOptions, SourceOptions
from mnnconv.pipeline.options.pruning import PruningOptions
from mnnconv.pipeline.options.quantization import AccuracyOptions, QuantizationOptions
from mnnconv.pipeline.options.runtime import RuntimeOptions
from mnnconv.pipeline.options.stock import StockOptions

if TYPE_CHECKING:
    from mnnconv.benchmark.timing import Benchmark
    from mnnconv.data.preprocessing import Images
    from mnnconv.pipeline.job import Job
    from mnnconv.quantize.settings import Pruning, Quantization
    from mnnconv.stock.settings import StockSettings
    from mnnconv.verification.check import Check
    from mnnconv.verification.results import Report

log = logging.getLogger(__name__)


class JobOptions(ModelOptions, CompressionOptions, CheckOptions, InputOptions, section="Checks"):
    """What converting, quantizing and pruning share."""

    verify: Flag = Flag("--verify", "Compare with the source, and write nothing unless every check passes.")

    def job(self, source: Path, target: Path) -> Job:
        from mnnconv.pipeline.job import Job

        pruning, quantization, compression = self.pruning(), self.quantization(), self.compression(self.max_size)
        calibration = quantization or pruning
        self._check_usage(shrinks=calibration is not None or compression.wanted)
        rounding = self.changed("equalize", "bias_correction", "compensate")
        if rounding and not (quantization or compression.wanted):
            raise UsageError(f"{rounding[0]} is for rounded weights, and pruning rounds none")
        of_data = None
        if calibration:
            of_data = calibration.images
        elif compression.data:
            of_data = compression.images
        else:
            self.require_an_image()
        checks = self._checks(source, of_data) if self._has_checks else []
        has_own_tolerance = self.changed("max_rel_l2", "max_mse") or (self.testdir and self.changed("threshold"))
        compression = replace(compression, checked=bool(has_own_tolerance))
        return Job(source, target, self.conversion(), quantization, compression, checks, pruning)

    def quantization(self) -> Quantization | None:
        return None

    def pruning(self) -> Pruning | None:
        return None

    @property
    def _has_checks(self) -> bool:
        return bool(self.changed("verify", "reference", "testdir", "simulate_float16", *GateOptions.declared))

    def _checks(self, source: Path, of_data: Images | None) -> list[Check]:
        """A `reference` stands in for the source. A `testdir` is a check of its own."""
        from mnnconv.verification.oracle import Source

        limits = self.limits(self.model_inputs(of_data=of_data))
        checks = []
        if self.reference:
            checks.append(replace(limits, reference=self.reference))
        elif self.verify:
            checks.append(replace(limits, source=Source(source, self.framework, self.prototxt)))
        if self.testdir:
            rest = replace(limits, max_bytes=None, max_seconds=None, save_reference=None) if checks else limits
            checks.append(replace(rest, testdir=self.testdir))
        return checks or [limits]

    def _check_usage(self, *, shrinks: bool) -> None:
        """An option that shapes a check or a measurement must not suggest that one was made."""
        verify, reference, testdir = map(self.spelling, ("verify", "reference", "testdir"))
        compares = self.verify or self.reference or self.testdir
        takes_inputs = self.verify or self.max_latency or self.simulate_float16
        accuracy = [key for key in AccuracyOptions.declared if key not in ImageOptions.declared]
        if not shrinks and (unused := self.changed(*accuracy)):
            raise UsageError(f"{unused[0]} is for the loss of smaller weights, and none are asked for")
        if self.save_reference and not self.verify:
            raise UsageError(f"{self.spelling('save_reference')} needs {verify}")
        if not compares and (unused := self.unused_without_a_reference()):
            raise UsageError(f"{unused[0]} needs {verify}, {reference} or {testdir}")
        if not takes_inputs and (unused := self.changed("input", "image", "range")):
            raise UsageError(f"{unused[0]} gives the values for {verify}, and does not name the model or change it")
        if not self._has_checks:
            runtime = [key for key in RuntimeOptions.declared if key != "threads"]  # threads also calibrate
            for name in self.changed("threshold", "seed", *runtime):
                log.warning("%s changes nothing without a check", name)


class ConvertOptions(JobOptions):
    quantize: Table[QuantizationOptions] = Table(QuantizationOptions, "Make the model int8.")
    prune: Table[PruningOptions] = Table(PruningOptions, "Remove channels, before any quantization.")

    def quantization(self) -> Quantization | None:
        return QuantizationOptions.of(self._over_inherited(self.quantize)).quantization() if self.quantize else None

    def pruning(self) -> Pruning | None:
        return PruningOptions.of(self._over_inherited(self.prune)).pruning() if self.prune else None

    def _over_inherited(self, table: AccuracyOptions) -> dict[str, Any]:
        """The model's own data and image options serve its tables too, unless those have their own."""
        inherited = {key: value for key, value in self.stated.items() if key in AccuracyOptions.declared}
        if table.stated.keys() & {"std", "scale"}:
            inherited = {key: value for key, value in inherited.items() if key not in ("std", "scale")}
        return inherited | table.stated


class QuantizeOptions(QuantizationOptions, JobOptions):
    """The keys of the `quantize` table, beside the others."""


class PruneOptions(PruningOptions, JobOptions):
    """The keys of the `prune` table, beside the others."""


class VerifyOptions(SourceOptions, CheckOptions, ShapedInputOptions, section="Finding the cause"):
    against: File[Path | None] = File(
        "-a --against", "The source model, which its own framework runs.", metavar="SOURCE", section="Files"
    )
    output_name: Names = Names(
        "--outputName", "Compare these outputs only, separated by commas.", aliases="--output-name", section="Checks"
    )
    layers: Flag = Flag("--layers", "Compare the inner tensors too, and name the first layer that diverges.")
    reproducer: NewFile[Path | None] = NewFile(
        "--reproducer", "Write that layer as a tiny model with its inputs.", metavar="FOLDER"
    )
    random_weights: Flag = Flag("--random-weights", "Give the reproducer random weights in place of the model's.")

    outputs: Names = output_name.synonym()

    def check(self) -> Check:
        from mnnconv.data.reference import is_reference
        from mnnconv.verification.layers.reproducer import Request
        from mnnconv.verification.oracle import Source

        against, reference = self.against, self.reference
        if against and not reference and is_reference(against):
            against, reference = None, against
        self._check_usage(against)
        return replace(
            self.limits(self.shaped_inputs()),
            source=Source(against, self.framework, self.prototxt, self.output_name) if against else None,
            reference=reference,
            testdir=self.testdir,
            layers=self.layers or self.reproducer is not None,
            reproducer=Request(self.reproducer, self.random_weights) if self.reproducer else None,
        )

    def _check_usage(self, source: Path | None) -> None:
        against, reference, testdir = map(self.spelling, ("against", "reference", "testdir"))
        chosen = self.changed("against", "reference", "testdir")
        if len(chosen) > 1:
            raise UsageError(f"give only one of {' and '.join(chosen)}")
        stands_alone = self.changed("simulate_float16", *GateOptions.declared)
        if not chosen and (self.unused_without_a_reference() or not stands_alone):
            raise UsageError(f"say what to compare with: {against} SOURCE, {reference} FILE or {testdir} FOLDER")
        if not source:
            unused = self.changed("framework", "prototxt", "output_name", "save_reference", "reproducer")
            if self.layers and not self.stock_settings():
                layers, stock = map(self.spelling, ("layers", "stock"))
                raise UsageError(f"{layers} applies only with {against} SOURCE or {stock}")
            if chosen:  # a stored reference brings its own inputs
                unused += self.changed("input", "image", "range", "input_shape", "seed")
            if unused:
                raise UsageError(f"{unused[0]} applies only with {against} SOURCE")
        reproducer = self.spelling("reproducer")
        if self.random_weights and not self.reproducer:
            raise UsageError(f"{self.spelling('random_weights')} applies only with {reproducer} FOLDER")


class BenchOptions(RuntimeOptions, StockOptions, InputOptions, GateOptions, section="Measuring"):
    input_shape: ShapeRanges = ShapeRanges(
        "--inputShape",
        "Sizes for a dynamic input, as in ids:1,128. With a range, as in ids:1,8-128, each run has another shape.",
        aliases="--input-shape --shape",
        section="Inputs",
    )
    shapes: ShapeRanges = input_shape.synonym()
    runs: Integer[int | None] = Integer("-n --runs", "How many runs to time; by default, a second's worth.")
    warmup: Integer[int] = Integer("--warmup", "Untimed runs first; 3 by default.", least=0, default=3)
    profile: Flag = Flag("--profile", "Also time each op.")
    stock: Flag = Flag("--stock", "Time the file in stock MNN, not in mnnconv's runtime.", section="Stock MNN")

    def measure(self, model: Path, *, profiled: bool = False) -> tuple[Benchmark, Report]:
        """The figures, and the gates that they are held to. `profiled` times each op even without `profile`."""
        from mnnconv import schema
        from mnnconv.benchmark.stock_timing import benchmark_in_stock
        from mnnconv.benchmark.streams import has_ranges, shape_stream
        from mnnconv.benchmark.timing import benchmark
        from mnnconv.inspection import require_mnn
        from mnnconv.verification.check import size_gates
        from mnnconv.verification.results import Gate, Report

        path, inputs = require_mnn(model), self.model_inputs(next(shape_stream(self.input_shape)))
        ranges = self.input_shape if has_ranges(self.input_shape) else None
        if settings := self.stock_settings():
            settings = self._with_threads(settings, ranged=ranges is not None)
            file = schema.read(path, fed=inputs.stated_shapes())
            settings, feeds = settings.for_file(file.metadata), inputs.make(file.graph)
            result = benchmark_in_stock(path, feeds, settings, runs=self.runs, warmup=self.warmup)
        else:
            profiled = profiled or self.profile
            result = benchmark(
                path, self.session(), inputs, runs=self.runs, warmup=self.warmup, profiled=profiled, ranges=ranges
            )
        gates = size_gates(path, self.max_size)
        if self.max_latency:
            gates += (Gate("latency", result.latency.median, self.max_latency),)
        return result, Report(gates=gates)

    def _with_threads(self, settings: StockSettings, *, ranged: bool) -> StockSettings:
        """Of the options for mnnconv's runtime, stock takes only `threads`, and only on the CPU."""
        stock = self.spelling("stock")
        if ours := self.changed("profile", *(key for key in RuntimeOptions.declared if key != "threads")):
            raise UsageError(f"{ours[0]} is for mnnconv's runtime, and does not apply with {stock}")
        if ranged:
            raise UsageError(f"a range of sizes does not apply with {stock}; give one shape")
        if self.threads and settings.backend != "cpu":
            raise UsageError(f"{self.spelling('threads')} does not apply to stock's {settings.backend} backend")
        return replace(settings, threads=self.threads or settings.threads)
