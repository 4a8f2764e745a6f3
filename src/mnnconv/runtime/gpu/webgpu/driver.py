"""One model's use of a device through wgpu."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import Call, Kernel, Refusal, aligned, failure
from mnnconv.runtime.gpu.webgpu.compiler import Compiler
from mnnconv.runtime.gpu.webgpu.dispatches import Dispatches
from mnnconv.runtime.gpu.webgpu.memory import STORAGE, Buffer, Staging
from mnnconv.runtime.gpu.webgpu.native import DriverError, check, lib
from mnnconv.runtime.gpu.webgpu.passes import Stopwatch
from mnnconv.runtime.gpu.webgpu.queue import shared_queue


class WebGpuDriver:
    refuses_launches = False
    flushes: tuple[int, ...] = (0,)

    def __init__(self, device: Device, cache: Cache) -> None:
        self._device = device
        with self._explained():
            self._queue = shared_queue(device)
        with self.reported():
            self._stopwatch = Stopwatch(self._queue)
        self._compiler = Compiler(device, self._queue, cache)

    @contextmanager
    def reported(self) -> Iterator[None]:
        with self._queue.turn(), self._explained():
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
            check()
        except DriverError as error:
            message, exhausted = error.args
            raise UnsupportedError(failure(self._device.name, " ".join(message.split()), exhausted)) from None

    def allocate(self, size: int) -> Buffer:
        return Buffer(self._queue.buffer(size, STORAGE), size)

    def mirror(self, memory: Any, size: int, sent: bool) -> Staging:
        return Staging(self._queue, memory, size, sent)

    def write(self, memory: Any, array: np.ndarray) -> None:
        self._queue.write(memory.handle, array)

    def read(self, memory: Any, array: np.ndarray) -> None:
        staging = self.mirror(memory, aligned(array.nbytes), sent=False)
        self._queue.submit(self._queue.encode([staging.copy]))
        array[...] = np.ndarray(array.shape, array.dtype, staging.view())

    def clear(self, memory: Any, size: int) -> None:
        queue = self._queue
        queue.submit(queue.encode([lambda encoder: lib.wgpuCommandEncoderClearBuffer(encoder, memory.handle, 0, size)]))

    def build(self, calls: Sequence[Call]) -> dict[Kernel, Refusal]:
        return self._compiler.load(calls)

    def commands(self, calls: Sequence[Call]) -> Dispatches:
        return Dispatches(self._device, self._queue, self._compiler, self._stopwatch, calls)

    def finish(self) -> None:
        self._queue.finish()
