"""The options that say where a model runs."""

from __future__ import annotations

from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import Flag, Integer, Text, Value
from mnnconv.runtime.options import CHOICES, Activations, BackendName, MemoryKind, Precision, SessionOptions, Tuning


class RuntimeOptions(Options, section="Runtime"):
    backend: Text[BackendName] = Text(
        "--backend",
        "cpu (the default); opencl, vulkan, metal or opengl on a GPU; or reference for plain NumPy.",
        default=SessionOptions.backend,
        metavar="NAME",
        offers=CHOICES["backend"],
    )
    threads: Integer[int | None] = Integer("-t --threads", "How many threads compute; 1 by default.")
    precision: Text[Precision] = Text(
        "--precision",
        "float (the default), or half for 16 bits: faster, and less exact.",
        default=SessionOptions.precision,
        metavar="NAME",
        offers=CHOICES["precision"],
    )
    activations: Text[Activations] = Text(
        "--activations",
        "float (the default), or int8 to multiply packed weights as integers: faster, and not exact.",
        default=SessionOptions.activations,
        metavar="NAME",
        offers=CHOICES["activations"],
    )
    device: Value[str | None] = Value(
        "--device",
        "A number from `mnnconv devices`, or part of a name. A GPU by default.",
        str,
        metavar="DEVICE",
        section="GPU",
    )
    memory: Text[MemoryKind] = Text(
        "--memory",
        "auto (the default), buffer, or with opencl image.",
        default=SessionOptions.memory,
        metavar="NAME",
        offers=CHOICES["memory"],
        section="GPU",
    )
    tuning: Text[Tuning] = Text(
        "--tuning",
        "none, fast (the default) or wide.",
        default=SessionOptions.tuning,
        metavar="LEVEL",
        offers=CHOICES["tuning"],
        section="GPU",
    )
    fallback: Flag = Flag("--no-fallback", "Fail if an op would run on the CPU.", default=True, section="GPU")

    def session(self) -> SessionOptions:
        return SessionOptions(
            backend=self.backend,
            threads=self.threads or SessionOptions.threads,
            activations=self.activations,
            device=self.device,
            precision=self.precision,
            memory=self.memory,
            tuning=self.tuning,
            fallback=self.fallback,
        )
