import itertools

import numpy as np
import pytest

from mnnconv.ir import build, ops
from tests.runtime.cpu.harness import interleaved
from tests.support import randn

AXES = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]


@pytest.mark.parametrize("kind", ["sum", "mean", "prod", "max", "min"])
def test_reduce_over_any_axes(check, kind):
    for shape in [(3, 5, 70), (150, 1, 3)]:
        x = 1 + randn(*shape) / 50
        check(lambda x: [build.reduce(kind, x, axes) for axes in AXES], x)
        check(lambda x: [build.reduce(kind, x.transpose((2, 0, 1)), axes, keepdims=True) for axes in AXES], x)


def test_a_long_sum_stays_accurate(check):
    check(lambda x: [build.reduce("mean", x, [0]), build.reduce("mean", x)], 100 + randn(50_000, 3))


def test_extremes_keep_nan(check):
    x = randn(5, 37)
    x[1, 0] = x[3, 36] = x[3, 20] = np.nan
    x[4, 7] = x[4, 9] = 9
    check(lambda x: [build.reduce(kind, x, [axis]) for kind in ("max", "min") for axis in (0, 1)], x)
    check(lambda x: [ops.ArgReduce(axis, kind)(x) for kind in ("max", "min") for axis in (0, 1)], x)
    check(lambda x: ops.ArgReduce(0, keepdims=True)(x.transpose((1, 0))), x)


@pytest.mark.parametrize("shape", [(3, 5, 70), (41, 19, 2), (1, 1, 1)], ids=str)
def test_softmax(check, shape):
    x = randn(*shape) * 30
    check(lambda x: [ops.Softmax(axis)(y) for axis in range(3) for y in (x, -x.transpose((1, 2, 0)))], x)
    x[0, 0, 0], x[-1, -1, -1] = -np.inf, np.nan
    check(lambda x: [ops.Softmax(axis)(x) for axis in range(3)], x)


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_layer_norm(check, axis, rms):
    x, op = 3 + randn(4, 3, 83), ops.LayerNorm(axis, 1e-3, rms)
    check(lambda x: op(x * 2.0, randn(*x.shape[axis:]), randn(*x.shape[axis:], seed=1)), x)
    check(lambda x: op(x.transpose((2, 1, 0))), x)


@pytest.mark.parametrize("groups", [1, 3, 18])
def test_group_norm(check, groups):
    op = ops.GroupNorm(groups, 1e-3)
    check(op, 3 + randn(2, 18, 5, 7))
    check(interleaved(op), 3 + randn(2, 9, 18))
    check(op, randn(2, 18))
    block = interleaved(lambda x: ops.RELU(ops.ChannelAffine()(op(x), randn(18), randn(18, seed=1))))
    assert check(block, randn(2, 3, 4, 18)) == ["group norm + relu"]


@pytest.mark.parametrize(("kind", "count_pads"), [("max", False), ("average", False), ("average", True)])
@pytest.mark.parametrize(
    ("shape", "window", "stride", "dilation", "pads", "ceil"),
    [
        ((2, 9, 10, 83), (3, 3), 2, 1, ((1, 1), (1, 1)), True),
        ((1, 7, 8, 3), (2, 3), 1, 2, "same_upper", False),
        ((1, 5, 5, 16), (2, 2), 2, 1, ((0, 0), (0, 1)), True),
        ((2, 11, 5), (4,), 3, 1, ((2, 1),), False),
        ((2, 5, 4, 6, 7), (3, 2, 3), 2, 1, "same_lower", False),
    ],
    ids=str,
)
def test_pool(check, kind, count_pads, shape, window, stride, dilation, pads, ceil):
    axes = {"strides": (stride,) * len(window), "dilations": (dilation,) * len(window), "pads": pads}
    op = ops.Pool(kind=kind, window=window, ceil=ceil, count_pads=count_pads, **axes)
    x = randn(*shape)
    x.flat[17] = np.nan
    check(interleaved(op), x)
    check(op, np.moveaxis(x, -1, 1))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("shape", "target"),
    [
        ((2, 19, 4, 5), [2.0, 2.0]),
        ((1, 1, 9, 7), [4, 15]),
        ((2, 3, 6), [11]),
        ((2, 2, 3, 4, 5), [5, 2, 7]),
        ((2, 2, 5, 3), [9, 21]),
    ],
    ids=str,
)
def test_resize(check, mode, shape, target):
    check(lambda x: [ops.Resize(mode, where)(x, target) for where in ("half_pixel", "align_corners")], randn(*shape))
