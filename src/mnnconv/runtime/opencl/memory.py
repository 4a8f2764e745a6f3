"""Memory on a device, and how the tensors of a run share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.runtime.arena import Lifetime
from mnnconv.runtime.opencl.devices import Device, cl, context

# Sizes and offsets are multiples of this, so a quad that starts in a tensor ends in its memory.
ALIGNMENT = 256


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Memory:
    """An OpenCL buffer."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = aligned(size)
        if self.size > device.largest_buffer:
            sizes = f"{size:,} bytes are needed in one piece, and it allows {device.largest_buffer:,}"
            raise UnsupportedError(f"{device.name} has too little memory for this model: {sizes}")
        self._context = context(device)
        self.buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, self.size)
        self._images: dict[int, Any] = {}

    def image(self, itemsize: int) -> Any:
        """The same memory as a one-dimensional image of quads."""
        if itemsize not in self._images:
            channels = cl.channel_type.HALF_FLOAT if itemsize == 2 else cl.channel_type.FLOAT
            quad, shape = cl.ImageFormat(cl.channel_order.RGBA, channels), (self.size // (4 * itemsize),)
            flags = cl.mem_flags.READ_ONLY
            self._images[itemsize] = cl.create_image(self._context, flags, quad, shape, buffer=self.buffer)
        return self._images[itemsize]


@dataclass(frozen=True, slots=True)
class Place:
    memory: Memory
    offset: int = 0  # in bytes


class Pool:
    """Memory for tensors that live within one run. Programs on one queue never overlap, so they all share it.

    Tensors get whole buffers rather than parts of an arena: a kernel may not read an image and write its buffer.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memories: WeakSet[Memory] = WeakSet()

    def assign(self, lifetimes: Sequence[Lifetime]) -> list[Memory]:
        """`lifetimes` are in order of birth."""
        sizes, slots = _share(lifetimes)
        idle, chosen = sorted(self._memories, key=lambda memory: memory.size), {}
        for slot in sorted(range(len(sizes)), key=sizes.__getitem__):
            while idle and idle[0].size < sizes[slot]:
                del idle[0]
            chosen[slot] = idle.pop(0) if idle else Memory(self._device, sizes[slot])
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


def pinned(device: Device, queue: Any, size: int) -> np.ndarray:
    """Host memory that the device copies to and from directly."""
    buffer = cl.Buffer(context(device), cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
    return cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, (size,), np.uint8)[0]
