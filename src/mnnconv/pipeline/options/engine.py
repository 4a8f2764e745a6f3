"""The options that say where a model runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import Flag, Integer, Text, Value

if TYPE_CHECKING:
    from mnnconv.benchmark.timing import Engine


class EngineOptions(Options, section="Runtime"):
    backend: Text[str] = Text(
        "--backend", "cpu (the default), opencl, or reference for plain NumPy.", default="cpu", metavar="NAME"
    )
    threads: Integer[int | None] = Integer("-t --threads", "How many threads compute; 1 by default.")
    device: Value[str | None] = Value(
        "--device",
        "A number from `mnnconv devices`, or part of a name. A GPU by default.",
        str,
        metavar="DEVICE",
        section="OpenCL",
    )
    precision: Text[str] = Text(
        "--precision",
        "float (the default), or half to store 16 bits.",
        default="float",
        metavar="NAME",
        section="OpenCL",
    )
    memory: Text[str] = Text(
        "--memory", "auto (the default), buffer or image.", default="auto", metavar="NAME", section="OpenCL"
    )
    tuning: Text[str] = Text(
        "--tuning", "none, fast (the default) or wide.", default="fast", metavar="LEVEL", section="OpenCL"
    )
    fallback: Flag = Flag("--no-fallback", "Fail if an op would run on the CPU.", default=True, section="OpenCL")

    def engine(self) -> Engine:
        from mnnconv.benchmark.timing import Engine
        from mnnconv.runtime.opencl.settings import Settings

        settings = Settings(
            device=self.device, precision=self.precision, memory=self.memory, tuning=self.tuning, fallback=self.fallback
        )
        return Engine(self.backend, self.threads or 1, settings)
