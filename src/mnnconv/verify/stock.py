"""Run files in the user's installed MNN. It crashes on bad graphs, so it lives in a child process."""

from __future__ import annotations

import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal, Self, cast

import numpy as np

from mnnconv.errors import CheckError, UsageError
from mnnconv.files import PathLike, reading

_CHILD = Path(__file__).with_name("stock_child.py")
_SHOWN_LINES = 3


class StockError(CheckError):
    """Stock MNN crashed, hung or reported a failure."""


class Stock:
    """One child process, started on first use and again after a failure. `printed` is what its last call printed."""

    def __init__(self, *, timeout: float = 600) -> None:
        self.timeout = timeout
        self.printed = ""
        self._child: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, path: PathLike, inputs: Mapping[str, np.ndarray], *, api: Literal["module", "session"] = "module"
    ) -> dict[str, np.ndarray]:
        """The outputs in the file's order. Stock has no int64 or bool: it takes and gives both as int32."""
        with reading(path) as file:
            status = os.fstat(file.fileno())
        arrays = {name: np.asarray(array) for name, array in inputs.items()}
        for name, array in arrays.items():
            if array.dtype == np.int64 and not np.array_equal(array, array.astype(np.int32)):
                raise UsageError(f"input {name!r} has a value that does not fit in int32, which stock MNN computes in")
        return self._call(api, (os.fspath(Path(path).absolute()), status.st_ino, status.st_ctime_ns), arrays)

    def tool(self, name: Literal["mnnconvert", "mnnquant"], arguments: Sequence[PathLike]) -> str:
        """What one of stock's tools prints for a command line. They signal no failure, so look for the result."""
        self.close()  # the tools keep state between calls, and bring their own copy of the engine
        try:
            self._call("tool", name, [os.fspath(argument) for argument in arguments])
        finally:
            self.close()
        return self.printed

    def close(self) -> None:
        if self._child:
            (process, log), self._child = self._child, None
            process.kill()
            with suppress(OSError), process, log:
                pass

    def _start(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        if importlib.util.find_spec("MNN") is None:
            raise UsageError("stock MNN is not installed; `pip install MNN==3.6.1` adds it")
        log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lives as long as the child
        command = [sys.executable, "-P", os.fspath(_CHILD)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log), log

    def _call(self, function: str, *arguments: Any) -> Any:
        process, log = self._child = self._child or self._start()
        requests, replies = cast("IO[bytes]", process.stdin), cast("IO[bytes]", process.stdout)
        log.seek(0)
        log.truncate()
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        watchdog = threading.Timer(self.timeout, expire)
        watchdog.start()
        succeeded = False
        try:
            pickle.dump((function, arguments), requests)
            requests.flush()
            succeeded, result = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = process.wait()
            result = f"it gave no answer in {self.timeout:g} s" if expired.is_set() else _ending(code)
        finally:
            watchdog.cancel()
            log.seek(0)
            self.printed = log.read().decode(errors="replace")
            if not succeeded:
                self.close()
        if succeeded:
            return result
        said = [line.strip() for line in self.printed.splitlines() if line.strip() and not _is_banner(line)]
        raise StockError(f"stock MNN failed: {result}" + (f" ({'; '.join(said[:_SHOWN_LINES])})" if said else ""))


def _ending(code: int) -> str:
    return f"it crashed ({signal.strsignal(-code)})" if code < 0 else f"it exited with status {code}"


def _is_banner(line: str) -> bool:
    return line.startswith(("The device support", "CPU Group"))
