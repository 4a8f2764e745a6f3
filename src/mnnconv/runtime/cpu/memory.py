"""The arenas that runs work in."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from mnnconv.memory import allocate

MAX_SPARE_BYTES = 256 << 20


class Arenas:
    """All plans of a model share one arena, and there is another only for each run that overlaps with the others."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []

    def take(self, size: int) -> np.ndarray:
        """One that is too small is replaced with room to grow. Pages that no run has touched take no memory."""
        try:
            arena = self._idle.pop()
        except IndexError:
            return allocate(size)
        if len(arena) >= size:
            return arena
        del arena
        with suppress(MemoryError):
            return allocate(size + min(3 * size, MAX_SPARE_BYTES))
        return allocate(size)

    def give_back(self, arena: np.ndarray) -> None:
        self._idle.append(arena)
