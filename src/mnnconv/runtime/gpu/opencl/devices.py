"""Finding OpenCL devices, and putting a driver's failures into words."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.extras import install_extra
from mnnconv.kernels import _opencl
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import failure
from mnnconv.system import imported_function

try:
    import pyopencl as cl
except ImportError as error:
    raise UsageError(
        f"the opencl backend needs pyopencl ({error}); install it with: {install_extra('opencl')}"
    ) from None

__all__ = ["cl", "context", "explain", "listed", "reported"]

# Kernels are made and launched without pyopencl, through the loader that it is linked to. It would take a millisecond
# and a cache of pickles to make each one, and several microseconds more to launch it.
_opencl.connect(lambda name: imported_function(cl._cl.__file__, name, windows_library="OpenCL.dll"))

_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_contexts: dict[int, Any] = {}


def _has_matrix_units(handle: Any) -> bool:
    """NVIDIA's compiler takes inline PTX, and the instructions of ptx.cl came with compute capability 8.0."""
    return "cl_nv_device_attribute_query" in handle.extensions and handle.compute_capability_major_nv >= 8


def _describe(index: int, handle: Any) -> Device:
    kinds = {cl.device_type.GPU: "gpu", cl.device_type.CPU: "cpu"}
    return Device(
        backend="opencl",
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
        most_groups=2**31 - 1,
        most_buffers=handle.max_parameter_size // 8,
        local_memory=handle.local_mem_size,
        fast_local_memory=handle.local_mem_type == cl.device_local_mem_type.LOCAL,
        exact_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        half_arithmetic="cl_khr_fp16" in handle.extensions.split(),
        matrix_units=_has_matrix_units(handle),
        handle=handle,
    )


def listed() -> list[Device]:
    """The devices that can compile OpenCL 1.2. A driver that finds no hardware is skipped."""
    handles = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                handles += [handle for handle in platform.get_devices() if _usable(handle)]
    if not handles:
        raise UsageError(
            "no OpenCL 1.2 device was found; install your GPU's driver, or PoCL (pocl-opencl-icd) to run on the CPU"
        )
    distinct = dict.fromkeys(handles)  # a driver may be registered twice
    return [_describe(index, handle) for index, handle in enumerate(distinct)]


def _usable(handle: Any) -> bool:
    return (
        handle.available and handle.compiler_available and not handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    )


def context(device: Device) -> Any:
    """One for each device, because a driver takes long to make it."""
    if device.index not in _contexts:
        with reported(device):
            _contexts.setdefault(device.index, cl.Context([device.handle]))
    return _contexts[device.index]


def explain(device: Device, code: int, routine: str) -> str:
    return failure(device.name, f"{routine} gave {cl.status_code.to_string(code, '%d')}", code in _EXHAUSTED)


@contextmanager
def reported(device: Device) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise UnsupportedError(explain(device, error.code, error.routine)) from None
    except _opencl.DriverError as error:
        raise UnsupportedError(explain(device, *error.args[:2])) from None
