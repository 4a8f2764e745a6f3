import math

import numpy as np
import pytest

from mnnconv.ir import build, ops
from mnnconv.runtime.cpu import convolution, winograd
from tests.runtime.cpu.harness import check_packed_here, interleaved
from tests.support import randn


def conv(x, outputs, kernel, stride=1, dilation=1, pads="same_upper", groups=1, act=None, weights=None):
    count = len(kernel)
    shape = (outputs, x.shape[1] // groups, *kernel)
    op = ops.Conv(strides=(stride,) * count, dilations=(dilation,) * count, pads=pads, groups=groups, act=act)
    return op(x, weights or randn(*shape) / np.float32(math.sqrt(math.prod(shape[1:]))), randn(outputs))


@pytest.mark.parametrize("outputs", [1, 7, 16, 24, 45, 64, 83, 130])
def test_pointwise_in_every_tile(check, outputs):
    for width in (*range(1, 10), 13, 211):
        check(interleaved(lambda x: conv(x, outputs, (1, 1))), randn(1, 1, width, 19))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 3, 17, 19), {"outputs": 20, "kernel": (3, 3), "stride": 2, "act": ops.RELU}),
        ((2, 3, 15, 14), {"outputs": 70, "kernel": (7, 7), "stride": 2, "pads": "same_lower"}),
        ((2, 9, 8, 7), {"outputs": 11, "kernel": (3, 2), "dilation": 2, "pads": ((0, 3), (5, 1))}),
        ((1, 33, 9, 9), {"outputs": 40, "kernel": (1, 1), "stride": 2}),
        ((1, 5, 4, 4), {"outputs": 6, "kernel": (1, 1), "pads": ((1, 2), (3, 0))}),
        ((3, 40, 4, 5), {"outputs": 17, "kernel": (4, 5), "pads": ((0, 0), (0, 0))}),
        ((2, 6, 31), {"outputs": 9, "kernel": (5,), "stride": 3}),
        ((2, 5, 4, 6, 5), {"outputs": 7, "kernel": (2, 3, 3)}),
        ((1, 24, 7, 6), {"outputs": 24, "kernel": (3, 3), "groups": 6}),
        ((2, 14, 5, 6), {"outputs": 70, "kernel": (3, 3), "stride": 2, "groups": 2}),
        ((1, 5, 6, 6), {"outputs": 15, "kernel": (3, 3), "groups": 5}),
        ((1, 21, 3, 3), {"outputs": 21, "kernel": (1, 1), "groups": 7}),
        ((1, 6, 3, 4, 5), {"outputs": 6, "kernel": (3, 3, 3), "groups": 6}),
        ((2, 20, 23), {"outputs": 20, "kernel": (9,), "groups": 20}),
    ],
    ids=str,
)
def test_geometry(check, shape, options):
    x = randn(*shape)
    check(lambda x: conv(x, **options), x)
    check(interleaved(lambda x: conv(x, **options)), np.moveaxis(x, 1, -1))


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [((3, 3), 1, 1), ((3, 3), 2, 1), ((5, 5), 1, 1), ((2, 5), 2, 1), ((7, 7), 1, 1), ((3, 3), 1, 3), ((4, 11), 3, 1)],
    ids=str,
)
def test_depthwise(check, kernel, stride, dilation):
    for shape, pads in [
        ((2, 5, 49, 19), "same_upper"),
        ((1, 1, 2, 3), "same_lower"),
        ((1, 3, 61, 32), ((9, 8), (2, 9))),
    ]:
        options = {"pads": pads, "groups": shape[-1], "act": ops.RELU6}
        layer = interleaved(lambda x, options=options: conv(x, x.shape[1], kernel, stride, dilation, **options))
        assert check(layer, randn(*shape)) == ["depthwise + relu6"]


@pytest.mark.parametrize("groups", [1, 3, 18])
def test_weights_that_are_inputs(check, groups):
    check(lambda x, w: conv(x, 18, (3, 3), groups=groups, weights=w), randn(1, 18, 6, 7), randn(18, 18 // groups, 3, 3))


@pytest.mark.parametrize(
    ("inputs", "per_group", "groups", "kernel", "strides", "dilations", "pads", "extra"),
    [
        (5, 7, 1, (4, 4), (2, 2), (1, 1), ((1, 1), (1, 1)), (0, 0)),
        (5, 2, 1, (4, 4), (2, 2), (1, 1), ((1, 1), (1, 1)), (0, 0)),
        (5, 1, 1, (3, 4), (2, 3), (1, 1), ((0, 1), (0, 2)), (0, 1)),
        (20, 18, 1, (2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)), (0, 0)),
        (6, 4, 2, (3, 3), (2, 3), (1, 2), ((1, 0), (2, 1)), (1, 2)),
        (18, 1, 18, (4, 3), (2, 1), (1, 1), ((1, 1), (0, 2)), (0, 0)),
        (3, 2, 1, (2, 1), (4, 2), (2, 1), ((0, 0), (0, 0)), (3, 1)),
        (4, 5, 1, (5,), (3,), (1,), ((6, 4),), (0,)),
        (2, 3, 1, (2, 3, 2), (2, 2, 1), (1, 1, 1), ((0, 0), (1, 1), (0, 1)), (0, 1, 0)),
    ],
    ids=str,
)
def test_transposed(check, inputs, per_group, groups, kernel, strides, dilations, pads, extra):
    op = ops.ConvTranspose(strides=strides, dilations=dilations, pads=pads, output_pads=extra, groups=groups)
    x, w, bias = (
        randn(2, inputs, *(5, 4, 3)[: len(kernel)]),
        randn(inputs, per_group, *kernel),
        randn(per_group * groups),
    )
    check(lambda x: ops.RELU(op(x, w, bias)), x)
    check(lambda x, w, other: op(x, w, bias) + other, x, w, op.eval(x, w, bias) / 3)
    check(lambda x: ops.PRelu()(op(x, w, bias) + op(-x, w * 2, bias), bias), x)
    check(lambda x: build.concat([op(x, w, bias), op(-x, w, bias)], 1), x)


@pytest.mark.parametrize("kernel", [(2, 2), (3, 3), (4, 4), (5, 5), (6, 6), (7, 7), (3, 5), (1, 3), (7, 1)], ids=str)
def test_winograd_with_every_tile(check, monkeypatch, kernel):
    def layer(x, other):
        return ops.Unary("tanh")(ops.RELU(conv(x, 70, kernel) + other))

    seen = []
    for index in range(3):

        def choose(machine, problem, index=index):
            return [*winograd.tilings(machine, problem), None, None][index]

        monkeypatch.setattr(winograd, "choose", choose)
        seen += check(interleaved(layer), randn(2, 9, 13, 21), randn(2, 9, 13, 70), tolerance=1e-5)
    assert seen[0].startswith("winograd")


@pytest.mark.parametrize(
    ("kernel", "stride", "pads"), [((3, 3), 2, "same_lower"), ((5, 4), 2, ((0, 3), (3, 1))), ((7, 7), 3, "same_upper")]
)
def test_a_strided_convolution_as_a_sum_of_unstrided_ones(check, monkeypatch, kernel, stride, pads):
    monkeypatch.setattr(convolution, "MIN_SPLIT_GAIN", 0)

    def layer(x, other):
        return ops.RELU(conv(x, 50, kernel, stride, pads=pads) + other)

    steps = check(layer, randn(1, 48, 29, 30), randn(50, 1, 1), tolerance=1e-5)
    assert steps[0].endswith("by taps + add + relu")
    assert "winograd" in steps[0]


@pytest.mark.parametrize(
    ("outputs", "kernel", "stride"), [(1, (3, 9), 1), (2, (1, 1), 1), (2, (2, 5), 2), (1, (7,), 3)]
)
def test_few_outputs_are_computed_for_several_pixels_at_once(check, outputs, kernel, stride):
    def layer(x, other):
        return ops.PRelu()(conv(x, outputs, kernel, stride) + other, randn(outputs, seed=1))

    for width in (48, 37):
        lines = (3,) * (len(kernel) - 1)
        x, other = randn(2, *(n * stride for n in lines), width * stride, 5), randn(2, *lines, width, outputs)
        assert check(interleaved(layer), x, other) == ["narrow + add + prelu"]


def test_winograd_is_chosen_where_it_saves_work(check):
    assert check(lambda x: conv(x, 32, (3, 3)), randn(1, 32, 24, 24), tolerance=1e-5)[0].startswith("winograd")
    assert check(lambda x: conv(x, 32, (3, 3)), randn(1, 32, 2, 2)) == ["direct"]
    op = ops.ConvTranspose(strides=(2, 2), dilations=(1, 1), pads=((1, 1), (1, 1)), output_pads=(0, 0))
    steps = check(lambda x: op(x, randn(96, 96, 4, 4), randn(96)), randn(1, 96, 21, 21), tolerance=1e-5)
    assert steps[0].startswith("winograd")


@pytest.mark.parametrize("options", [{"kernel": (1, 1)}, {"kernel": (3, 3)}, {"kernel": (3, 3), "groups": 7}], ids=str)
def test_every_stage_of_the_epilogue(check, options):
    def block(x):
        x = conv(x, 35, (1, 1))
        y = ops.Clip(-1, 2)(conv(conv(x, 7, (1, 1)), 35, **options) + x)
        y = ops.PRelu()(ops.ChannelAffine()(y, randn(35, seed=1), randn(35, seed=2)), randn(35, seed=3))
        return ops.Unary("silu")(y)

    assert check(block, randn(2, 4, 5, 6))[-1].endswith("add + clip + scale + prelu + silu")


def test_a_residual_that_is_also_the_input_is_not_overwritten(check):
    def block(x):
        x = conv(x, 90, (1, 1))
        return conv(conv(x, 90, (1, 1)) + x, 3, (1, 1))

    check(block, randn(1, 4, 5, 6))


@pytest.mark.parametrize("shape", [(9, 1, 1), (2, 1, 4, 5), (), (1, 9, 4, 1)], ids=str)
def test_a_broadcast_residual(check, shape):
    check(lambda x, other: conv(x, 9, (1, 1)) + other, randn(2, 3, 4, 5), randn(*shape))


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (5, 1, 1), (3, 1, 2), (1, 2, 1)])
def test_an_inverted_bottleneck(backend, check, kernel, stride, dilation):
    def block(x):
        y = ops.Unary("hardswish")(conv(x, 42, (1, 1)))
        y = conv(conv(y, 42, (kernel, kernel), stride, dilation, groups=42, act=ops.RELU6), 7, (1, 1))
        return y + x if stride == 1 else y

    steps = check(block, randn(2, 7, 23, 11))
    assert len(steps) == (1 if backend.machine.cache < 100_000 else 3)


@pytest.mark.parametrize(
    ("stride", "pads", "height", "width"),
    [(1, (1, 1), 5, 7), (1, (0, 1), 4, 16), (1, (1, 2), 4, 9), (2, (1, 1), 7, 15), (2, (0, 1), 10, 14)],
    ids=str,
)
def test_two_lines_of_a_depthwise_layer_at_once(check, stride, pads, height, width):
    def layer(x):
        return ops.Unary("silu")(conv(x, 32, (3, 3), stride, groups=32, pads=(pads, pads), act=ops.RELU6))

    check(interleaved(layer), randn(2, height, width, 32))
    check(lambda x: conv(layer(conv(x, 32, (1, 1))), 7, (1, 1)), randn(2, 5, 4 * height, width))


def test_a_first_layer_runs_with_the_depthwise_one(check):
    def stem(x):
        return conv(conv(x, 20, (3, 3), 2, act=ops.RELU), 20, (3, 3), groups=20, pads=((4, 4), (1, 1)))

    check(stem, randn(2, 3, 27, 22))


def test_branches_write_into_their_concatenation(check):
    def module(x):
        x = conv(x, 6, (1, 1))
        pooled = ops.Pool(kind="max", window=(3, 3), strides=(1, 1), dilations=(1, 1), pads="same_upper")(x)
        inner = build.concat([conv(x, 5, (3, 3)), conv(x, 6, (3, 3), groups=6)], 1)
        joined = build.concat([inner, pooled, -x], 1)
        return conv(joined.slice(1, 3, 20), 4, (1, 1))

    assert "copy" not in check(module, randn(2, 3, 5, 6))


def test_growing_concatenations_share_one_buffer(check):
    def block(x):
        features = [conv(x, 8, (1, 1))]
        for _ in range(4):
            features.append(conv(build.concat(features, 1), 4, (3, 3)))
        return conv(build.concat(features, 1), 4, (1, 1)) + conv(build.concat(features[2:4], 1), 4, (1, 1))

    assert "copy" not in check(block, randn(2, 3, 5, 6))


def test_nan_reaches_only_the_outputs_that_see_it(check):
    x = randn(1, 5, 6, 7)
    x[0, 2, 3, 3] = np.nan
    check(lambda x: [conv(x, 9, (3, 3), act=ops.RELU6), conv(x, 5, (3, 3), groups=5, act=ops.RELU)], x)


def test_weights_that_another_processor_packed(backend):
    """Winograd's transform of them rounds otherwise without a fused multiply-add."""

    def layers(x):
        return conv(conv(conv(conv(x, 42, (3, 3)), 42, (3, 3), groups=42), 6, (3, 3), groups=3), 1, (3, 3))

    assert check_packed_here(backend, layers, randn(1, 32, 24, 24), tolerance=1e-5)[0].startswith("winograd")
