"""The backends that a user can name."""

from __future__ import annotations

from mnnconv.errors import UsageError
from mnnconv.runtime.backend import Backend

NAMES = ("cpu", "reference")


def create(name: str = "cpu", threads: int = 1) -> list[Backend]:
    """The backends that `name` stands for, in order of preference. The reference needs none: NumPy runs it all."""
    if name not in NAMES:
        raise UsageError(f"unknown backend {name!r}; choose from {', '.join(NAMES)}")
    if not isinstance(threads, int) or threads < 1:
        raise UsageError(f"threads must be a positive integer, not {threads!r}")
    if name == "reference":
        return []
    from mnnconv.runtime.cpu import CpuBackend

    return [CpuBackend(threads)]
