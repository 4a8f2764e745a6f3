"""Which driver serves a backend. Each is imported when it is needed, since its library is an extra."""

from __future__ import annotations

from mnnconv.errors import UsageError
from mnnconv.extras import install_extra
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.device import Device, require_first_process
from mnnconv.runtime.gpu.driver import Driver


def listed(backend: str) -> list[Device]:
    """At least one device. Otherwise the error says what is missing."""
    require_first_process()
    if backend == "opencl":
        from mnnconv.runtime.gpu.opencl import devices as opencl

        return opencl.listed()
    try:
        import pcpp  # noqa: F401  # the translator to WGSL needs it later

        from mnnconv.runtime.gpu.webgpu import devices as webgpu
    except ImportError as error:
        raise UsageError(
            f"the {backend} backend needs {error.name}; install it with: {install_extra('wgpu')}"
        ) from None
    return webgpu.listed(backend)


def connect(device: Device, cache: Cache) -> Driver:
    if device.backend == "opencl":
        from mnnconv.runtime.gpu.opencl.driver import OpenClDriver

        return OpenClDriver(device, cache)
    from mnnconv.runtime.gpu.webgpu.driver import WebGpuDriver

    return WebGpuDriver(device, cache)
