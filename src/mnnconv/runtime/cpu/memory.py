"""Memory that outlives a plan or a run: packed weights and arenas."""

from __future__ import annotations

import mmap
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from mnnconv.ir import Const
from mnnconv.runtime.cpu.script import ALIGNMENT

HUGE_PAGE = 2 << 20

#: For each constant that is still alive, the forms that it has been prepared in.
Prepared = WeakKeyDictionary[Const, dict[Hashable, np.ndarray]]


def allocate(size: int) -> np.ndarray:
    """Aligned bytes. Large blocks ask for huge pages, which fault faster and spare the address translation."""
    if size < HUGE_PAGE:
        block = np.zeros(size + ALIGNMENT, np.uint8)
        start = -_address(block) % ALIGNMENT
        return block[start : start + size]
    try:
        pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size} bytes") from None
    block = np.frombuffer(pages, np.uint8)
    start = -_address(block) % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return block[start : start + size]


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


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
