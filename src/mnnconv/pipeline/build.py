"""Run many jobs, each in a process of its own, so that a framework that crashes fails one model only."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, replace

from mnnconv.errors import MnnconvError
from mnnconv.files import stored_size
from mnnconv.isolation import Ended, Worker
from mnnconv.pipeline import job_files, stamps
from mnnconv.pipeline.job import Job, Outcome, run
from mnnconv.pipeline.outputs import FileUse, protect

log = logging.getLogger(__name__)

#: A job with its name and its fingerprint.
Task = tuple[str, Job, str]


@dataclass(frozen=True)
class Result:
    """It has an `outcome` if the job ran to its end, an `error` if it did not, and neither if it was skipped."""

    name: str
    outcome: Outcome | None = None
    error: str = ""
    notices: tuple[str, ...] = ()
    size: int | None = None
    seconds: float = 0.0

    @property
    def status(self) -> str:
        if self.error or (self.outcome and not self.outcome.passed):
            return "failed"
        return "built" if self.outcome else "unchanged"


def protect_files(jobs: Mapping[str, Job], others: FileUse) -> None:
    """No model's output may replace what any of the jobs reads or writes, or one of the caller's `others`."""
    files = others
    for name, job in jobs.items():
        own = job_files.of_job(job)
        files += FileUse(own.reads, tuple(replace(out, role=f"{out.role} of {name!r}") for out in own.writes))
    protect(files)


def build(jobs: Mapping[str, Job], *, workers: int, force: bool = False) -> Iterator[Result]:
    """The results as they come. Jobs that are timed go last and alone, so that no other job slows them."""
    fingerprints: dict[str, str] = {}
    for name, job in jobs.items():
        try:
            fingerprint = stamps.fingerprint(job)
        except MnnconvError as error:
            yield Result(name, error=str(error))
            continue
        if force or not stamps.is_current(job, fingerprint):
            fingerprints[name] = fingerprint
        else:
            yield Result(name, size=stored_size(job.target))
    timed = {name for name in fingerprints if any(check.max_seconds for check in jobs[name].checks)}
    yield from _in_parallel([(n, jobs[n], f) for n, f in fingerprints.items() if n not in timed], workers)
    yield from _in_parallel([(n, jobs[n], f) for n, f in fingerprints.items() if n in timed], 1)


def _in_parallel(tasks: Sequence[Task], count: int) -> Iterator[Result]:
    running: dict[str, Worker] = {}

    def attempt(name: str, job: Job, fingerprint: str) -> Result:
        started = time.perf_counter()
        with Worker() as worker:
            running[name] = worker
            log.info("Building %s", ", ".join(running.copy()))
            try:
                result = worker.call(_work, name, job, fingerprint)
            except Ended as error:
                result = Result(name, error=f"its process died, perhaps for lack of memory: {error}")
            del running[name]
        if printed := worker.printed.strip():
            log.debug("%s", printed)
        return replace(result, seconds=time.perf_counter() - started)

    pool = ThreadPoolExecutor(count)
    futures = [pool.submit(attempt, *task) for task in tasks]
    try:
        yield from (future.result() for future in as_completed(futures))
    finally:
        started = [future for future in futures if not future.cancel()]
        while wait(started, timeout=0.05).not_done:  # more than once, as a process may be just starting
            for worker in running.copy().values():
                worker.terminate()
        pool.shutdown()


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.messages[record.getMessage()] = None


def _work(name: str, job: Job, fingerprint: str) -> Result:
    notices = _Notices()
    logger = logging.getLogger("mnnconv")
    logger.addHandler(notices)
    logger.propagate = False
    try:
        outcome = run(job)
        if outcome.passed:
            stamps.record(job, fingerprint)
        result = Result(name, outcome, size=outcome.size)
    except MnnconvError as error:
        result = Result(name, error=str(error))
    except Exception as error:
        result = Result(name, error=f"{type(error).__name__}: {error}")
    return replace(result, notices=tuple(notices.messages))
