"""The tests run on each API's preferred device: a GPU where there is one, and otherwise PoCL or Mesa's CPU drivers.

A test that takes `api`, `backends`, `backend` or `check` runs once for each API that `--gpus` asks for. Mesa compiles
slowly, so by default only its first case runs on Vulkan, and none on OpenGL, unless it is marked `every_gpu`.
Whichever API it runs on, each kernel that it plans must translate to WGSL, and from there to Metal's language.
"""

import dataclasses
import functools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mnnconv.errors import UsageError
from mnnconv.runtime.gpu import drivers
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.device import choose
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.options import SessionOptions
from tests.runtime.cpu import harness
from tests.runtime.gpu import metal

CACHES = Path(__file__).parents[3] / "build" / "opencl"
# A driver reads these when it is loaded. With the last, PoCL compiles a kernel once for all sizes of work-group.
os.environ |= {
    "MNNCONV_CACHE": str(CACHES / "mnnconv"),
    "CUDA_CACHE_PATH": str(CACHES / "nvidia"),
    "MESA_SHADER_CACHE_DIR": str(CACHES / "mesa"),
    "POCL_CACHE_DIR": str(CACHES / "pocl"),
    "POCL_WORK_GROUP_SPECIALIZATION": "0",
}

APIS = ("opencl", "metal") if sys.platform == "darwin" else ("opencl", "vulkan", "opengl")
# The plans of two kinds of device: whether products go through local memory, the compute units, and the memory.
KINDS = {"desktop": (True, 64, "buffer"), "phone": (False, 2, "image")}
MOST_BUFFERS = 8  # that WebGPU promises a shader
TRANSLATIONS = Cache(CACHES / "mnnconv", ["metal"])


def pytest_generate_tests(metafunc):
    if "api" in metafunc.fixturenames:
        chosen, marker = metafunc.config.getoption("--gpus"), metafunc.definition.get_closest_marker("gpus")
        apis = APIS if chosen in ("usual", "every") else chosen.split(",")
        metafunc.parametrize("api", [api for api in apis if not marker or api in marker.args])


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpus") != "usual":
        return
    seen, left_out = set(), []
    for item in items:
        api = item.callspec.params.get("api") if hasattr(item, "callspec") else None
        if item.path.parent == Path(__file__).parent and api in APIS[1:] and not item.get_closest_marker("every_gpu"):
            if api == "opengl" or (item.path, item.originalname) in seen:
                left_out.append(item)
            else:
                seen.add((item.path, item.originalname))
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def preferred(api):
    try:
        return choose(drivers.listed(api), None)
    except UsageError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def device():
    """OpenCL's."""
    return preferred("opencl")


@functools.cache
def _backend(api, kind, precision="float"):
    from mnnconv.runtime.gpu.backend import GpuBackend

    found, (staging, units, memory) = preferred(api), KINDS[kind]
    memory = memory if found.largest_image else "buffer"
    result = GpuBackend(SessionOptions(backend=api, tuning="none", memory=memory, precision=precision))
    result.context.device = dataclasses.replace(found, fast_local_memory=staging, units=units)
    return result


@pytest.fixture
def translated(monkeypatch):
    """After the test, translates all that it planned. In a run, a kernel that fails to would only be passed over."""
    pytest.importorskip("pcpp")
    from mnnconv.runtime.gpu.webgpu.shaders import assemble

    launch, planned = Script.launch, []

    def noting(script, *arguments, **named):
        launch(script, *arguments, **named)
        if not script.context.device.matrix_units:
            planned.append(script.launches[-1])

    monkeypatch.setattr(Script, "launch", noting)
    yield
    apple = SimpleNamespace(half_arithmetic=True, cuts_loops=False)
    for shader in {assemble(*x.built, frozenset(), apple, x.arguments, TRANSLATIONS) for x in planned}:
        assert len(shader.bindings) <= MOST_BUFFERS
        assert not metal.AVAILABLE or "kernel void" in metal.translate(shader.source)


@pytest.fixture
def backends(api, translated):
    """Gives the backend for a kind of device and a precision. They are kept, with their programs."""
    return functools.partial(_backend, api)


@pytest.fixture(params=KINDS)
def backend(request, backends):
    return backends(request.param)


@pytest.fixture
def check(backend):
    return functools.partial(harness.check, backend)
