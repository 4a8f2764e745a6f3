"""Memory that outlives a plan or a run: packed weights and arenas."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from mnnconv.ir import Const
from mnnconv.memory import allocate

#: For each constant that is still alive, the forms that it has been prepared in.
Prepared = WeakKeyDictionary[Const, dict[Hashable, np.ndarray]]


class Arenas:
    """All plans of a model share one arena, and there is another only for each run that overlaps with the others."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []

    def take(self, size: int) -> np.ndarray:
        with suppress(IndexError):
            arena = self._idle.pop()
            if len(arena) >= size:
                return arena
        return allocate(size)

    def give_back(self, arena: np.ndarray) -> None:
        self._idle.append(arena)
