"""Devices that allow little, and kernels that a device turns out not to run."""

import dataclasses
import re
from importlib import resources

import pytest

from mnnconv import UnsupportedError, UsageError
from mnnconv.ir import build, ops
from mnnconv.kernels import _opencl
from mnnconv.runtime.gpu import drivers, sources, tuning
from mnnconv.runtime.gpu.backend import GpuBackend
from mnnconv.runtime.gpu.device import choose
from mnnconv.runtime.options import SessionOptions
from tests.runtime.cpu.harness import check
from tests.runtime.cpu.test_convolution import conv
from tests.support import randn

# The least that a device may offer: in OpenCL's embedded profile, and in WebGPU's compatibility mode.
SMALLEST = {
    "opencl": {"largest_group": 1, "local_memory": 1024, "largest_buffer": 1 << 20, "largest_image": 0},
    "vulkan": {"largest_group": 128, "local_memory": 16384, "most_buffers": 8, "most_groups": 65535},
}
RESERVED = re.compile(
    r"\b(quad\d*|complex|imaginary|bool\d+|(float|double)\d+x\d+|ulonglong\d*|long long|long double"
    r"|pipe|generic|uniform)\b"
)


@pytest.fixture
def limited(monkeypatch):
    """Gives a backend whose device has other limits."""
    listed = drivers.listed

    def backend(name, limits=(), **options):
        try:
            device = dataclasses.replace(choose(listed(name), None), fast_local_memory=True, **dict(limits))
        except UsageError as error:
            pytest.skip(str(error))
        monkeypatch.setattr(drivers, "listed", lambda _: [device])
        return GpuBackend(SessionOptions(backend=name, **{"tuning": "none", "memory": "buffer"} | options))

    return backend


def network(x):
    x = conv(x, 8, (3, 3))
    x = conv(conv(x, 8, (3, 3), groups=8), 8, (1, 1)) + x
    x = x * ops.Unary("sigmoid")(conv(build.reduce("mean", x, [2, 3], keepdims=True), 8, (1, 1)))
    tokens = ops.LayerNorm(2, 1e-5)(x.reshape(1, 8, 36).transpose((0, 2, 1)))
    return ops.Softmax(2)(ops.Attention(0.25)(tokens, tokens, tokens))


def dense(x):
    return ops.Dense()(x, randn(12, 8), randn(12))


@pytest.mark.parametrize("name", SMALLEST)
def test_the_smallest_limits_that_a_specification_allows(limited, name):
    backend = limited(name, SMALLEST[name])
    check(backend, network, randn(1, 4, 6, 6), tolerance=2e-5)
    assert not backend.context.refused
    assert max((kernel.group for kernel in backend.context.launched), default=0) <= backend.device.largest_group


@pytest.mark.parametrize("name", ["vulkan", "opengl"])
def test_more_work_groups_than_an_axis_takes(limited, name):
    check(limited(name, {"most_groups": 9}), lambda x: x * x, randn(64 * 37 + 5))


def test_a_shader_with_more_buffers_than_the_device_binds_is_an_error(limited):
    with pytest.raises(UnsupportedError, match=r"(?s)could not build elementwise\.map.*limit is 1"):
        check(limited("vulkan", {"most_buffers": 1}), lambda x: x * x, randn(5))


@pytest.mark.parametrize("level", ["none", "fast"])
def test_a_kernel_with_a_lower_limit_than_its_device(limited, monkeypatch, level):
    needs = _opencl.needs
    monkeypatch.setattr(_opencl, "needs", lambda *arguments: (128, needs(*arguments)[1]))
    backend = limited("opencl", tuning=level)
    check(backend, ops.Softmax(1), randn(3, 700))
    assert {kernel.group for kernel in backend.context.launched} == {128}


def test_a_kernel_that_is_refused_only_at_its_launch(limited, monkeypatch):
    backend, replay = limited("opencl"), _opencl.replay
    commands, large = backend.context.driver.commands, []

    def noting(calls):
        made = commands(calls)
        large.extend(kernel for kernel, call in zip(made._kernels, calls, strict=True) if call.kernel.group > 128)
        return made

    def refusing(kernels, *rest):
        for kernel in set(kernels) & set(large):
            raise _opencl.DriverError(-5, "clEnqueueNDRangeKernel", kernel)  # CL_OUT_OF_RESOURCES
        replay(kernels, *rest)

    monkeypatch.setattr(backend.context.driver, "commands", noting)
    monkeypatch.setattr(_opencl, "replay", refusing)
    check(backend, ops.Softmax(1), randn(3, 700))
    assert large


@pytest.mark.parametrize(("name", "level"), [("opencl", "none"), ("vulkan", "none"), ("vulkan", "fast")])
def test_a_tile_that_stops_building_is_passed_over_even_if_it_was_chosen(limited, monkeypatch, tmp_path, name, level):
    def tile_used(backend):
        calls, commands = [], backend.context.driver.commands
        monkeypatch.setattr(backend.context.driver, "commands", lambda made: calls.extend(made) or commands(made))
        check(backend, dense, randn(3, 8))
        return [call.kernel.variant for call in calls if call.kernel.name == "gemm"][-1]

    monkeypatch.setattr(tuning, "measure", lambda context, trials: [1] * len(trials))
    options = {"tuning": level, "cache": tmp_path}
    first = tile_used(limited(name, **options))
    condition = " && ".join(define.replace("=", " == ") for define in first.defines)
    text = sources.text
    monkeypatch.setattr(
        sources, "text", lambda file: f"#if {condition}\nnonsense;(\n#endif\n" * (file == "gemm") + text(file)
    )
    backend = limited(name, **options)
    assert tile_used(backend) != first
    assert {kernel.variant for kernel in backend.context.refused} == {first}


def test_kernels_use_no_reserved_word_of_opencl_c():
    for file in (resources.files("mnnconv.kernels") / "opencl").iterdir():
        code = re.sub(r'/\*.*?\*/|//[^\n]*|"[^"\n]*"', "", file.read_text("utf-8"), flags=re.DOTALL)
        assert not RESERVED.search(code), file.name
