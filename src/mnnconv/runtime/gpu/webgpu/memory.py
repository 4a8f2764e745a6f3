"""Buffers on the device, and those through which the host reaches them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.webgpu.native import address, ffi, lib, wgpu
from mnnconv.runtime.gpu.webgpu.queue import Queue

STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_SENDING = wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC
_FETCHING = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST


@dataclass(eq=False)
class Buffer:
    handle: Any
    size: int


class Staging:
    """A mirror of a buffer. It belongs to the host while it is mapped, and otherwise to the device."""

    def __init__(self, queue: Queue, mirrored: Buffer, size: int, sent: bool) -> None:
        self._queue, self._mirrored, self._size, self._sent = queue, mirrored, size, sent
        self._handle = queue.buffer(size, _SENDING if sent else _FETCHING)
        self.length = size
        self._ticket = 0  # of a mapping that was asked for
        self._mapped = False
        self._address, self._view = 0, np.empty(0, np.uint8)

    def copy(self, encoder: Any) -> None:
        ends = (self._handle, self._mirrored.handle)
        source, target = ends if self._sent else reversed(ends)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source, 0, target, 0, self.length)

    def unmap(self) -> None:
        """Give it to the device, as a submission with its `copy` requires."""
        if self._ticket:
            self.view()
        if self._mapped:
            lib.wgpuBufferUnmap(self._handle)
            self._mapped = False

    def map(self) -> None:
        """Ask for it back, without waiting."""
        mode = wgpu.MapMode.WRITE if self._sent else wgpu.MapMode.READ
        self._ticket = self._queue.start_mapping(self._handle, mode, self._size)

    def view(self) -> np.ndarray:
        if not self._mapped:
            if not self._ticket:
                self.map()
            self._queue.end_mapping(self._ticket)
            self._ticket, self._mapped = 0, True
            mapped_range = lib.wgpuBufferGetMappedRange if self._sent else lib.wgpuBufferGetConstMappedRange
            pointer = mapped_range(self._handle, 0, self._size)
            if address(pointer) != self._address:
                self._address, self._view = address(pointer), np.frombuffer(ffi.buffer(pointer, self._size), np.uint8)
        return self._view
