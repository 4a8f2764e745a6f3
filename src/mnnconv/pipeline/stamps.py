"""What lets a build skip a model: digests of its settings, of the files that it read, and of those that it wrote.

Contents count and times do not, since a checkout or a CI cache gives every file a new time.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mnnconv import __version__
from mnnconv.errors import MnnconvError
from mnnconv.files import files_under, read_text, weight_path, writing
from mnnconv.pipeline import job_files
from mnnconv.pipeline.job import Job


def stamp_path(job: Job) -> Path:
    return job.target.with_name(f".{job.target.name}.stamp")


def fingerprint(job: Job) -> str:
    """Of all that goes into a job. Paths count as seen from the output, so that the project can be moved."""

    def relative(path: Path) -> str:
        return os.path.relpath(path, job.target.parent)

    described = [__version__, asdict(job), _digests(job_files.of_job(job).reads)]
    return hashlib.sha256(json.dumps(described, default=relative).encode()).hexdigest()


def is_current(job: Job, inputs: str) -> bool:
    try:
        return json.loads(read_text(stamp_path(job))) == _stamp(job, inputs)
    except (MnnconvError, ValueError, RecursionError):
        return False


def record(job: Job, inputs: str) -> None:
    with writing(stamp_path(job)) as file:
        file.write(json.dumps(_stamp(job, inputs)).encode())


def _stamp(job: Job, inputs: str) -> dict[str, object]:
    return {"inputs": inputs, "outputs": _digests([job.target, weight_path(job.target)])}


def _digests(paths: Iterable[Path]) -> list[str]:
    """A folder stands for the files in it. A file that cannot be read has no digest."""
    digests = []
    for path in paths:
        for file in files_under(path):
            with suppress(OSError), file.open("rb") as content:
                digests.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digests
