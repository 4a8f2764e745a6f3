"""One model from its source to a published file: load, optimise, shrink, write, check, publish.

Shrinking and checking are imported when a job asks for them, as they would add a third to a plain conversion's time.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mnnconv.files import stored_size, weight_path
from mnnconv.frontends.detect import detect
from mnnconv.ir import Graph
from mnnconv.loader import LoadedModel
from mnnconv.pipeline import job_files, remedies, stages
from mnnconv.pipeline.outputs import NO_FILES, FileUse, protect
from mnnconv.pipeline.stages import ConversionSettings, Signature
from mnnconv.quantize.settings import Compression, Pruning, Quantization
from mnnconv.staging import staged_model
from mnnconv.stock.settings import LOW_MEMORY

if TYPE_CHECKING:
    from mnnconv.quantize.compression import CompressionReport
    from mnnconv.quantize.pruning.pruner import Pruned
    from mnnconv.quantize.pruning.report import PruningReport
    from mnnconv.quantize.quantizer import Quantized
    from mnnconv.quantize.report import Report as QuantizationReport
    from mnnconv.verification.check import Check
    from mnnconv.verification.results import Report


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path
    conversion: ConversionSettings = field(default_factory=ConversionSettings)
    quantization: Quantization | None = None
    compression: Compression = field(default_factory=Compression)
    checks: Sequence[Check] = ()
    pruning: Pruning | None = None

    @property
    def shrinks(self) -> bool:
        return bool(self.pruning or self.quantization or self.compression.wanted)

    @property
    def channel_multiple(self) -> int:
        """What a layer's inputs must stay a multiple of, to be compressed in blocks."""
        return self.compression.block or 1


@dataclass(frozen=True)
class Outcome:
    """The file is at `target` only if `passed`. `size` counts its external `weights` too."""

    target: Path
    framework: str
    signature: Signature
    size: int
    weights: Path | None
    reports: tuple[Report, ...]
    seconds: float
    quantization: QuantizationReport | None = None
    compression: CompressionReport | None = None
    pruning: PruningReport | None = None

    @property
    def losses(self) -> list[PruningReport | QuantizationReport | CompressionReport]:
        return [report for report in (self.pruning, self.quantization, self.compression) if report]

    @property
    def loss_failure(self) -> str:
        """What shrinking lost beyond its limit; empty if nothing."""
        return "; ".join(report.failure for report in self.losses if report.failure)

    @property
    def passed(self) -> bool:
        return not self.loss_failure and all(report.passed for report in self.reports)


class _Rejected(Exception):
    """Leaves the staging block without publishing."""


def run(job: Job, others: FileUse = NO_FILES) -> Outcome:
    """The model is written once, as a draft. That replaces `job.target` only if every check passes.

    `others` are the files that the caller reads and writes besides.
    """
    framework = detect(job.source, job.conversion.framework)
    protect(job_files.at_risk(job, framework, others))
    with (
        suppress(_Rejected),
        staged_model(job.target, keep_weights=framework == "JSON") as draft,
        tempfile.TemporaryDirectory(prefix="mnnconv-") as scratch,
    ):
        outcome = _write_and_check(job, framework, draft, Path(scratch))
        if not outcome.passed:
            raise _Rejected
    return outcome


@np.errstate(all="ignore")  # a model's NaNs and infinities pass through without warnings
def _write_and_check(job: Job, framework: str, draft: Path, scratch: Path) -> Outcome:
    start = time.perf_counter()
    settings, checks = job.conversion, job.checks
    pruned, quantized, compression = None, None, None
    if not job.shrinks and stages.can_copy(job.source, framework, settings):
        signature = stages.copy(job.source, framework, draft, settings)
    else:
        with remedies.offered(job.source, framework, settings):
            model = stages.load(job.source, framework, settings)
        model = stages.optimize(model, settings, keep_float16=not job.shrinks, channel_multiple=job.channel_multiple)
        model, pruned = _prune(model, job, scratch)
        model, quantized, compression = _shrink(model, job, scratch)
        if quantized:  # it stands for the float model, to which a GPU comes nearer if it does not saturate
            settings = replace(settings, saturate=False)
        with remedies.offered(job.source, framework, settings):
            signature = stages.write(model, draft, settings)
        checks = _for_shrunk_model(job, model, [pruned, quantized], scratch)
    reports = tuple(_verify(draft, check) for check in checks)
    size = stored_size(draft)
    return Outcome(
        target=job.target,
        framework=framework,
        signature=signature,
        size=size,
        weights=weight_path(job.target) if weight_path(draft).exists() else None,
        reports=reports,
        seconds=time.perf_counter() - start,
        quantization=_int8_report(quantized, draft) if quantized else None,
        compression=compression.for_file(size) if compression else None,
        pruning=_pruning_report(pruned) if pruned else None,
    )


def _prune(model: LoadedModel, job: Job, scratch: Path) -> tuple[LoadedModel, Pruned | None]:
    if not job.pruning:
        return model, None
    from mnnconv.quantize.pruning.pruner import prune

    folder = scratch / "pruning"
    folder.mkdir()
    pruned = prune(model.graph, job.pruning, folder, job.channel_multiple)
    return replace(model, graph=pruned.graph), pruned


def _pruning_report(pruned: Pruned) -> PruningReport:
    from mnnconv.pipeline.int8_report import pruning_report

    return pruning_report(pruned)


def _int8_report(quantized: Quantized, draft: Path) -> QuantizationReport:
    from mnnconv.pipeline.int8_report import report_of

    return report_of(quantized, draft)


def _shrink(
    model: LoadedModel, job: Job, scratch: Path
) -> tuple[LoadedModel, Quantized | None, CompressionReport | None]:
    """Int8 comes first, and weight compression takes the layers that it leaves in float."""
    graph, quantized, compression = model.graph, None, None
    if job.quantization:
        from mnnconv.quantize.quantizer import quantize

        quantized = quantize(graph, job.quantization, scratch, job.conversion.release)
        graph = quantized.graph
        if quantized.report.stock_memory == "low":
            model = replace(model, metadata={**model.metadata, **LOW_MEMORY})
    if job.compression.wanted:
        from mnnconv.quantize.compression import compress

        def size_of(variant: Graph) -> int:
            return stages.file_size(replace(model, graph=variant), job.target.name, job.conversion)

        graph, compression = compress(graph, job.compression, scratch, size_of)
    return replace(model, graph=graph), quantized, compression


def _for_shrunk_model(
    job: Job, model: LoadedModel, fits: Sequence[Pruned | Quantized | None], scratch: Path
) -> Sequence[Check]:
    """The job's checks, with the inputs and the limits that suit what it has lost."""
    if not (job.shrinks and job.checks):
        return job.checks
    from mnnconv.pipeline import lossy_checks

    checks = [replace(check, lossy=True) for check in job.checks]
    if fitted := [fit for fit in fits if fit]:
        lossiest = max(fitted, key=lambda fit: max(output.rel_l2 for output in fit.report.outputs))
        has_target = any(settings and settings.has_target for settings in (job.pruning, job.quantization))
        return [lossy_checks.for_calibrated(check, lossiest, has_target=has_target) for check in checks]
    return [lossy_checks.for_compression(check, model.graph, job.compression, scratch) for check in checks]


def _verify(draft: Path, check: Check) -> Report:
    from mnnconv.verification.check import verify

    return verify(draft, check)
