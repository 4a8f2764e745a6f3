"""The portable product on a device with 16-bit arithmetic. PoCL has none, and Mesa's Vulkan driver has."""

import functools
import subprocess

import pytest

from mnnconv.ir import ops
from tests.runtime.cpu import harness
from tests.runtime.cpu.test_convolution import conv
from tests.runtime.gpu import warps
from tests.runtime.gpu.test_products import separable
from tests.support import randn

pytest.importorskip("pyopencl")
from mnnconv.runtime.gpu import sources, tiles

pytestmark = pytest.mark.gpus("vulkan", "metal")


@pytest.fixture
def checks(backends):
    def of(kind):
        backend = backends(kind, "half")
        if not backend.context.device.half_arithmetic:
            pytest.skip("the device has no 16-bit arithmetic")
        return functools.partial(harness.check, backend)

    return of


def test_the_error_does_not_grow_with_the_depth(checks):
    """A sum in halves alone would stop growing near 2,048."""
    for kind in ("desktop", "phone"):
        (step,) = checks(kind)(ops.MatMul(), abs(randn(33, 8001)), abs(randn(8001, 9, seed=1)), tolerance=1e-3)
        assert "in halves" in step


def test_ragged_channels_with_a_prologue(checks):
    def layers(x):
        y = conv(x, 21, (3, 3))
        return [y, conv(ops.RELU(ops.ChannelAffine()(y, *randn(2, 21))), 9, (3, 3))]

    for kind in ("desktop", "phone"):
        assert "in halves" in checks(kind)(layers, randn(2, 5, 6, 7), tolerance=2e-3)[1]


def test_a_depthwise_convolution_within(checks):
    (step,) = checks("desktop")(separable, randn(2, 7, 9, 8), tolerance=2e-3)
    assert "within pointwise" in step
    assert "in halves" in step


@pytest.mark.parametrize("tile", [tiles.STAGED[0], tiles.DIRECT[0]], ids=["staged", "direct"])
@pytest.mark.parametrize("memory", ["BUFFER", "IMAGE"])
def test_it_is_valid_opencl_c_as_well(tile, memory):
    if not warps.CLANG:
        pytest.skip("needs clang")
    defines = [f"-D{define}" for define in (*tile._replace(halves=1).defines, "HALF", "PROLOGUE", memory)]
    command = [warps.CLANG, "-x", "cl", "-cl-std=CL1.2", "-target", "spir64", "-fsyntax-only", *defines, "-"]
    subprocess.run(command, input=sources.text("gemm"), text=True, check=True)
