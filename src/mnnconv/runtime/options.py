"""What a user can choose about a session. It imports no NumPy, so the command line can declare flags from it."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal, get_args

from mnnconv.errors import UsageError
from mnnconv.files import PathLike

BackendName = Literal["cpu", "opencl", "vulkan", "metal", "opengl", "reference"]
Precision = Literal["float", "half"]
Activations = Literal["float", "int8"]
MemoryKind = Literal["auto", "buffer", "image"]
Tuning = Literal["none", "fast", "wide"]

GPU_BACKENDS = {"opencl": "OpenCL", "vulkan": "Vulkan", "metal": "Metal", "opengl": "OpenGL"}
CHOICES: dict[str, tuple[str, ...]] = {
    "backend": get_args(BackendName),
    "activations": get_args(Activations),
    "precision": get_args(Precision),
    "memory": get_args(MemoryKind),
    "tuning": get_args(Tuning),
}
_NOT_FOR_GPUS_ALONE = ("backend", "threads", "activations", "precision")


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    """The arguments of `Session` after the path, which its docstring describes."""

    backend: BackendName = "cpu"
    threads: int = 1
    activations: Activations = "float"
    device: int | str | None = None
    precision: Precision = "float"
    memory: MemoryKind = "auto"
    tuning: Tuning = "fast"
    fallback: bool = True
    cache: PathLike | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
        if not isinstance(self.threads, int) or self.threads < 1:
            raise UsageError(f"threads must be a positive integer, not {self.threads!r}")
        if self.activations != "float" and self.backend != "cpu":
            raise UsageError(f"activations applies only to the cpu backend, not to {self.backend}")
        if self.precision != "float" and self.backend == "reference":
            raise UsageError("precision applies only to the cpu and GPU backends, not to reference")
        if self.backend not in GPU_BACKENDS:
            for option in fields(self):
                if option.name not in _NOT_FOR_GPUS_ALONE and getattr(self, option.name) != option.default:
                    raise UsageError(f"{option.name} applies only to the GPU backends, not to {self.backend}")
