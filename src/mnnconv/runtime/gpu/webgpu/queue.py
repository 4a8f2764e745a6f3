"""An opened device with its one queue, which all models of the process share."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import ALIGNMENT
from mnnconv.runtime.gpu.webgpu import devices
from mnnconv.runtime.gpu.webgpu.native import DriverError, check, ffi, lib, on_error, owned, text, wgpu

#: Something to do on the device: it records itself with a command encoder.
Step = Callable[[Any], None]

# A sleeping thread takes long to wake, so a wait for a GPU first polls for this many seconds.
_SPIN = 0.005
# Written bytes wait in memory of wgpu's until the queue runs, so it is made to run after this many.
_STAGED_BYTES = 32 << 20
# OpenGL has one context. wgpu aborts if a thread waits long for it, as it would while another compiles.
_OPENGL_LOCK = threading.RLock()


class Queue:
    def __init__(self, device: Device) -> None:
        self._spin = _SPIN if device.kind == "gpu" else 0
        self.lock = _OPENGL_LOCK if device.backend == "opengl" else None
        self._staged = 0
        self._lost: list[str] = []
        self._on_lost = ffi.callback("WGPUDeviceLostCallback", lambda _, __, said, *___: self._lost.append(text(said)))
        features = devices.features(device.handle)
        self.timestamps = lib.WGPUFeatureName_TimestampQuery in features
        self.device = self._opened(device, ffi.new("WGPUFeatureName[]", sorted(features)))
        self.handle = lib.wgpuDeviceGetQueue(self.device)
        #: Buffers that every dispatch binds as written. On OpenGL wgpu sets a barrier only after a write, so without
        #: one a dispatch could overwrite what the one before it still reads.
        self.fences = [self.buffer(ALIGNMENT, wgpu.BufferUsage.STORAGE)] if device.backend == "opengl" else []

    def _opened(self, device: Device, features: Any) -> Any:
        """It gets the limits that `device` states, so wgpu holds us to them."""
        limits = devices.limits(device.handle)
        limits.maxComputeInvocationsPerWorkgroup = limits.maxComputeWorkgroupSizeX = device.largest_group
        limits.maxComputeWorkgroupsPerDimension = device.most_groups
        limits.maxComputeWorkgroupStorageSize = device.local_memory
        limits.maxStorageBuffersPerShaderStage = device.most_buffers
        at_once = lib.WGPUCallbackMode_AllowSpontaneous
        descriptor = {
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": limits,
            "deviceLostCallbackInfo": {"mode": at_once, "callback": self._on_lost},
            "uncapturedErrorCallbackInfo": {"callback": on_error},
        }
        answers = []
        answer = ffi.callback(
            "WGPURequestDeviceCallback", lambda _, made, said, *__: answers.append((made, text(said)))
        )
        request = ffi.new("WGPUDeviceDescriptor *", descriptor)
        lib.wgpuAdapterRequestDevice(device.handle, request, {"mode": at_once, "callback": answer})
        ((handle, message),) = answers
        if not handle:
            raise DriverError(message, False)
        return handle

    def check_health(self) -> None:
        check()
        if self._lost:
            raise DriverError(f"the device was lost: {self._lost[0]}", False)

    def turn(self) -> AbstractContextManager[object]:
        """Within it, a thread may use the device."""
        return self.lock or nullcontext()

    def owned(self, handle: Any, kind: str) -> Any:
        return owned(handle, kind, self.lock)

    def buffer(self, size: int, usage: int) -> Any:
        descriptor = ffi.new("WGPUBufferDescriptor *", {"usage": usage, "size": size})
        return self.owned(lib.wgpuDeviceCreateBuffer(self.device, descriptor), "Buffer")

    def write(self, buffer: Any, array: np.ndarray) -> None:
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, data.size, _STAGED_BYTES):
            part = data[start : start + _STAGED_BYTES]
            if part.size % 4:
                part = np.pad(part, (0, -part.size % 4))
            lib.wgpuQueueWriteBuffer(self.handle, buffer, start, ffi.from_buffer(part), part.size)
            self.check_health()
            self._staged += part.size
            if self._staged >= _STAGED_BYTES:
                self.finish()

    def encode(self, steps: Iterable[Step]) -> Any:
        """A command buffer, which may be submitted once."""
        encoder = self.owned(lib.wgpuDeviceCreateCommandEncoder(self.device, ffi.NULL), "CommandEncoder")
        for step in steps:
            step(encoder)
        return self.owned(lib.wgpuCommandEncoderFinish(encoder, ffi.NULL), "CommandBuffer")

    def submit(self, *command_buffers: Any) -> None:
        self.check_health()
        lib.wgpuQueueSubmit(self.handle, len(command_buffers), command_buffers)
        self._staged = 0

    def wait_until(self, done: Callable[[], bool]) -> None:
        sleep_from = time.perf_counter() + self._spin
        while not done():
            self.check_health()
            lib.wgpuDevicePoll(self.device, time.perf_counter() >= sleep_from, ffi.NULL)

    def finish(self) -> None:
        if self._staged:
            self.submit()
        self.check_health()
        lib.wgpuDevicePoll(self.device, True, ffi.NULL)
        self.check_health()


@cache
def shared_queue(device: Device) -> Queue:
    """A driver takes long to open a device."""
    return Queue(device)
