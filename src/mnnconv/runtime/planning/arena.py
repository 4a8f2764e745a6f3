"""Placing buffers in one block of memory so that those in use at the same time never overlap."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from mnnconv.ir.symbolic import highest, hint, is_symbolic, round_up


class Lifetime(NamedTuple):
    """`size` bytes, needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def place(buffers: Sequence[Lifetime], alignment: int = 64) -> tuple[list[int], int]:
    """An offset for each buffer, and the size of the arena.

    Buffers take the lowest gap that fits, in the order of their first use and the largest first within a step. Low
    offsets are thus reused soonest, while they are still in cache.

    Symbolic sizes are placed in that way at their present values. At other values the buffers keep their order in
    memory, and each starts where the ones below it end.
    """
    lengths = [max(round_up(hint(buffer.size), alignment), alignment) for buffer in buffers]
    offsets = [0] * len(buffers)
    below: list[list[int]] = [[] for _ in buffers]  # for each buffer, those that were its lower neighbour at some step
    alive: list[int] = []  # by address
    for index in sorted(range(len(buffers)), key=lambda i: (buffers[i].first, -lengths[i])):
        alive = [other for other in alive if buffers[other].last >= buffers[index].first]
        for other in alive:
            if offsets[other] - offsets[index] >= lengths[index]:
                below[other].append(index)
                break
            offsets[index] = offsets[other] + lengths[other]
        position = bisect.bisect(alive, offsets[index], key=offsets.__getitem__)
        if position:
            below[index].append(alive[position - 1])
        alive.insert(position, index)
    if is_symbolic(*(buffer.size for buffer in buffers)):
        return _stack([round_up(buffer.size, alignment) for buffer in buffers], below, offsets)
    return offsets, max(map(sum, zip(offsets, lengths, strict=True)), default=0)


def _stack(lengths: Sequence[int], below: Sequence[Sequence[int]], present: Sequence[int]) -> tuple[list[int], int]:
    """Offsets that put each buffer above those in `below`. Its `present` offset is higher than theirs."""
    offsets = [0] * len(lengths)
    for index in sorted(range(len(lengths)), key=present.__getitem__):
        offsets[index] = highest([offsets[other] + lengths[other] for other in below[index]])
    return offsets, highest([offset + length for offset, length in zip(offsets, lengths, strict=True)])
