"""Finding OpenCL devices, and putting a driver's failures into words."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.kernels import _opencl

try:
    import pyopencl as cl
except ImportError as error:
    raise UsageError(f"the opencl backend needs pyopencl: pip install 'mnnconv[opencl]' ({error})") from None

__all__ = ["Device", "choose", "cl", "context", "listed", "reported"]

# Kernels are made and launched without pyopencl, through the loader that it is linked to. It would take a millisecond
# and a cache of pickles to make each one, and several microseconds more to launch it.
_opencl.connect(lambda name: ctypes.cast(ctypes.CDLL(cl._cl.__file__)[name], ctypes.c_void_p).value or 0)

_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
# Which memory the makers of phone GPUs advise, by a word of the device's name.
_ADVISED_MEMORY = {"adreno": "image", "mali": "buffer", "immortalis": "buffer"}
_first_process: list[int] = []
_contexts: dict[int, Any] = {}


@dataclass(frozen=True, kw_only=True)
class Device:
    index: int
    name: str
    kind: str  # "gpu", "cpu" or "accelerator"
    platform: str
    version: str
    driver: str
    units: int
    memory: int
    integrated: bool  # shares the host's memory
    largest_buffer: int
    largest_image: int  # in vec4s; 0 without images
    largest_group: int
    local_memory: int
    fast_local_memory: bool
    exact_division: bool
    handle: Any = field(repr=False, compare=False)

    @property
    def advised_memory(self) -> str | None:
        return next((memory for word, memory in _ADVISED_MEMORY.items() if word in self.name.lower()), None)


def _describe(index: int, handle: Any) -> Device:
    kinds = {cl.device_type.GPU: "gpu", cl.device_type.CPU: "cpu"}
    return Device(
        index=index,
        name=handle.name.strip(),
        kind=next((kind for bit, kind in kinds.items() if handle.type & bit), "accelerator"),
        platform=handle.platform.name.strip(),
        version=handle.version.strip(),
        driver=handle.driver_version.strip(),
        units=handle.max_compute_units,
        memory=handle.global_mem_size,
        integrated=bool(handle.host_unified_memory),
        largest_buffer=handle.max_mem_alloc_size,
        largest_image=handle.image_max_buffer_size if handle.image_support else 0,
        largest_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_memory=handle.local_mem_size,
        fast_local_memory=handle.local_mem_type == cl.device_local_mem_type.LOCAL,
        exact_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        handle=handle,
    )


def listed() -> list[Device]:
    """The devices that can compile OpenCL 1.2. A driver that finds no hardware is skipped."""
    require_first_process()
    handles = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                handles += [handle for handle in platform.get_devices() if _usable(handle)]
    distinct = dict.fromkeys(handles)  # a driver may be registered twice
    return [_describe(index, handle) for index, handle in enumerate(distinct)]


def _usable(handle: Any) -> bool:
    return (
        handle.available and handle.compiler_available and not handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    )


def choose(devices: Sequence[Device], wanted: int | str | None) -> Device:
    """Choose by number, kind or part of the name. Of several, a discrete GPU comes first, then any GPU."""
    if not devices:
        raise UsageError(
            "no OpenCL 1.2 device was found; install your GPU's driver, or PoCL (pocl-opencl-icd) to run on the CPU"
        )
    text = "" if wanted is None else str(wanted).lower()
    if text.isdecimal():
        matching = [device for device in devices if device.index == int(text)]
    elif text in ("gpu", "cpu", "accelerator"):
        matching = [device for device in devices if device.kind == text]
    else:
        matching = [device for device in devices if text in device.name.lower() or text in device.platform.lower()]
    if not matching:
        known = ", ".join(f"{device.index} ({device.name})" for device in devices)
        raise UsageError(f"no OpenCL device matches {wanted!r}; choose from {known}")
    return min(matching, key=lambda device: (device.kind != "gpu", device.kind == "cpu", device.integrated))


def context(device: Device) -> Any:
    """One for each device, because a driver takes long to make it."""
    if device.index not in _contexts:
        with reported(device):
            _contexts.setdefault(device.index, cl.Context([device.handle]))
    return _contexts[device.index]


def require_first_process() -> None:
    """A driver's threads do not survive a fork, so a child that used it would hang."""
    if not _first_process:
        _first_process.append(os.getpid())
    if _first_process[0] != os.getpid():
        raise UsageError("OpenCL cannot be used in a process forked after its first use; start workers with 'spawn'")


@contextmanager
def reported(device: Device) -> Iterator[None]:
    try:
        yield
    except (cl.Error, _opencl.DriverError) as error:
        code, routine = (error.code, error.routine) if isinstance(error, cl.Error) else error.args
        what = "has too little memory for this model" if code in _EXHAUSTED else "failed"
        raise UnsupportedError(f"{device.name} {what}: {routine} gave {cl.status_code.to_string(code, '%d')}") from None
