"""Finding the devices of Vulkan, Metal and OpenGL."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from mnnconv.errors import UsageError
from mnnconv.runtime.cpu.machine import usable_cores
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import ALIGNMENT
from mnnconv.runtime.gpu.webgpu.native import ffi, lib, text
from mnnconv.runtime.options import GPU_BACKENDS

# Flags of wgpu.h, which cffi cannot read. Labels are discarded, and no layer of validation is loaded.
_APIS = {"vulkan": 1, "opengl": 2, "metal": 4}
_DISCARD_LABELS = 4
_ADVICE = {
    "vulkan": "install your GPU's driver, or Mesa's lavapipe (mesa-vulkan-drivers) to run on the CPU",
    "metal": "only macOS has Metal",
    "opengl": "it takes EGL and a driver with compute shaders, such as Mesa's (libegl1, libgl1-mesa-dri)",
}
_APPLE_ADVICE = "on macOS, use the metal backend"
# wgpu does not count a device's compute units. The cost model gets those of a large discrete GPU, or an integrated one.
_DISCRETE_UNITS, _INTEGRATED_UNITS = 128, 16


def listed(backend: str) -> list[Device]:
    if not (devices := _found(backend)):
        advice = _APPLE_ADVICE if sys.platform == "darwin" and backend != "metal" else _ADVICE[backend]
        raise UsageError(f"no {GPU_BACKENDS[backend]} device was found; {advice}")
    if not (usable := [device for device in devices if backend != "opengl" or _has_compute_shaders(device)]):
        found = f"{devices[0].name} gives wgpu version {devices[0].driver}"
        raise UsageError(f"the opengl backend needs OpenGL 4.3 or OpenGL ES 3.1, and {found}; use vulkan or opencl")
    return usable


def _has_compute_shaders(device: Device) -> bool:
    """wgpu asks for OpenGL 3.3. Most drivers answer with their newest, but NVIDIA's on Linux does not."""
    version = re.search(r"(\d+)\.(\d+)", device.driver)
    least = (3, 1) if "OpenGL ES" in device.platform + device.driver else (4, 3)
    return version is not None and (int(version[1]), int(version[2])) >= least


@contextmanager
def _wayland_silenced() -> Iterator[None]:
    """Drivers look for a display. Where there is no desktop, libwayland prints an error unless it is given a path."""
    headless = not {"XDG_RUNTIME_DIR", "WAYLAND_DISPLAY"} & os.environ.keys()
    if headless:
        os.environ["WAYLAND_DISPLAY"] = os.devnull
    try:
        yield
    finally:
        if headless:
            os.environ.pop("WAYLAND_DISPLAY", None)


@cache
def instance(backend: str) -> Any:
    """Each backend has its own, so that it loads no other's driver. They live as long as the process."""
    extras = ffi.new("WGPUInstanceExtras *", {"chain": {"sType": lib.WGPUSType_InstanceExtras}})
    extras.backends, extras.flags = _APIS[backend], _DISCARD_LABELS
    return lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", {"nextInChain": ffi.addressof(extras.chain)}))


@cache
@_wayland_silenced()
def _found(backend: str) -> list[Device]:
    adapters = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance(backend), ffi.NULL, ffi.NULL))
    lib.wgpuInstanceEnumerateAdapters(instance(backend), ffi.NULL, adapters)
    return [_describe(backend, index, adapter) for index, adapter in enumerate(adapters)]


def limits(adapter: Any) -> Any:
    found = ffi.new("WGPULimits *")
    lib.wgpuAdapterGetLimits(adapter, found)
    return found


def features(adapter: Any) -> set[int]:
    """Those that we can use. wgpu lists cooperative matrices too, but refuses them as experimental."""
    wanted = (
        lib.WGPUFeatureName_TimestampQuery,
        lib.WGPUFeatureName_ShaderF16,
    )
    return {feature for feature in wanted if lib.wgpuAdapterHasFeature(adapter, feature)}


def _describe(backend: str, index: int, adapter: Any) -> Device:
    info, allowed, offered = ffi.new("WGPUAdapterInfo *"), limits(adapter), features(adapter)
    lib.wgpuAdapterGetInfo(adapter, info)
    on_cpu = info.adapterType == lib.WGPUAdapterType_CPU
    integrated = on_cpu or info.adapterType == lib.WGPUAdapterType_IntegratedGPU
    return Device(
        backend=backend,
        index=index,
        name=text(info.device),
        kind="cpu" if on_cpu else "gpu",
        platform=text(info.vendor) or GPU_BACKENDS[backend],
        version="wgpu-native " + ".".join(map(str, lib.wgpuGetVersion().to_bytes(4, "big"))),
        driver=text(info.description),
        units=usable_cores() if on_cpu else _INTEGRATED_UNITS if integrated else _DISCRETE_UNITS,
        memory=0,
        integrated=integrated,
        largest_buffer=min(allowed.maxBufferSize, allowed.maxStorageBufferBindingSize) // ALIGNMENT * ALIGNMENT,
        largest_group=min(allowed.maxComputeInvocationsPerWorkgroup, allowed.maxComputeWorkgroupSizeX),
        most_groups=allowed.maxComputeWorkgroupsPerDimension,
        most_buffers=allowed.maxStorageBuffersPerShaderStage,
        local_memory=allowed.maxComputeWorkgroupStorageSize,
        fast_local_memory=not on_cpu,
        cuts_loops=text(info.device).startswith("llvmpipe"),
        half_arithmetic=lib.WGPUFeatureName_ShaderF16 in offered,
        handle=adapter,
    )
