"""The tests run on the preferred OpenCL device: a GPU where there is one, and otherwise PoCL."""

import dataclasses
import functools
import os
from pathlib import Path

import pytest

from mnnconv.errors import UsageError
from mnnconv.runtime.gpu import drivers
from mnnconv.runtime.gpu.device import choose
from mnnconv.runtime.options import SessionOptions
from tests.runtime.cpu import harness

CACHES = Path(__file__).parents[3] / "build" / "opencl"
# A driver reads these when it is loaded. With the last, PoCL compiles a kernel once for all sizes of work-group.
os.environ |= {
    "MNNCONV_CACHE": str(CACHES / "mnnconv"),
    "CUDA_CACHE_PATH": str(CACHES / "nvidia"),
    "POCL_CACHE_DIR": str(CACHES / "pocl"),
    "POCL_WORK_GROUP_SPECIALIZATION": "0",
}

# The plans of two kinds of device: whether products go through local memory, the compute units, and the memory.
KINDS = {"desktop": (True, 64, "buffer"), "phone": (False, 2, "image")}


@pytest.fixture(scope="session", autouse=True)
def device():
    try:
        return choose(drivers.listed("opencl"), None)
    except UsageError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def backends(device):
    """Gives the backend for a kind of device and a precision. They are kept, with their programs."""
    from mnnconv.runtime.gpu.backend import GpuBackend

    @functools.cache
    def backend(kind, precision="float"):
        staging, units, memory = KINDS[kind]
        result = GpuBackend(SessionOptions(backend="opencl", tuning="none", memory=memory, precision=precision))
        result.context.device = dataclasses.replace(device, fast_local_memory=staging, units=units)
        return result

    return backend


@pytest.fixture(params=KINDS)
def backend(request, backends):
    return backends(request.param)


@pytest.fixture
def check(backend):
    return functools.partial(harness.check, backend)
