"""Run files in a build of stock MNN. It crashes on bad graphs, so it lives in a child process."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mnnconv.errors import CheckError, UsageError
from mnnconv.extras import STOCK_REQUIREMENT, install_command
from mnnconv.files import PathLike, reading
from mnnconv.isolation import Child, Ended
from mnnconv.stock import server
from mnnconv.stock.settings import StockSettings
from mnnconv.system import fits_code_page, join_command

Api = Literal["module", "session"]

_SHOWN_LINES = 3
_BANNERS = ("The device support", "CPU Group")


class StockError(CheckError):
    """Stock MNN crashed, hung or reported a failure."""


@dataclass(frozen=True)
class Build:
    """The release of MNN, and the processor architecture that its Python reports."""

    version: str
    machine: str


@dataclass(frozen=True)
class Times:
    """Seconds. A run includes copying its inputs and outputs. `processor` is the processor time of each run."""

    load: float
    first_run: float
    runs: list[float]
    processor: list[float]


class Stock(Child):
    """One process, which serves many requests. Settings that its build cannot honour raise `UsageError`."""

    def __init__(self, settings: StockSettings | None = None, *, timeout: float = 600) -> None:
        self.settings = settings or StockSettings()
        self._build: Build | None = None
        super().__init__([server.__file__], timeout, python=self.settings.python, greeting=server.GREETING)

    def build(self) -> Build:
        """What runs the files. The first call checks that it has the backend and the precision."""
        self._build = self._build or self._checked_build()
        return self._build

    def run(
        self, path: PathLike, inputs: Mapping[str, np.ndarray], *, api: Api = "module", outputs: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """The file's outputs in its order, or else the tensors that `outputs` names, which may be inner ones.

        Stock has no int64 or bool: it takes and gives both as int32. It gives int8 activations as floats.
        """
        return server.unpacked(self._call_on_file("run", path, inputs, api, tuple(outputs)))

    def time(
        self,
        path: PathLike,
        inputs: Mapping[str, np.ndarray],
        *,
        api: Api = "module",
        warmup: int = 3,
        runs: int = 10,
        seconds: float = 0,
    ) -> Times:
        """Load the file afresh, and run it until it has run `runs` times and for `seconds`."""
        return Times(**self._call_on_file("measure", path, inputs, api, warmup, runs, seconds))

    def language_model(self, config_path: PathLike, method: str, *arguments: Any) -> Any:
        """Call a method of `server.LanguageModelRunner` on the folder of a `config.json`, which stays loaded."""
        settings, identity = self.settings, _identity(config_path)
        self.build()
        overrides = {"backend_type": settings.backend, "thread_num": settings.threads, "sampler_type": "greedy"}
        overrides |= {"precision": settings.precision, "memory": settings.memory or "normal"}
        return self._call("language_model", identity, json.dumps(overrides), method, arguments)

    def tool(self, name: Literal["mnnconvert", "mnnquant"], arguments: Sequence[PathLike]) -> str:
        """What one of stock's tools prints for a command line. They signal no failure, so look for the result."""
        self._require_python()
        self.close()  # the tools keep state between calls, and bring their own copy of the engine
        try:
            self._call("tool", name, [os.fspath(argument) for argument in arguments])
        finally:
            self.close()
        return self.printed

    def _require_python(self) -> None:
        python = self.settings.python
        if python and shutil.which(python[0]) is None:
            raise UsageError(f"cannot start stock MNN: {python[0]!r} is not a program")
        if not python and importlib.util.find_spec("MNN") is None:
            raise UsageError(f"stock MNN is not installed; `{install_command(STOCK_REQUIREMENT)}` adds it")

    def _checked_build(self) -> Build:
        self._require_python()
        backend, precision = self.settings.backend, self.settings.precision
        try:
            found = self._call("probe", self.settings.schedule_config())
        except StockError as error:
            if not self.settings.python:
                raise
            command = join_command(self.settings.python)
            raise UsageError(f"cannot use `{command}` as a Python with MNN: {error}") from None
        build = Build(found["version"], found["machine"])
        name = f"stock MNN {build.version} on {build.machine}"
        if not found["has_backend"]:
            raise UsageError(f"{name} has no {backend} backend, or no device for it, and would run on the CPU")
        if precision == "low" and not found["float16"]:
            raise UsageError(
                f"{name} has no float16 on its {backend} backend, and would ignore low precision; "
                "that takes an Arm core from ARMv8.2 on, real or emulated, or a GPU with float16"
            )
        if precision == "high" and found["float16"]:
            raise UsageError(f"{name} computes in float16 on its {backend} backend, and would ignore high precision")
        return build

    def _call_on_file(self, function: str, path: PathLike, inputs: Mapping[str, np.ndarray], *arguments: Any) -> Any:
        identity = _identity(path)
        arrays = {name: np.asarray(array) for name, array in inputs.items()}
        for name, array in arrays.items():
            if array.dtype == np.int64 and not np.array_equal(array, array.astype(np.int32)):
                raise UsageError(f"input {name!r} has a value that does not fit in int32, which stock MNN computes in")
        self.build()
        return self._call(function, self.settings.schedule_config(), identity, server.packed(arrays), *arguments)

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            succeeded, result = self.ask((function, arguments))
        except Ended as error:
            succeeded, result = False, str(error)
        if succeeded:
            return result
        self.close()
        said = [line.strip() for line in self.printed.splitlines() if line.strip() and not line.startswith(_BANNERS)]
        if said and said[0].startswith("Traceback"):
            said = said[-1:]
        raise StockError(f"stock MNN failed: {result}" + (f" ({'; '.join(said[:_SHOWN_LINES])})" if said else ""))


def _identity(path: PathLike) -> server.File:
    with reading(path) as file:
        status = os.fstat(file.fileno())
    changed = max(status.st_ctime_ns, status.st_mtime_ns)  # on Windows the first is the time of creation
    if not fits_code_page(name := os.fspath(Path(path).absolute())):
        raise UsageError(f"stock MNN cannot open {name}: Windows' code page lacks one of its characters; rename it")
    return name, status.st_ino, changed
