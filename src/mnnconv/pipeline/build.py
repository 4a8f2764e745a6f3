"""Run many jobs, each in a process of its own, so that a framework that crashes fails one model only."""

from __future__ import annotations

import logging
import multiprocessing
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from mnnconv.errors import MnnconvError
from mnnconv.inspection import stored_size
from mnnconv.pipeline import stamps
from mnnconv.pipeline.job import Job, Outcome, run

log = logging.getLogger(__name__)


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


def _in_parallel(waiting: list[tuple[str, Job, str]], workers: int) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    running: dict[Connection, tuple[BaseProcess, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                task = waiting.pop(0)
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(sender, *task), name=task[0])
                _start(process)
                sender.close()
                running[receiver] = process, time.perf_counter()
            log.info("Building %s", ", ".join(process.name for process, _ in running.values()))
            for ready in cast("list[Connection]", wait(list(running))):
                yield _collect(ready, *running.pop(ready))
    finally:
        for worker, _ in running.values():
            worker.terminate()
        for worker, _ in running.values():
            worker.join(2)
            worker.kill()


def _start(process: BaseProcess) -> None:
    """Ctrl-C is for the parent, which answers it with SIGTERM. A child ignores it from birth, by inheritance."""
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, previous)


def _collect(receiver: Connection, process: BaseProcess, started: float) -> Result:
    with receiver:
        try:
            result = receiver.recv()
        except EOFError:
            process.join()
            code = process.exitcode or 0
            ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            result = Result(process.name, error=f"its process died ({ending}), perhaps for lack of memory")
    process.join()
    return replace(result, seconds=time.perf_counter() - started)


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.messages[record.getMessage()] = None


def _work(sender: Connection, name: str, job: Job, fingerprint: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # it unwinds, so that the draft is removed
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
    sender.send(replace(result, notices=tuple(notices.messages)))
