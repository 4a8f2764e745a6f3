"""The kernels for NVIDIA's matrix units. Without those, they run in a model of the instructions."""

import dataclasses
import functools

import numpy as np
import pytest

from mnnconv.ir import ops
from mnnconv.runtime.options import SessionOptions
from tests.runtime.cpu import harness
from tests.runtime.cpu.test_convolution import conv
from tests.runtime.gpu import warps
from tests.runtime.gpu.test_products import attention, normalized
from tests.runtime.streams import check_stream, dynamic
from tests.support import randn

pytest.importorskip("pyopencl")
from mnnconv.runtime.gpu import attention as gpu_attention
from mnnconv.runtime.gpu import mma, tiles
from mnnconv.runtime.gpu.backend import GpuBackend

# The operands and the result are each rounded to 11 bits.
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def half_backend(device, tmp_path_factory):
    if device.backend != "opencl" or not (device.matrix_units or warps.CLANG):
        pytest.skip("needs OpenCL, and NVIDIA's matrix units or clang")
    backend = GpuBackend(SessionOptions(backend="opencl", tuning="none", precision="half"))
    context = backend.context
    if not device.matrix_units:
        context.device = dataclasses.replace(
            device, matrix_units=True, fast_local_memory=True, local_memory=48 << 10, units=64
        )
        context.driver = warps.ModelDriver(context.driver, tmp_path_factory.mktemp("warps"))
    return backend


@pytest.fixture
def check(half_backend):
    return functools.partial(harness.check, half_backend, tolerance=TOLERANCE)


def use(monkeypatch, tile, turns=1000):
    monkeypatch.setattr(tiles, "tilings", lambda *_, **__: [tiles.Tiling(tile, turns * tile.turn)])


@pytest.mark.parametrize("tile", mma.TILES, ids=lambda tile: "x".join(map(str, tile)))
def test_every_tile_whole_and_in_parts(check, monkeypatch, tile):
    def layer(x):
        y = conv(x, 136, (3, 3))
        return ops.RELU(y + randn(*y.shape))

    for turns in (3, 1000):
        use(monkeypatch, tile, turns)
        (step,) = check(layer, randn(1, 48, 11, 13))
        assert "on matrix units" in step


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 1, 1), {"outputs": 1, "kernel": (1, 1)}),
        ((1, 21, 5, 13), {"outputs": 45, "kernel": (1, 1)}),
        ((1, 19, 5, 13), {"outputs": 41, "kernel": (1, 1)}),
        ((2, 3, 15, 14), {"outputs": 70, "kernel": (7, 7), "stride": 2, "pads": "same_lower"}),
        ((2, 13, 8, 7), {"outputs": 16, "kernel": (3, 2), "dilation": 2, "pads": ((0, 3), (5, 1))}),
        ((1, 24, 7, 6), {"outputs": 24, "kernel": (3, 3), "groups": 6}),
    ],
    ids=str,
)
def test_convolution(check, monkeypatch, shape, options):
    def layer(x):
        y = conv(x, **options)
        return ops.PRelu()(ops.ChannelAffine()(y + randn(*y.shape[1:]), *randn(2, y.shape[1])), randn(y.shape[1]))

    use(monkeypatch, mma.TILES[1])
    check(layer, randn(*shape))


@pytest.mark.parametrize("channels", [21, 136])
def test_prologue(check, monkeypatch, channels):
    def layer(x):
        y = conv(x, channels, (1, 1))
        return [y, conv(ops.RELU(ops.ChannelAffine()(y, *randn(2, channels))), 8, (3, 3))]

    use(monkeypatch, mma.TILES[1])
    step = check(layer, randn(2, 8, 5, 4))[1]
    assert "on matrix units" in step
    assert "after" in step


@pytest.mark.parametrize(("tile", "length"), list(zip(mma.PROLOGUE_TILES, [332, 328, 328, 12], strict=True)), ids=str)
def test_a_layer_norm_joins_the_dense_layer_after_it(check, monkeypatch, tile, length):
    use(monkeypatch, tile)
    _, step = check(normalized, randn(37, length) + 1)
    assert step.startswith("layer norm within")


def test_lanes_beyond_the_channels_do_not_reach_the_result(check, monkeypatch):
    x = randn(1, 4, 4, 8)
    x[..., 5:] = np.nan
    use(monkeypatch, mma.TILES[1])
    check(harness.interleaved(lambda x: conv((x * 2.0).slice(1, 0, 5), 8, (3, 3))), x)
    check(lambda x: ops.MatMul()((x * 2.0).slice(3, 0, 3), x.transpose((0, 1, 3, 2)).slice(2, 2, 5)), x)


@pytest.mark.parametrize(
    ("keys", "depth", "width", "tile"), [(150, 32, 32, (4, 64)), (21, 12, 7, (4, 16)), (21, 12, 7, (4, 32))], ids=str
)
def test_attention(check, monkeypatch, keys, depth, width, tile):
    monkeypatch.setattr(gpu_attention, "WARP_TILES", [gpu_attention.WarpTile(*tile)])
    arrays = [randn(2, 69, 3 * depth), randn(2, keys, 3 * depth), randn(2, keys, 3 * width, seed=1)]
    assert "on matrix units" in check(attention, *arrays)[0]
    for shape, guarded in [((2, 1, 1, keys), False), ((2, 3, 69, 1), True), ((69, keys), False)]:
        mask = np.where(randn(*shape) > 1, -np.inf, randn(*shape, seed=1))
        check(functools.partial(attention, guarded=guarded), *arrays, mask)


def test_one_plan_serves_changing_lengths(half_backend):
    """The lengths leave every remainder of a chunk. They are the rows, the keys, and the depth of the last product."""

    def layer(x):
        rows = ops.LayerNorm(2, 1e-5)(ops.Dense()(x, randn(16, 16) / 4, randn(16)))
        q, k, v = (ops.Dense()(rows, randn(16, 16, seed=i) / 4, randn(16)) for i in range(3))
        y = ops.Attention(0.25, causal=True)(q, k, v)
        return ops.MatMul(transpose_a=True)(y, v)

    feeds = [[randn(1, n, 16)] for n in (20, 50, *range(57, 66))]
    assert check_stream(dynamic(layer, (1, None, 16)), [half_backend], feeds, 3 * TOLERANCE).plans_made == 2
