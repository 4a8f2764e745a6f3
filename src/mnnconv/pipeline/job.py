"""One model from its source to a published file: load, optimise, shrink, write, check, publish."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.files import weight_path
from mnnconv.frontends.detect import detect
from mnnconv.inspection import stored_size
from mnnconv.pipeline import stages
from mnnconv.pipeline.stages import ConversionSettings, Signature
from mnnconv.quantize.compression import CompressionReport, compress
from mnnconv.quantize.quantizer import quantize
from mnnconv.quantize.report import Report as QuantizationReport
from mnnconv.quantize.settings import Compression, Quantization
from mnnconv.staging import staged_model
from mnnconv.verification.check import Check, Report, verify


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
    def passed(self) -> bool:
        return all(report.passed for report in (*self.reports, self.quantization) if report)


class _Rejected(Exception):
    """Leaves the staging block without publishing."""


def run(job: Job) -> Outcome:
    """The model is written once, as a draft. That replaces `job.target` only if every check passes."""
    framework = detect(job.source, job.conversion.framework)
    _check_distinct(job.source, job.target, framework)
    with suppress(_Rejected), staged_model(job.target, keep_weights=framework == "JSON") as draft:
        outcome = _write_and_check(job, framework, draft)
        if not outcome.passed:
            raise _Rejected
    return outcome


@np.errstate(all="ignore")  # a model's NaNs and infinities pass through without warnings
def _write_and_check(job: Job, framework: str, draft: Path) -> Outcome:
    start = time.perf_counter()
    settings, quantization, compression = job.conversion, None, None
    if framework in ("MNN", "JSON") and settings.keeps_ops and not job.quantization:
        signature = stages.copy(job.source, framework, draft, settings)
    else:
        model = stages.load(job.source, framework, settings)
        model = stages.optimize(model, settings, keep_float16=not job.shrinks)
        if job.quantization:
            graph, quantization = quantize(model.graph, job.quantization)
            model = replace(model, graph=graph)
        signature = stages.write(model, draft, settings)
    if job.compression.wanted:
        compression = compress(draft, job.compression)
    size = stored_size(draft)
    reports = tuple(verify(draft, replace(check, lossy=job.shrinks)) for check in job.checks)
    return Outcome(
        target=job.target,
        framework=framework,
        signature=signature,
        size=size,
        weights=weight_path(job.target) if weight_path(draft).exists() else None,
        reports=reports,
        seconds=time.perf_counter() - start,
        quantization=quantization and replace(quantization, int8_bytes=size),
        compression=compression,
    )


def _check_distinct(source: Path, target: Path, framework: str) -> None:
    """Only an `.mnn` file may be converted onto itself."""
    if source.is_file() and target.is_file() and source.samefile(target) and framework != "MNN":
        raise UsageError(f"the output would replace the source, {source}; choose another name")
