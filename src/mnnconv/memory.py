"""Allocation that keeps loading quick: large blocks in huge pages, and many small objects without the collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mnnconv import system

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
# Faulting this much in as small pages takes as long as clearing a huge one.
MIN_HUGE_USE = HUGE_PAGE // 4


def allocate(size: int) -> np.ndarray:
    """Aligned zero bytes. Large blocks ask for huge pages, which fault faster and spare the address translation."""
    huge = (size + HUGE_PAGE - MIN_HUGE_USE) // HUGE_PAGE * HUGE_PAGE
    if not huge:
        block = np.zeros(size + ALIGNMENT, np.uint8)
        return block[-_address(block) % ALIGNMENT :][:size]
    try:
        pages = system.anonymous_memory(max(size, huge) + HUGE_PAGE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size} bytes") from None
    block = np.frombuffer(pages, np.uint8)
    start = -_address(block) % HUGE_PAGE
    system.prefer_huge_pages(pages, start, huge)
    return block[start : start + size]


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Graphs and plans are many small objects that form no cycles, so the collector would only scan them repeatedly."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
