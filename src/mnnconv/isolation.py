"""Running code in another process, because it may crash, hang or print."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar, cast

from mnnconv.errors import MnnconvError
from mnnconv.system import crash_reason

T = TypeVar("T")

_GRACE_SECONDS = 2


class Ended(Exception):
    """The process gave no answer. The message says why."""


class Child:
    """A Python process that answers pickled requests. It starts on first use, and again after it has ended.

    `printed` is what it printed during the last request.
    `python` is the command of another Python, which keeps its own import path. Such a command may print before it
    starts Python, so its output counts only after the line `greeting`.
    """

    def __init__(
        self, arguments: Sequence[str], timeout: float, python: Sequence[str] = (), greeting: bytes = b""
    ) -> None:
        self.timeout = timeout
        self.printed = ""
        self._arguments = arguments
        self._python = python
        self._greeting = greeting
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, request: object) -> Any:
        greets = self._greeting and not self._running
        process, log = self._running = self._running or self._start()
        requests, replies = cast("IO[bytes]", process.stdin), cast("IO[bytes]", process.stdout)
        log.seek(0)
        log.truncate()
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        watchdog = threading.Timer(self.timeout, expire)
        watchdog.start()
        answered = False
        try:
            pickle.dump(request, requests)
            requests.flush()
            while greets and (line := replies.readline()) and not line.endswith(self._greeting):
                log.write(line)
            reply = pickle.load(replies)
            answered = True
        except (OSError, EOFError, pickle.UnpicklingError):
            with suppress(OSError):
                requests.close()  # a process that garbled its reply is still waiting for requests
            code = process.wait()
            raise Ended(f"it gave no answer in {self.timeout:g} s" if expired.is_set() else _ending(code)) from None
        finally:
            watchdog.cancel()
            log.seek(0)
            self.printed = log.read().decode(errors="replace")
            if not answered:
                self.close()
        return reply

    def close(self) -> None:
        if self._running:
            (process, log), self._running = self._running, None
            process.kill()
            with suppress(OSError), process, log:
                pass

    def terminate(self) -> None:
        """From another thread: end the request under way. The process gets a moment to clean up."""
        if running := self._running:
            running[0].terminate()
            with suppress(subprocess.TimeoutExpired):
                running[0].wait(_GRACE_SECONDS)
            running[0].kill()

    def _start(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lives as long as the process
        command = [*(self._python or [sys.executable, "-P", "-X", f"utf8={sys.flags.utf8_mode}"]), *self._arguments]
        environment = dict(os.environ)
        if not self._python:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
        ), log


class Worker(Child):
    """A child that calls mnnconv's own functions, in the caller's working directory."""

    def __init__(self, timeout: float = threading.TIMEOUT_MAX) -> None:
        super().__init__(["-m", __name__], timeout)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """An `MnnconvError` of the function is raised here. Any other failure ends the process."""
        failure, result = self.ask((Path.cwd(), function, arguments))
        if failure:
            raise failure
        return result


def _ending(code: int) -> str:
    return f"it crashed ({reason})" if (reason := crash_reason(code)) else f"it exited with status {code}"


def _serve() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # it unwinds, so that temporary files are removed
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        folder, function, arguments = pickle.load(sys.stdin.buffer)
        os.chdir(folder)
        reply: tuple[MnnconvError | None, Any]
        try:
            reply = None, function(*arguments)
        except MnnconvError as error:
            reply = error, None
        os.chdir(folder.anchor)  # Windows cannot remove a folder that a process works in
        sys.stdout.flush()
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve()
