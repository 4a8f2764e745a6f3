"""Buffers on the device, and those through which the host reaches them."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.kernels._webgpu import ON_MAPPED, mappings
from mnnconv.runtime.gpu.webgpu.native import DriverError, address, ffi, lib, wgpu
from mnnconv.runtime.gpu.webgpu.queue import Queue

STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_SENDING = wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC
_FETCHING = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_PENDING = 0  # no status of a mapping
_keys = itertools.count(1)


@dataclass(eq=False)
class Buffer:
    handle: Any
    size: int


class Staging:
    """A mirror of a buffer. It belongs to the host while it is mapped, and otherwise to the device.

    Its one state is its entry in `mappings`, which changes right before the call that it stands for. A Ctrl-C then
    cannot part the two, and wgpu would abort if they were parted.
    """

    def __init__(self, queue: Queue, mirrored: Buffer, size: int, sent: bool) -> None:
        self._queue, self._mirrored, self._size, self._sent = queue, mirrored, size, sent
        self._handle = queue.buffer(size, _SENDING if sent else _FETCHING)
        self.length = size
        self._key = next(_keys)
        weakref.finalize(self, mappings.pop, self._key, None)
        at_once, callback = lib.WGPUCallbackMode_AllowSpontaneous, ffi.cast("WGPUBufferMapCallback", ON_MAPPED)
        self._on_mapped = (ffi.NULL, at_once, callback, ffi.cast("void *", self._key))
        self._address, self._view = 0, np.empty(0, np.uint8)

    def copy(self, encoder: Any) -> None:
        ends = (self._handle, self._mirrored.handle)
        source, target = ends if self._sent else reversed(ends)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source, 0, target, 0, self.length)

    def unmap(self) -> None:
        """Give it to the device, as a submission with its `copy` requires."""
        if self._key in mappings:
            self._await_mapping()
            del mappings[self._key]
            lib.wgpuBufferUnmap(self._handle)

    def map(self) -> None:
        """Ask for it back, without waiting."""
        if self._key not in mappings:
            mode = wgpu.MapMode.WRITE if self._sent else wgpu.MapMode.READ
            mappings[self._key] = _PENDING
            lib.wgpuBufferMapAsync(self._handle, mode, 0, self._size, self._on_mapped)

    def _await_mapping(self) -> None:
        self._queue.wait_until(lambda: mappings[self._key] != _PENDING)
        if mappings[self._key] != lib.WGPUMapAsyncStatus_Success:
            self._queue.check_health()
            raise DriverError("a buffer could not be mapped", False)

    def view(self) -> np.ndarray:
        self.map()
        self._await_mapping()
        self._queue.check_health()  # the memory of a lost device is gone
        mapped_range = lib.wgpuBufferGetMappedRange if self._sent else lib.wgpuBufferGetConstMappedRange
        pointer = mapped_range(self._handle, 0, self._size)
        if address(pointer) != self._address:
            self._address, self._view = address(pointer), np.frombuffer(ffi.buffer(pointer, self._size), np.uint8)
        return self._view
