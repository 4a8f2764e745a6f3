"""One model from its source to a published file. Nothing is published unless every check passes."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mnnconv import conversion
from mnnconv.errors import InvalidModelError
from mnnconv.files import staged, weight_path
from mnnconv.frontends.detect import detect
from mnnconv.inspection import stored_size
from mnnconv.quantize import quantizer
from mnnconv.quantize.compression import CompressionReport, compress
from mnnconv.quantize.report import Report as QuantizationReport
from mnnconv.quantize.settings import Compression, Quantization
from mnnconv.verification.check import Check, Report, verify


@dataclass(frozen=True)
class Job:
    recipe: conversion.Recipe
    target: Path
    checks: Sequence[Check] = ()
    compression: Compression = field(default_factory=Compression)
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Outcome:
    """The file is at `target` only if `passed`. `size` counts its external `weights` too."""

    target: Path
    product: conversion.Product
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
    start = time.perf_counter()
    framework = detect(job.recipe.source, job.recipe.framework)
    conversion.check_distinct(job.recipe.source, job.target)
    with suppress(_Rejected), _staging(job.target, keep_weights=framework == "JSON") as draft:
        product, quantization = (
            quantizer.write(job.recipe, draft, job.quantization)
            if job.quantization
            else (conversion.write(job.recipe, draft), None)
        )
        compression = compress(draft, job.compression) if job.compression.wanted else None
        lossy = job.compression.wanted or job.quantization is not None
        reports = tuple(verify(draft, replace(check, lossy=lossy)) for check in job.checks)
        weights = weight_path(job.target) if weight_path(draft).exists() else None
        seconds = time.perf_counter() - start
        outcome = Outcome(job.target, product, stored_size(draft), weights, reports, seconds, quantization, compression)
        if not outcome.passed:
            raise _Rejected
    return outcome


@contextmanager
def _staging(target: Path, *, keep_weights: bool) -> Iterator[Path]:
    """A path for a draft. If the block succeeds, the draft and its weights replace `target` and its weights.

    If the draft has none, the old model's are removed, unless `keep_weights`: JSON may still refer to them.
    """
    with ExitStack() as last, staged(target) as draft:
        try:
            draft.touch(exist_ok=False)  # an unwritable folder is found before the work, not after it
            draft.unlink()
            yield draft
            last.enter_context(_uninterrupted())
            if weight_path(draft).exists():
                weight_path(draft).replace(weight_path(target))
            elif not keep_weights:
                last.callback(weight_path(target).unlink, missing_ok=True)
        except InvalidModelError as error:
            raise InvalidModelError(str(error).replace(str(draft), str(target))) from None
        finally:
            with suppress(OSError):
                weight_path(draft).unlink()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and termination, so that they cannot fall between the renaming of two files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {s: signal.signal(s, lambda number, _: received.append(number)) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
