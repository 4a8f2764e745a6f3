"""Run files in the user's installed MNN. It crashes on bad graphs, so it lives in a child process."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mnnconv.errors import CheckError, UsageError
from mnnconv.files import PathLike, reading
from mnnconv.isolation import Child, Ended

_CHILD = Path(__file__).with_name("server.py")
_SHOWN_LINES = 3


class StockError(CheckError):
    """Stock MNN crashed, hung or reported a failure."""


class Stock(Child):
    def __init__(self, *, timeout: float = 600) -> None:
        super().__init__([os.fspath(_CHILD)], timeout)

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

    def _call(self, function: str, *arguments: Any) -> Any:
        if importlib.util.find_spec("MNN") is None:
            raise UsageError("stock MNN is not installed; `pip install MNN==3.6.1` adds it")
        try:
            succeeded, result = self.ask((function, arguments))
        except Ended as error:
            succeeded, result = False, str(error)
        if succeeded:
            return result
        self.close()
        said = [line.strip() for line in self.printed.splitlines() if line.strip() and not _is_banner(line)]
        raise StockError(f"stock MNN failed: {result}" + (f" ({'; '.join(said[:_SHOWN_LINES])})" if said else ""))


def _is_banner(line: str) -> bool:
    return line.startswith(("The device support", "CPU Group"))
