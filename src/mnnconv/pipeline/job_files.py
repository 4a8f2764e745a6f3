"""The files that a job or a check reads and writes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.errors import MnnconvError
from mnnconv.files import files_under, weight_path
from mnnconv.frontends.detect import detect
from mnnconv.frontends.formats import FORMATS
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.subgraph import STEM
from mnnconv.pipeline import outputs
from mnnconv.pipeline.outputs import FileUse, Output

if TYPE_CHECKING:
    from mnnconv.pipeline.job import Job
    from mnnconv.verification.check import Check


def of_job(job: Job) -> FileUse:
    framework, reads = _source(job.source, job.conversion.framework, job.conversion.selection)
    return FileUse(tuple(reads)) + _besides_the_source(job, framework)


def at_risk(job: Job, framework: str, others: FileUse) -> FileUse:
    """The files of `job` and the `others`, as far as `protect` needs them.

    Finding a source's further files may take a pass over it. None of them can be an output that does not exist.
    """
    files = FileUse((job.source,)) + _besides_the_source(job, framework) + others
    return of_job(job) + others if any(os.path.lexists(output.path) for output in files.writes) else files


def _besides_the_source(job: Job, framework: str | None) -> FileUse:
    """An `.mnn` source may be replaced only by itself with new labels, which loses nothing."""
    reads: list[Path] = []
    relabels = framework == "MNN" and job.conversion.keeps_ops and not job.shrinks
    writes = outputs.model_outputs(job.target, replaces=job.source if relabels else None)
    for calibration in filter(None, (job.pruning, job.quantization)):
        reads += filter(None, (calibration.data, calibration.validation))
    if job.compression.wanted and job.compression.data:
        reads.append(job.compression.data)
    if params := job.compression.params_file:  # it is written if it is missing
        if params.exists():
            reads.append(params)
        else:
            writes.append(Output(params, outputs.LAYER_SETTINGS, "the compression settings"))
    return sum(map(_besides_the_model, job.checks), FileUse(tuple(reads), tuple(writes)))


def of_check(model: Path, check: Check) -> FileUse:
    reads = [model, weight_path(model)]
    if source := check.source:
        reads += _source(source.path, source.framework, Selection(prototxt=source.prototxt))[1]
    return FileUse(tuple(reads)) + _besides_the_model(check)


def _besides_the_model(check: Check) -> FileUse:
    reads = [*filter(None, (check.reference, check.testdir)), *(path for _, path in check.inputs.files)]
    writes = []
    if check.save_reference:
        writes.append(Output(check.save_reference, outputs.REFERENCE, "the saved reference"))
    if check.reproducer:
        folder = check.reproducer.folder
        earlier = [file for file in files_under(folder) if file.parent == folder and file.stem == STEM]
        writes += [Output(file, outputs.REPRODUCER, "the reproducer") for file in earlier]
    return FileUse(tuple(reads), tuple(writes))


def _source(path: Path, claimed: str | None, selection: Selection) -> tuple[str | None, list[Path]]:
    """The format of a source, and its files. What is wrong with it is reported when it is loaded."""
    try:
        framework = detect(path, claimed)
        return framework, FORMATS[framework].files_read(path, selection)
    except MnnconvError:
        return None, [path]
