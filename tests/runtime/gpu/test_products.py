import dataclasses
import functools

import numpy as np
import pytest

from mnnconv.ir import build, ops
from tests.runtime.cpu import harness
from tests.runtime.cpu.harness import interleaved
from tests.runtime.cpu.test_convolution import conv
from tests.support import randn

pytest.importorskip("pyopencl")
from mnnconv.runtime.gpu import depthwise, tiles, winograd


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 19, 5, 13), {"outputs": 45, "kernel": (1, 1)}),
        ((1, 1, 1, 1), {"outputs": 1, "kernel": (1, 1)}),
        ((1, 3, 17, 19), {"outputs": 20, "kernel": (3, 3), "stride": 2, "act": ops.RELU}),
        ((2, 3, 15, 14), {"outputs": 70, "kernel": (7, 7), "stride": 2, "pads": "same_lower"}),
        ((2, 9, 8, 7), {"outputs": 11, "kernel": (3, 2), "dilation": 2, "pads": ((0, 3), (5, 1))}),
        ((1, 33, 9, 9), {"outputs": 40, "kernel": (1, 1), "stride": 2}),
        ((1, 5, 4, 4), {"outputs": 6, "kernel": (1, 1), "pads": ((1, 2), (3, 0))}),
        ((3, 200, 4, 5), {"outputs": 17, "kernel": (4, 5), "pads": ((0, 0), (0, 0))}),
        ((2, 6, 31), {"outputs": 9, "kernel": (5,), "stride": 3}),
        ((1, 24, 7, 6), {"outputs": 24, "kernel": (3, 3), "groups": 6}),
        ((2, 14, 5, 6), {"outputs": 70, "kernel": (3, 3), "stride": 2, "groups": 2}),
        ((1, 21, 3, 3), {"outputs": 21, "kernel": (1, 1), "groups": 7}),
        ((1, 5, 6, 6), {"outputs": 15, "kernel": (3, 3), "groups": 5}),
        ((2, 8, 9, 7), {"outputs": 8, "kernel": (3, 3), "groups": 8, "stride": 2, "pads": ((0, 3), (4, 1))}),
        ((1, 6, 9, 7), {"outputs": 6, "kernel": (5, 5), "groups": 6}),
        ((1, 6, 9, 7), {"outputs": 6, "kernel": (2, 4), "groups": 6, "dilation": 2, "stride": 3}),
        ((2, 20, 23), {"outputs": 20, "kernel": (9,), "groups": 20}),
    ],
    ids=str,
)
def test_convolution(check, shape, options):
    def layer(x):
        y = conv(x, **options)
        return ops.PRelu()(ops.ChannelAffine()(y + randn(*y.shape[1:]), *randn(2, y.shape[1])), randn(y.shape[1]))

    check(layer, randn(*shape))
    check(interleaved(lambda x: conv(x, **options)), np.moveaxis(randn(*shape), 1, -1))


def test_weights_may_be_inputs(check):
    check(lambda x, w: conv(x, 6, (3, 3), weights=w), randn(1, 5, 6, 6), randn(6, 5, 3, 3))
    check(lambda x, w: conv(x, 5, (3, 3), groups=5, weights=w), randn(1, 5, 6, 6), randn(5, 1, 3, 3))


def test_lanes_beyond_the_channels_do_not_reach_the_result(check):
    x = randn(1, 4, 4, 8)
    x[..., 5:] = np.nan
    check(interleaved(lambda x: conv(x.slice(1, 0, 5), 7, (3, 3))), x)
    check(lambda x: ops.MatMul()(x.slice(3, 0, 3), x.transpose((0, 1, 3, 2)).slice(2, 2, 5)), x)


@pytest.mark.parametrize("function", ["silu", "exp", "sin"])
def test_stages_are_fused_and_results_go_straight_into_a_concatenation(check, function):
    def block(x):
        parts = [ops.Unary(function)(ops.RELU6(conv(x, 8, (1, 1)) + x)), conv(x, 4, (3, 3))]
        return build.concat(parts, 1)

    first, _ = check(interleaved(block), randn(1, 5, 6, 8))
    assert f" + add + relu6 + {function}" in first


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "dilation", "groups"),
    [
        ((2, 5, 4, 6), 7, (2, 2), 2, 1, 1),
        ((1, 8, 5, 3), 8, (4, 3), 3, 2, 2),
        ((1, 6, 3, 4), 9, (3, 3), 2, 1, 3),
        ((1, 4, 3, 3), 4, (4, 4), 2, 1, 4),
        ((2, 3, 9), 5, (5,), 1, 1, 1),
    ],
    ids=str,
)
def test_transposed_convolution(check, shape, outputs, kernel, stride, dilation, groups):
    count = len(kernel)
    axes = {"strides": (stride,) * count, "dilations": (dilation,) * count, "output_pads": (stride - 1,) * count}
    op = ops.ConvTranspose(pads=((1, 0), (1, 2))[:count], groups=groups, act=ops.RELU, **axes)
    check(lambda x: op(x, randn(shape[1], outputs // groups, *kernel), randn(outputs)), randn(*shape))


@pytest.mark.parametrize("tile", winograd.TILES)
def test_winograd(backends, monkeypatch, tile):
    def layer(x):
        y = conv(x, 10, (3, 3), pads=((1, 0), (2, 1)))
        return ops.RELU(y + randn(*y.shape))

    monkeypatch.setattr(winograd, "tiles", lambda *_: [tile])
    (step,) = harness.check(backends("desktop"), layer, randn(2, 7, 10, 13), tolerance=1e-5)
    assert step.startswith(f"winograd {tile - 2}x{tile - 2}")


@pytest.mark.parametrize("tile", tiles.ALL, ids=lambda tile: "x".join(map(str, tile)))
def test_every_tile_whole_and_in_parts(backends, monkeypatch, tile):
    check = functools.partial(harness.check, backends("desktop"))
    for part in (tile.turn, 1000 * tile.turn):
        monkeypatch.setattr(tiles, "tilings", lambda *_, part=part, **__: [tiles.Tiling(tile, part)])
        check(lambda x: conv(x, 140, (3, 3), groups=2, act=ops.RELU), randn(1, 70, 11, 13))
        check(ops.MatMul(), randn(2, 19, 301), randn(2, 301, 9))
    if tile in tiles.SEPARABLE:
        check(separable, randn(1, 270, 11, 13))


@pytest.mark.parametrize("pixels", [1, 4])
def test_other_depthwise_tiles(backends, monkeypatch, pixels):
    monkeypatch.setitem(depthwise._PIXELS, "none", (pixels,))
    harness.check(backends("desktop"), lambda x: conv(x, 6, (3, 3), stride=2, groups=6), randn(2, 6, 7, 13))


def separable(x, act=ops.RELU6, **options):
    y = conv(act(conv(x, x.shape[1], (3, 3), groups=x.shape[1], **options)), 21, (1, 1))
    return ops.RELU(y + randn(*y.shape))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 9, 8), {"stride": 2, "pads": ((0, 1), (4, 1))}),
        ((1, 290, 5, 4), {"dilation": 2, "act": ops.Unary("silu")}),
        ((1, 1, 3, 3), {"pads": ((0, 0), (0, 0)), "act": ops.LeakyRelu(0.2)}),
    ],
    ids=str,
)
def test_a_depthwise_convolution_joins_the_pointwise_one_after_it(backend, check, shape, options):
    (step,) = check(functools.partial(separable, **options), randn(*shape))
    assert ("within pointwise" in step) == backend.context.device.fast_local_memory


@pytest.mark.parametrize(
    "rest",
    [
        lambda y: [conv(y, 5, (1, 1)), y],
        lambda y: conv(ops.Unary("exp")(y), 5, (1, 1)),
        lambda y: conv(y, 6, (1, 1), groups=2),
        lambda y: conv(y, 5, (1, 1), pads=((1, 0), (0, 0))),
        lambda y: conv(y, 5, (1, 1), stride=2, pads=((1, 1), (1, 1))),
    ],
    ids=["read twice", "rare function", "groups", "pads", "strides"],
)
def test_convolutions_that_cannot_be_joined(backends, rest):
    steps = harness.check(backends("desktop"), lambda x: rest(conv(x, 4, (3, 3), groups=4)), randn(1, 4, 3, 3))
    assert len(steps) == 2


def test_dense_layers_of_one_input_are_merged(check):
    def projections(x):
        return [ops.Dense()(x, randn(n, 21), randn(n)) for n in (5, 70, 16)]

    (step,) = check(projections, randn(2, 9, 21))
    assert "of 3 layers" in step


def normalized(x, outputs=(20,), affine=True, rms=False):
    """The first layer only brings the rows to the precision of the run."""
    rows = ops.Dense()(x, np.eye(x.shape[-1], dtype=np.float32), np.zeros(x.shape[-1], np.float32))
    y = ops.LayerNorm(x.rank - 1, 1e-12, rms=rms)(rows, *randn(2, x.shape[-1]) if affine else ())
    return [ops.Dense()(y, randn(n, x.shape[-1]), randn(n)) for n in outputs]


@pytest.mark.parametrize("options", [{}, {"outputs": (8, 5, 12), "rms": True}, {"affine": False}], ids=str)
def test_a_layer_norm_joins_the_dense_layers_after_it(backend, check, options):
    x = randn(3, 13, 268)
    x[0, 1], x[0, 2, 0] = 0.5, 1e4  # no variance, and an outlier
    _, step = check(functools.partial(normalized, **options), x)
    assert step.startswith("layer norm within") == backend.context.device.fast_local_memory


def test_a_layer_norm_that_others_need_stays_apart(backends):
    def block(x, residual):
        y = ops.LayerNorm(1, 1e-5)(x)
        z = ops.Dense()(y, randn(8, 8), randn(8))
        return z + y if residual else [z, ops.RELU(ops.Dense()(y, randn(4, 8), randn(4)))]

    for residual in (False, True):
        first, *_ = harness.check(backends("desktop"), functools.partial(block, residual=residual), randn(9, 8))
        assert first == "layer norm"


def test_a_residual_is_fused_across_a_reshape(check):
    def layer(x, other):
        return ops.Dense()(x, randn(20, 9), randn(20)).reshape(2, 3, 20) + other

    for other in (randn(2, 3, 20), randn(3, 20)):
        (step,) = check(layer, randn(6, 9), other)
        assert "+ add" in step


def attention(q, k, v, *mask, guarded=False):
    q, k, v = (x.reshape(2, -1, 3, x.shape[-1] // 3).transpose((0, 2, 1, 3)) for x in (q, k, v))
    scores = ops.MatMul(transpose_b=True)(q, k) / 3.0
    weights = ops.Softmax(3)(scores + mask[0] if mask else scores)
    if guarded:
        weights = ops.Select()(ops.Binary("ne")(weights, weights), 0.0, weights)
    return ops.MatMul()(weights, v).transpose((0, 2, 1, 3)).reshape(2, q.shape[2], -1)


@pytest.mark.parametrize(("keys", "depth", "width"), [(21, 10, 7), (150, 32, 32), (5, 8, 12)])
@pytest.mark.parametrize("mask", [None, "keys", "queries", "both"])
def test_attention(check, keys, depth, width, mask):
    arrays = [randn(2, 53, 3 * depth), randn(2, keys, 3 * depth), randn(2, keys, 3 * width, seed=1)]
    if shape := {"keys": (2, 1, 1, keys), "queries": (2, 3, 53, 1), "both": (53, keys)}.get(mask):
        arrays.append(np.where(randn(*shape) > 1, -np.inf, randn(*shape, seed=1)))
    for guarded in (False, True):
        assert check(functools.partial(attention, guarded=guarded), *arrays)[0].startswith("attention")


def test_attention_with_many_queries_gives_a_team_several(backends, monkeypatch):
    backend = backends("desktop")
    monkeypatch.setattr(backend.context, "device", dataclasses.replace(backend.context.device, units=2))
    q, (k, v), mask = randn(2, 53, 24), randn(2, 2, 70, 24), randn(53, 70)
    mask[3] = mask[5, :65] = -np.inf
    assert harness.check(backend, functools.partial(attention, guarded=True), q, k, v, mask)[0].endswith("32x64")


@pytest.mark.parametrize("kind", ["desktop", "phone"])
def test_half_precision(backends, kind):
    """Each stored tensor adds a relative error of about 2 ** -11."""

    def network(x):
        y = conv(conv(x, 6, (3, 3), act=ops.RELU), 6, (3, 3), groups=6)
        y = ops.Pool(kind="max", window=(2, 2), strides=(2, 2), dilations=(1, 1), pads="same_upper")(y)
        y = build.concat([y * y, x.slice(2, 0, 4).slice(3, 0, 4), randn(2, 3, 4, 4)], 1)
        y = ops.LayerNorm(2, 1e-5)(y.reshape(2, 12, 16).transpose((0, 2, 1)), *randn(2, 12))
        masked = ops.Select()(ops.Binary("gt")(x.reshape(-1).slice(0, 0, 16), 9.0), 0.0, -3e38)
        return [attention(y, y, y), ops.Softmax(0)(masked), build.reduce("mean", y, [1])]

    harness.check(backends(kind, "half"), network, randn(2, 3, 8, 8), tolerance=3e-3)
