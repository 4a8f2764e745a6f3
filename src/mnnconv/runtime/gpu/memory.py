"""How the tensors of a run share a device's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from mnnconv.ir.symbolic import hint, upper_bound
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import ALIGNMENT, Memory, aligned
from mnnconv.runtime.planning.arena import Lifetime

MIN_SPARE_BYTES, MAX_SPARE_BYTES = 256 << 10, 128 << 20


def capacity(device: Device, size: int) -> int:
    """The bytes to allocate for `size`. A symbolic one gets room to double, and a guard that it stays within that."""
    present = hint(size)
    allowed = max(device.largest_buffer - aligned(present) - ALIGNMENT, 0)
    spare = min(max(present, MIN_SPARE_BYTES), MAX_SPARE_BYTES, allowed)
    return upper_bound(size, present + spare)


@dataclass(frozen=True, slots=True)
class Place:
    memory: Memory
    offset: int = 0  # in bytes


class Pool:
    """Memory for tensors that live within one run. Programs on one queue never overlap, so they all share it.

    Tensors get whole buffers rather than parts of an arena: a kernel may not read an image and write its buffer.
    """

    def __init__(self) -> None:
        self._memories: WeakSet[Memory] = WeakSet()

    def assign(self, lifetimes: Sequence[Lifetime], allocate: Callable[[int], Memory]) -> list[Memory]:
        """`lifetimes` are in the order of their first use."""
        sizes, slots = _share(lifetimes)
        idle, chosen = sorted(self._memories, key=lambda memory: memory.size), {}
        for slot in sorted(range(len(sizes)), key=sizes.__getitem__):
            while idle and idle[0].size < sizes[slot]:
                del idle[0]
            chosen[slot] = idle.pop(0) if idle else allocate(sizes[slot])
        self._memories.update(chosen.values())
        return [chosen[slot] for slot in slots]


def _share(lifetimes: Sequence[Lifetime]) -> tuple[list[int], list[int]]:
    """The sizes of some slots, and each tensor's slot: the free one that fits best, or else the largest, enlarged."""
    sizes: list[int] = []
    busy_until: list[int] = []
    slots = []
    for tensor in lifetimes:
        free = sorted((slot for slot, last in enumerate(busy_until) if last < tensor.first), key=sizes.__getitem__)
        slot = next((slot for slot in free if sizes[slot] >= tensor.size), free[-1] if free else len(sizes))
        if slot == len(sizes):
            sizes.append(0)
            busy_until.append(0)
        sizes[slot], busy_until[slot] = max(sizes[slot], tensor.size), tensor.last
        slots.append(slot)
    return sizes, slots
