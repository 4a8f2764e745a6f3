"""What a user can ask of an image input. It imports nothing heavy, as the commands' help needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mnnconv.errors import UsageError

FORMATS = ("rgb", "bgr", "grey", "rgba", "bgra")


@dataclass(frozen=True, kw_only=True)
class Images:
    """How an image becomes an input: `(pixel - mean) * scale`, with one number or one for each channel."""

    #: None where the user did not state it, which leaves the pixels as they are.
    mean: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    #: One of `FORMATS`; by default RGB, or grey for an input with one channel.
    format: str | None = None
    #: Height and width, where the model leaves them open.
    size: tuple[int, int] | None = None
    #: The shares of the height and of the width to keep, about the centre.
    crop: tuple[float, float] = (1.0, 1.0)

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise UsageError(f"unknown format {self.format!r}; choose from {', '.join(FORMATS)}")
        if not all(0 < share <= 1 for share in self.crop):
            raise UsageError("the share of an image to keep must be above 0, up to 1")
        if self.size is not None and min(self.size) <= 0:
            raise UsageError("an image's height and width must be positive")
        if not all(self.scale or ()):
            raise UsageError("an image's scale cannot be 0")

    @property
    def is_stated(self) -> bool:
        """Whether the user said how pixels are normalised."""
        return bool(self.mean or self.scale)
