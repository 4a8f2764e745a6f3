"""What a user can choose about the OpenCL backend."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.errors import UsageError
from mnnconv.files import PathLike

CHOICES = {
    "precision": ("float", "half"),
    "memory": ("auto", "buffer", "image"),
    "tuning": ("none", "fast", "wide"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Session` describes these."""

    device: int | str | None = None
    precision: str = "float"
    memory: str = "auto"
    tuning: str = "fast"
    fallback: bool = True
    cache: PathLike | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UsageError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
