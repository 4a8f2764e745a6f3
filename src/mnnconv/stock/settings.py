"""Which build of stock MNN runs a file, and how."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from mnnconv.errors import UsageError

Backend = Literal["cpu", "opencl", "vulkan", "metal", "cuda", "opengl", "nn"]
Level = Literal["high", "normal", "low"]
GpuMemory = Literal["auto", "buffer", "image"]

#: The values of stock's `MNNForwardType`. "nn" is CoreML or NNAPI, whichever the build has.
_BACKENDS = {"cpu": 0, "metal": 1, "cuda": 2, "opencl": 3, "nn": 5, "opengl": 6, "vulkan": 7}
#: The values of stock's `PrecisionMode` and `MemoryMode`.
_LEVELS = {"normal": 0, "high": 1, "low": 2}
#: Bits of stock's `MNNGpuMode`.
_GPU_MEMORY = {"auto": 0, "buffer": 1 << 6, "image": 1 << 7}
_NO_TUNING, _WIDE_TUNING = 1 << 0, 1 << 2

#: The metadata of a file whose layers are to compute in int8 by stock's low-memory mode.
LOW_MEMORY = {"mnnconv.memory": "low"}


def wants_low_memory(metadata: Mapping[str, str]) -> bool:
    return LOW_MEMORY.items() <= metadata.items()


@dataclass(frozen=True)
class StockSettings:
    """`python` is the command of another Python that has MNN; by default it is this one.

    Precision "low" is float16. Memory "low" keeps packed weights packed, and quantizes their inputs at run time;
    None is "normal", unless `for_file` finds that the file asks for "low".
    `threads` is for the CPU, `gpu_memory` for OpenCL, and `gpu_tuning` (a slow start) for OpenCL and Vulkan.
    """

    python: tuple[str, ...] = ()
    backend: Backend = "cpu"
    precision: Level = "high"
    memory: Level | None = None
    threads: int = 1
    gpu_memory: GpuMemory = "auto"
    gpu_tuning: bool = False

    def __post_init__(self) -> None:
        for name, kind in {"backend": Backend, "precision": Level, "memory": Level, "gpu_memory": GpuMemory}.items():
            if (value := getattr(self, name)) not in get_args(kind) and (name, value) != ("memory", None):
                raise UsageError(f"stock MNN's {name} is one of {', '.join(get_args(kind))}, and not {value!r}")
        if self.threads < 1:
            raise UsageError(f"stock MNN needs one thread at least, and not {self.threads}")
        if self.gpu_memory != "auto" and self.backend != "opencl":
            raise UsageError("only stock MNN's opencl backend has a choice between buffers and images")

    def for_file(self, metadata: Mapping[str, str]) -> StockSettings:
        """With the memory mode that a file's metadata asks for, unless one is stated."""
        return replace(self, memory=self.memory or ("low" if wants_low_memory(metadata) else "normal"))

    def schedule_config(self) -> dict[str, int]:
        """The settings as stock's Python binding takes them. For a GPU, `numThread` holds the mode bits."""
        gpu_mode = _GPU_MEMORY[self.gpu_memory] | (_WIDE_TUNING if self.gpu_tuning else _NO_TUNING)
        return {
            "backend": _BACKENDS[self.backend],
            "precision": _LEVELS[self.precision],
            "memory": _LEVELS[self.memory or "normal"],
            "numThread": gpu_mode if self.backend in ("opencl", "vulkan") else self.threads,
        }
