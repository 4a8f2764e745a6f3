"""Buffers, transfers and launches on one in-order queue."""

from __future__ import annotations

import struct
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.kernels import _opencl
from mnnconv.runtime.gpu import sources
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import Call, Kernel, Refusal, RefusedError
from mnnconv.runtime.gpu.opencl import packing
from mnnconv.runtime.gpu.opencl.compiler import Compiler
from mnnconv.runtime.gpu.opencl.devices import cl, context, explain, reported

_TOO_LARGE = (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES)


class Buffer:
    def __init__(self, device: Device, size: int) -> None:
        self.size, self._context = size, context(device)
        self.handle = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        self._images: dict[int, Any] = {}

    def image(self, itemsize: int) -> Any:
        """The same memory as a one-dimensional image of vec4s."""
        if itemsize not in self._images:
            channels = cl.channel_type.HALF_FLOAT if itemsize == 2 else cl.channel_type.FLOAT
            vec4, shape = cl.ImageFormat(cl.channel_order.RGBA, channels), (self.size // (4 * itemsize),)
            flags = cl.mem_flags.READ_ONLY
            self._images[itemsize] = cl.create_image(self._context, flags, vec4, shape, buffer=self.handle)
        return self._images[itemsize]


@dataclass
class Pinned:
    buffer: Buffer
    array: np.ndarray
    length: int

    def view(self) -> np.ndarray:
        return self.array

    def send(self, queue: Any) -> Any:
        return cl.enqueue_copy(queue, self.buffer.handle, self.array[: self.length], is_blocking=False)

    def fetch(self, queue: Any) -> Any:
        return cl.enqueue_copy(queue, self.array[: self.length], self.buffer.handle, is_blocking=False)


class OpenClDriver:
    refuses_launches = True
    flushes: tuple[int, ...] = (0, 8, 32)  # some drivers start nothing before a flush

    def __init__(self, device: Device, cache: Cache) -> None:
        self.device = device
        self.compiler = Compiler(device, cache)
        with reported(device):
            self.queue = cl.CommandQueue(context(device))
            self.timed_queue = cl.CommandQueue(context(device), properties=cl.command_queue_properties.PROFILING_ENABLE)

    def reported(self) -> AbstractContextManager[None]:
        return reported(self.device)

    def allocate(self, size: int) -> Buffer:
        return Buffer(self.device, size)

    def mirror(self, memory: Any, size: int, sent: bool) -> Pinned:
        buffer = cl.Buffer(context(self.device), cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        pinned = cl.enqueue_map_buffer(self.queue, buffer, access, 0, (size,), np.uint8)[0]
        pinned[:] = 0
        return Pinned(memory, pinned, size)

    def write(self, memory: Any, array: np.ndarray) -> None:
        cl.enqueue_copy(self.queue, memory.handle, array.reshape(-1))

    def read(self, memory: Any, array: np.ndarray) -> None:
        cl.enqueue_copy(self.queue, array, memory.handle)

    def clear(self, memory: Any, size: int) -> None:
        cl.enqueue_fill_buffer(self.queue, memory.handle, bytes(4), 0, size)

    def build(self, calls: Sequence[Call]) -> dict[Kernel, Refusal]:
        return self.compiler.load([call.kernel for call in calls])

    def commands(self, calls: Sequence[Call]) -> Launches:
        return Launches(self, calls)

    def finish(self) -> None:
        self.queue.finish()


class Launches:
    def __init__(self, driver: OpenClDriver, calls: Sequence[Call]) -> None:
        self._driver, self._calls = driver, calls
        self._kernels = [self._kernel(call) for call in calls]
        self._transfers: tuple[Any, ...] = ()  # pyopencl waits for the event of one when it is dropped

    def _kernel(self, call: Call) -> _opencl.Kernel:
        variant, name, group = call.kernel
        program, groups = self._driver.compiler.handle(variant), (group, 1, 1)[: len(call.items)]
        return _opencl.Kernel(program, name.encode(), list(_arguments(call)), call.items, groups)

    def bind(self, registers: array[int]) -> None:
        _opencl.bind(self._kernels, registers)

    def launch(self) -> None:
        self._replay(self._kernels, 0)

    def seconds(self, repeats: int) -> float:
        """By the clock, which gives the device's time or the host's cost of launching, whichever is longer."""
        kernels, start = self._kernels * repeats, time.perf_counter()
        try:
            self._replay(kernels, 0)
        finally:
            self._driver.finish()
        return (time.perf_counter() - start) / repeats

    def _replay(self, kernels: list[_opencl.Kernel], flush: int) -> None:
        try:
            _opencl.replay(kernels, self._driver.queue.int_ptr, flush)
        except _opencl.DriverError as error:
            code, routine, *culprit = error.args
            if code not in _TOO_LARGE or not culprit:
                raise
            kernel = self._calls[self._kernels.index(culprit[0])].kernel
            raise RefusedError(
                kernel, Refusal(explain(self._driver.device, code, routine), kernel.group // 2)
            ) from None

    def start(self, inputs: Any, outputs: Any, flush: int) -> None:
        queue = self._driver.queue
        sent = inputs.send(queue)
        self._replay(self._kernels, flush)
        self._transfers = sent, outputs.fetch(queue)
        queue.flush()

    def profile(self, inputs: Any, outputs: Any) -> list[float]:
        queue = self._driver.timed_queue
        self._driver.finish()
        events = [inputs.send(queue)]
        events += [cl.Event.from_int_ptr(kernel.enqueue(queue.int_ptr), retain=False) for kernel in self._kernels]
        events.append(outputs.fetch(queue))
        queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def wait(self) -> None:
        if self._transfers:
            self._transfers[-1].wait()
            self._transfers = ()


def _arguments(call: Call) -> Iterator[bytes | list[int]]:
    variant = call.kernel.variant
    kinds, itemsize = sources.parameters(variant.file, call.kernel.name), 2 if "HALF" in variant.defines else 4
    for name, value in call.arguments.items():
        if isinstance(value, Buffer):
            as_image = "IMAGE" in variant.defines and kinds[name] == "VEC4_SOURCE"
            yield struct.pack("P", (value.image(itemsize) if as_image else value.handle).int_ptr)
        elif value is None:
            yield struct.pack("P", 0)
    yield from packing.vectors(value for value in call.arguments.values() if isinstance(value, bytes | list))
