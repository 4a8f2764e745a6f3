"""Placing buffers in one block of memory so that those in use at the same time never overlap."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class Lifetime(NamedTuple):
    """`size` bytes, needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def place(buffers: Sequence[Lifetime], alignment: int = 64) -> tuple[list[int], int]:
    """An offset for each buffer, and the size of the arena.

    Buffers take the lowest gap that fits, in the order of their first use and the largest first within a step. Low
    offsets are thus reused soonest, while they are still in cache.
    """
    offsets, size = [0] * len(buffers), 0
    alive: list[tuple[int, int, int]] = []  # (start, end, last step), by address
    for index in sorted(range(len(buffers)), key=lambda i: (buffers[i].first, -buffers[i].size)):
        buffer = buffers[index]
        alive = [entry for entry in alive if entry[2] >= buffer.first]
        length, offset = -(-buffer.size // alignment) * alignment, 0
        for start, end, _ in alive:
            if start - offset >= length:
                break
            offset = end
        bisect.insort(alive, (offset, offset + length, buffer.last))
        offsets[index], size = offset, max(size, offset + length)
    return offsets, size
