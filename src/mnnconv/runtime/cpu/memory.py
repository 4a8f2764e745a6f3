"""The arenas that runs work in."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from mnnconv.memory import allocate


class Arenas:
    """All plans of a model share one arena, and there is another only for each run that overlaps with the others."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []

    def take(self, size: int) -> np.ndarray:
        """One that is too small is replaced with room to spare, as the sizes of a stream often keep growing."""
        with suppress(IndexError):
            arena = self._idle.pop()
            if len(arena) >= size:
                return arena
            size = max(size, len(arena) * 3 // 2)
            del arena
        return allocate(size)

    def give_back(self, arena: np.ndarray) -> None:
        self._idle.append(arena)
