"""The backends that a user can name."""

from __future__ import annotations

from mnnconv.errors import UsageError
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.opencl.settings import Settings

NAMES = ("cpu", "opencl", "reference")


def create(name: str = "cpu", threads: int = 1, settings: Settings | None = None) -> list[Backend]:
    """The backends that `name` stands for, in order of preference. The reference needs none: NumPy runs it all."""
    if name not in NAMES:
        raise UsageError(f"unknown backend {name!r}; choose from {', '.join(NAMES)}")
    if not isinstance(threads, int) or threads < 1:
        raise UsageError(f"threads must be a positive integer, not {threads!r}")
    settings = settings or Settings()
    if name != "opencl" and (
        changed := [key for key, value in vars(settings).items() if value != getattr(Settings, key)]
    ):
        raise UsageError(f"{changed[0]} applies only to the opencl backend, not to {name}")
    if name == "reference":
        return []
    from mnnconv.runtime.cpu import CpuBackend

    if name == "cpu":
        return [CpuBackend(threads)]
    from mnnconv.runtime.opencl.backend import OpenClBackend

    return [OpenClBackend(settings), CpuBackend(threads)]
