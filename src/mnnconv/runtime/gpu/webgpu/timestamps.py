"""Timing steps on the device."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.webgpu.memory import Buffer, Staging
from mnnconv.runtime.gpu.webgpu.native import ffi, lib, owned, wgpu
from mnnconv.runtime.gpu.webgpu.queue import Queue, Step

_QUERIES = 512
_UNUSED_QUERY = 0xFFFFFFFF


class Stopwatch:
    """It reads the device's timestamps, or the host's clock where the device has none."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        if queue.timestamps:
            kind = ffi.new("WGPUQuerySetDescriptor *", {"type": lib.WGPUQueryType_Timestamp, "count": _QUERIES})
            self._queries = owned(lib.wgpuDeviceCreateQuerySet(queue.device, kind), "QuerySet")
            size, usage = 8 * _QUERIES, wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
            self._ticks = Buffer(queue.buffer(size, usage), size)
            self._staging = Staging(queue, self._ticks, size, sent=False)

    def run(self, steps: Sequence[Step]) -> list[float]:
        """Run the steps, and give the seconds of each."""
        if not self._queue.timestamps:
            return [self._by_clock(step) for step in steps]
        most = _QUERIES - 1
        return [seconds for at in range(0, len(steps), most) for seconds in self._by_device(steps[at : at + most])]

    def _by_clock(self, step: Step) -> float:
        command_buffer = self._queue.encode([step])
        self._queue.finish()
        start = time.perf_counter()
        self._queue.submit(command_buffer)
        self._queue.finish()
        return time.perf_counter() - start

    def _by_device(self, steps: Sequence[Step]) -> list[float]:
        marked: list[Step] = [partial(self._mark, 0)]
        for index, step in enumerate(steps, 1):
            marked += [step, partial(self._mark, index)]
        self._staging.unmap()
        self._queue.submit(self._queue.encode([*marked, partial(self._resolve, len(steps) + 1), self._staging.copy]))
        ticks = self._staging.view().view(np.int64)[: len(steps) + 1]
        return (np.diff(ticks) * (lib.wgpuQueueGetTimestampPeriod(self._queue.handle) * 1e-9)).tolist()

    def _mark(self, index: int, encoder: Any) -> None:
        writes = ffi.new("WGPUPassTimestampWrites *", (ffi.NULL, self._queries, _UNUSED_QUERY, index))
        descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
        empty = owned(lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor), "ComputePassEncoder")
        lib.wgpuComputePassEncoderEnd(empty)

    def _resolve(self, count: int, encoder: Any) -> None:
        lib.wgpuCommandEncoderResolveQuerySet(encoder, self._queries, 0, count, self._ticks.handle, 0)
