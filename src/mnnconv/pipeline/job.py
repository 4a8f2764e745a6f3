"""One model from its source to a published file: load, optimise, shrink, write, check, publish.

Shrinking and checking are imported when a job asks for them, as they would add a third to a plain conversion's time.
"""

from __future__ import annotations

import logging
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
from mnnconv.quantize.settings import Compression, Quantization
from mnnconv.staging import staged_model
from mnnconv.stock.settings import LOW_MEMORY

if TYPE_CHECKING:
    from mnnconv.quantize.compression import CompressionReport
    from mnnconv.quantize.quantizer import Quantized
    from mnnconv.quantize.report import Report as QuantizationReport
    from mnnconv.verification.check import Check
    from mnnconv.verification.results import Report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path
    conversion: ConversionSettings = field(default_factory=ConversionSettings)
    quantization: Quantization | None = None
    compression: Compression = field(default_factory=Compression)
    checks: Sequence[Check] = ()

    @property
    def shrinks(self) -> bool:
        return self.quantization is not None or self.compression.wanted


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

    @property
    def loss_failure(self) -> str:
        """What shrinking lost beyond its limit; empty if nothing."""
        return "; ".join(
            report.failure for report in (self.quantization, self.compression) if report and report.failure
        )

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
    protect(job_files.of_job(job) + others)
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
    quantized, compression = None, None
    if not job.shrinks and stages.can_copy(job.source, framework, settings):
        signature = stages.copy(job.source, framework, draft, settings)
    else:
        with remedies.offered(job.source, framework, settings):
            model = stages.load(job.source, framework, settings)
        model = stages.optimize(model, settings, keep_float16=not job.shrinks)
        model, quantized, compression = _shrink(model, job, scratch)
        with remedies.offered(job.source, framework, settings):
            signature = stages.write(model, draft, settings)
        checks = _for_shrunk_model(job, model, quantized, scratch)
    reports = tuple(_verify(draft, check) for check in checks)
    size = stored_size(draft)
    if size > (job.compression.max_bytes or size) and not (job.compression.fit_size or job.quantization):
        log.warning("--weightQuantBits auto chooses the bits of each layer to fit --max-size")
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
    )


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


def _for_shrunk_model(job: Job, model: LoadedModel, quantized: Quantized | None, scratch: Path) -> Sequence[Check]:
    """The job's checks, with the inputs and the limits that suit what it has lost."""
    if not (job.shrinks and job.checks):
        return job.checks
    from mnnconv.pipeline import lossy_checks

    checks = [replace(check, lossy=True) for check in job.checks]
    if quantized and job.quantization:
        return [lossy_checks.for_int8(check, quantized, has_target=job.quantization.has_target) for check in checks]
    return [lossy_checks.for_compression(check, model.graph, job.compression, scratch) for check in checks]


def _verify(draft: Path, check: Check) -> Report:
    from mnnconv.verification.check import verify

    return verify(draft, check)
