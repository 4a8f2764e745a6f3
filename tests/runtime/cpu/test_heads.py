"""Narrow pointwise convolutions of one image, which run as one product."""

import pytest

from mnnconv.ir import ops
from tests.runtime.cpu.harness import interleaved
from tests.runtime.streams import check_stream, dynamic
from tests.support import randn


def conv(x, outputs, size=1, stride=1, pads="same_upper", groups=1):
    axes = x.rank - 2
    op = ops.Conv(strides=(stride,) * axes, dilations=(1,) * axes, pads=pads, groups=groups)
    return op(x, randn(outputs, x.shape[1] // groups, *(size,) * axes) / 4, randn(outputs))


def merged(kernels):
    return [kernel for kernel in kernels if "layers" in kernel]


def detector(x):
    """The results are outputs, and inputs of other kinds of layer."""
    scores, boxes, points = (conv(x, n) for n in (1, 2, 3))
    return [scores, conv(scores, 1, 3), conv(boxes, 2, 3, groups=2), points * scores, conv(points, 20, 3)]


@pytest.mark.parametrize("shape", [(2, 20, 7), (2, 20, 5, 7), (1, 3, 1, 1), (1, 9, 2, 3, 4)], ids=str)
def test_heads_are_merged(check, shape):
    assert merged(check(detector, randn(*shape))) == ["gemm of 3 layers"]


def test_an_input_whose_channels_are_last(check):
    assert merged(check(interleaved(lambda x: conv(x, 1) * conv(x, 3)), randn(2, 5, 7, 20))) == ["gemm of 2 layers"]


OTHERS = {
    "window": lambda x: conv(x, 1, size=3),
    "stride": lambda x: conv(x, 1, stride=2),
    "padding": lambda x: conv(x, 1, pads=((0, 1), (0, 0))),
    "groups": lambda x: conv(x, 2, groups=2),
    "wide": lambda x: conv(x, 16),
    "epilogue": lambda x: ops.Clip(0, 1)(conv(x, 1)),
}


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_other_convolutions_stay_apart(check, other):
    kernels = check(lambda x: [other(x), conv(x, 1), other(x), conv(x, 2)], randn(1, 8, 5, 6))
    assert merged(kernels) == ["gemm of 2 layers"]


def test_changing_sizes(backend):
    images = [[randn(*shape)] for shape in ((1, 20, 5, 7), (2, 20, 9, 4), (1, 20, 1, 30), (3, 20, 12, 12))]
    check_stream(dynamic(detector, (None, 20, None, None)), [backend], images)
