"""Running numbered cases in a child process that may crash, hang or eat memory."""

from __future__ import annotations

import gc
import multiprocessing
import resource
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

#: Seconds of processor time for one case, so that a busy machine does not make it a hang.
TIME_LIMIT = 5.0
#: Bytes of address space beyond what the imports take.
MEMORY_LIMIT = 256 << 20
# For a case that waits and so uses no processor.
_WALL_LIMIT = 300


class Outcome(NamedTuple):
    """Cases that end alike have one `kind`. Only a fault has a `report`."""

    kind: str
    report: str = ""


class Hang(BaseException):
    pass


def outcomes(
    case: Callable[[int], Outcome],
    numbers: Sequence[int],
    prepare: Callable[[], object] = lambda: None,
    capped: bool = True,
) -> Iterator[tuple[int, Outcome]]:
    """One child serves case after case until it meets a fault. Each calls `prepare` before its memory is capped.

    A GPU's driver and its compiler fit in no cap on memory or processor time, so their cases are not `capped`.
    """
    context, done = multiprocessing.get_context("fork"), 0
    gc.freeze()
    while done < len(numbers):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(case, numbers[done:], prepare, capped, sender))
        child.start()
        sender.close()
        try:
            for number in numbers[done:]:
                outcome = _receive(receiver, child)
                done += 1
                yield number, outcome
                if outcome.report:
                    break
        finally:
            child.kill()
            child.join()


def _receive(receiver: Connection, child: multiprocessing.process.BaseProcess) -> Outcome:
    if not receiver.poll(_WALL_LIMIT):
        return Outcome("hang", f"no answer in {_WALL_LIMIT} s")
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        return Outcome("stuck" if child.exitcode == -signal.SIGVTALRM else "crash", f"exit code {child.exitcode}")


def _serve(
    case: Callable[[int], Outcome],
    numbers: Sequence[int],
    prepare: Callable[[], object],
    capped: bool,
    sender: Connection,
) -> None:
    def hang(*_: object) -> None:
        raise Hang

    prepare()
    if capped:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_LIMIT, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.signal(signal.SIGPROF, hang)
    warnings.simplefilter("error", RuntimeWarning)
    seconds = TIME_LIMIT if capped else _WALL_LIMIT
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)  # fatal, for C code that no handler can interrupt
        try:
            outcome = case(number)
        except BaseException as error:
            report = "".join(traceback.format_exception(error, limit=-12))
            outcome = Outcome(f"{type(error).__name__} in {origin(error)}", report)
        sender.send(outcome)
        if outcome.report:
            return


def origin(error: BaseException) -> str:
    """The last of our functions that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if "mnnconv" in Path(frame.filename).parts), frames[-1])
    return f"{'/'.join(Path(last.filename).parts[-2:])}, {last.name}"
