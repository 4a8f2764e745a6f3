"""A command queue: transfers and launches run on the device in the order in which they are enqueued."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mnnconv.kernels import _opencl
from mnnconv.runtime.gpu.opencl.devices import Device, cl, context
from mnnconv.runtime.gpu.opencl.memory import Memory

Kernel = _opencl.Kernel
bind_kernels = _opencl.bind

_TOO_LARGE = (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES)


class Event(NamedTuple):
    """Keep the event of a transfer until it is done: pyopencl waits for it when it is dropped."""

    handle: Any

    def wait(self) -> None:
        self.handle.wait()

    @property
    def seconds(self) -> float:
        """The duration of a finished command of a `profiling` queue."""
        return (self.handle.profile.end - self.handle.profile.start) * 1e-9


class Queue:
    def __init__(self, device: Device, profiling: bool = False) -> None:
        self._device = device
        properties = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        self._handle = cl.CommandQueue(context(device), properties=properties)

    def upload(self, array: np.ndarray) -> Memory:
        """A new buffer with the contents of a dense array."""
        memory = Memory(self._device, array.nbytes)
        cl.enqueue_copy(self._handle, memory.buffer, array.reshape(-1))
        return memory

    def pinned(self, size: int) -> np.ndarray:
        """Host memory that the device copies to and from directly."""
        buffer = cl.Buffer(context(self._device), cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._handle, buffer, access, 0, (size,), np.uint8)[0]

    def write(self, memory: Memory, array: np.ndarray) -> Event:
        return Event(cl.enqueue_copy(self._handle, memory.buffer, array, is_blocking=False))

    def read(self, memory: Memory, array: np.ndarray) -> Event:
        return Event(cl.enqueue_copy(self._handle, array, memory.buffer, is_blocking=False))

    def clear(self, memory: Memory, size: int) -> None:
        """Zero the first `size` bytes."""
        cl.enqueue_fill_buffer(self._handle, memory.buffer, bytes(4), 0, size)

    def launch(self, kernel: Kernel) -> Event:
        return Event(cl.Event.from_int_ptr(kernel.enqueue(self._handle.int_ptr), retain=False))

    def replay(self, kernels: Sequence[Kernel], flush: int = 0) -> None:
        """Launch them all from one loop in C, and flush the queue after every `flush` launches."""
        _opencl.replay(list(kernels), self._handle.int_ptr, flush)

    def try_replay(self, kernels: Sequence[Kernel]) -> bool:
        """Launch them and wait. Returns False if one needs more than the device gives a work-group."""
        try:
            self.replay(kernels)
        except _opencl.DriverError as error:
            if error.args[0] not in _TOO_LARGE:
                raise
            return False
        finally:
            self.finish()
        return True

    def flush(self) -> None:
        self._handle.flush()

    def finish(self) -> None:
        self._handle.finish()
