"""Compute passes, and timing them on the device."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mnnconv.kernels import _webgpu
from mnnconv.runtime.gpu.webgpu.memory import Buffer, Staging
from mnnconv.runtime.gpu.webgpu.native import address, ffi, lib, owned, wgpu
from mnnconv.runtime.gpu.webgpu.queue import Queue, Step

_QUERIES = 512
_NO_QUERY = 0xFFFFFFFF


@dataclass(frozen=True)
class Pass:
    """A step of dispatches, as `record` takes them. `timestamps` are a query set and the queries at both ends."""

    table: bytes = b""
    timestamps: tuple[Any, int, int] | None = None

    def __call__(self, encoder: Any) -> None:
        descriptor = ffi.NULL
        if self.timestamps:
            writes = ffi.new("WGPUPassTimestampWrites *", (ffi.NULL, *self.timestamps))
            descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
        compute_pass = owned(lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor), "ComputePassEncoder")
        _webgpu.record(address(compute_pass), self.table)
        lib.wgpuComputePassEncoderEnd(compute_pass)


class Stopwatch:
    """It reads the device's timestamps, or the host's clock where the device has none."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        if queue.timestamps:
            kind = ffi.new("WGPUQuerySetDescriptor *", {"type": lib.WGPUQueryType_Timestamp, "count": _QUERIES})
            self._queries = queue.owned(lib.wgpuDeviceCreateQuerySet(queue.device, kind), "QuerySet")
            size, usage = 8 * _QUERIES, wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
            self._ticks = Buffer(queue.buffer(size, usage), size)
            self._staging = Staging(queue, self._ticks, size, sent=False)

    def run(self, steps: Sequence[Step]) -> list[float]:
        """Run the steps, and give the seconds of each."""
        if not self._queue.timestamps:
            return [self._by_clock(step) for step in steps]
        most = _QUERIES // 2
        return [seconds for at in range(0, len(steps), most) for seconds in self._by_device(steps[at : at + most])]

    def _by_clock(self, step: Step) -> float:
        command_buffer = self._queue.encode([step])
        self._queue.finish()
        start = time.perf_counter()
        self._queue.submit(command_buffer)
        self._queue.finish()
        return time.perf_counter() - start

    def _by_device(self, steps: Sequence[Step]) -> list[float]:
        timed = [part for index, step in enumerate(steps) for part in self._between(2 * index, 2 * index + 1, step)]
        self._staging.unmap()
        self._queue.submit(self._queue.encode([*timed, partial(self._resolve, 2 * len(steps)), self._staging.copy]))
        starts, ends = self._staging.view().view(np.int64).reshape(-1, 2)[: len(steps)].T
        tick = lib.wgpuQueueGetTimestampPeriod(self._queue.handle) * 1e-9
        return (np.maximum(ends - starts, 0) * tick).tolist()

    def _between(self, start: int, end: int, step: Step) -> list[Step]:
        """Only a pass writes timestamps, so a copy lies between two empty ones."""
        if isinstance(step, Pass):
            return [replace(step, timestamps=(self._queries, start, end))]
        return [Pass(b"", (self._queries, _NO_QUERY, start)), step, Pass(b"", (self._queries, end, _NO_QUERY))]

    def _resolve(self, count: int, encoder: Any) -> None:
        lib.wgpuCommandEncoderResolveQuerySet(encoder, self._queries, 0, count, self._ticks.handle, 0)
