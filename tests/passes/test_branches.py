import pytest

from mnnconv import passes
from mnnconv.ir import Graph, ops
from tests.passes.helpers import assert_same, conv, kinds, tensor, weights


def padded(x, kernel, outputs=6, dilation=1, **attributes):
    margin = kernel // 2 * dilation
    return conv(x, outputs, kernel, **{"pads": ((margin, margin),) * 2, "dilations": (dilation,) * 2} | attributes)


def norm(x):
    return ops.ChannelAffine()(x, weights(6), weights(6))


def merged(function):
    x = tensor(2, 6, None, None)
    before = Graph([x], {"y": function(x)})
    after = passes.merge_branches(before)
    assert_same(before, after, unknown=(4, 7))
    return kinds(after)


@pytest.mark.parametrize(
    "block",
    [
        lambda x: padded(x, 1) + padded(x, 3) + norm(x),
        lambda x: norm(x) + norm(padded(x, 3, groups=2)) + norm(padded(x, 5, groups=2)),
        lambda x: padded(x, 3, 4, strides=(2, 2)) - padded(x, 1, 4, strides=(2, 2)),
        lambda x: x + norm(norm(x) - padded(x, 3, dilation=2, groups=6)),
    ],
    ids=["RepVGG", "groups", "strides", "FastViT"],
)
def test_linear_branches_become_one_convolution(block):
    assert merged(block) == ["Conv"]


@pytest.mark.parametrize(
    "block",
    [
        lambda x: padded(x, 3) + x,
        lambda x: padded(x, 3, act=ops.RELU) + norm(x),
        lambda x: padded(x, 3, groups=2) + padded(x, 1),
        lambda x: padded(x, 5) + padded(x, 3, dilation=2),
        lambda x: padded(x, 3, pads=((2, 0), (1, 1))) + padded(x, 3),
        lambda x: padded(x, 3) + padded(-x, 1),
        lambda x: ((y := padded(x, 3)) + padded(x, 1)) * y,
    ],
    ids=["residual", "activation", "groups", "dilations", "shifted", "other input", "read twice"],
)
def test_other_sums_stay(block):
    assert "add" in merged(block)
