import math

import pytest

from mnnconv.ir import build, ops
from tests.passes.helpers import kinds, optimized, tensor, weights

erf, tanh, sigmoid, sqrt, rsqrt, square = map(ops.Unary, ("erf", "tanh", "sigmoid", "sqrt", "rsqrt", "square"))
power, relu, a, b = ops.Binary("pow"), ops.RELU, weights(4), weights(4)


def mean(x, *axes):
    return build.reduce("mean", x, axes or [-1], keepdims=True)


def torch_norm(x, *axes):
    centred = x - mean(x, *axes)
    return centred / sqrt(mean(power(centred, 2.0), *axes) + 1e-3)


def tf_norm(x, *axes, gamma=a, beta=b):
    scale = rsqrt(mean(ops.Binary("sqdiff")(x, mean(x, *axes)), *axes) + 1e-3) * gamma
    return x * scale + (beta - mean(x, *axes) * scale)


def keras_group_norm(x):
    y = tf_norm(x.reshape(0, 0, 0, 2, 2), 1, 2, 4, gamma=a.reshape(2, 2), beta=b.reshape(2, 2))
    return ops.Reshape()(y, ops.Shape()(x))


SPELLINGS = [
    ("gelu", lambda x: x * (erf(x / math.sqrt(2)) + 1.0) * 0.5),
    ("gelu", lambda x: 0.5 * x * (1.0 - erf(-x * math.sqrt(0.5)))),
    ("gelu_tanh", lambda x: 0.5 * x * (1.0 + tanh(0.7978845608 * (x + 0.044715 * power(x, 3.0))))),
    ("gelu_tanh", lambda x: x * (0.5 * (1.0 + tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))))),
    ("silu", lambda x: sigmoid(x) * x),
    ("hardswish", lambda x: x * ops.RELU6(x + 3.0) / 6.0),
    ("hardswish", lambda x: x * (ops.RELU6(x + 3.0) * (1 / 6))),
    ("hardswish", lambda x: x * ops.Clip(0, 1)(x * (1 / 6) + 0.5)),
    ("PRelu", lambda x: relu(x) + -a * relu(-x)),
    ("PRelu", lambda x: relu(x) + a * (x - ops.Unary("abs")(x)) * 0.5),
    ("PRelu", lambda x: ops.Binary("max")(x, 0.0) + a * ops.Binary("min")(0.0, x)),
    ("PRelu", lambda x: ops.Select()(ops.Binary("gt")(x, 0.0), x, x * a)),
    ("LeakyRelu", lambda x: ops.Binary("max")(0.2 * x, x)),
    ("ChannelAffine", lambda x: (x - a) / (b + 9) * a + b),
    ("LayerNorm", lambda x: torch_norm(x) * a + b),
    ("LayerNorm", tf_norm),
    ("LayerNorm", lambda x: (x - mean(x)) * rsqrt(mean(x * x) - square(mean(x)) + 0.1)),
    ("LayerNorm", lambda x: a * (x * (1.0 / sqrt(build.reduce("sum", x * x, [-1], True) / 4.0 + 1e-6)))),
    ("GroupNorm", lambda x: torch_norm(x, 2, 3)),
    ("GroupNorm", lambda x: ops.Reshape()(ops.GroupNorm(2, 1e-5)(x.reshape(0, 2, -1)), ops.Shape()(x))),
    ("Transpose GroupNorm ChannelAffine Transpose", lambda x: tf_norm(x, 1, 2)),
    ("Slice GroupNorm ChannelAffine Transpose", lambda x: keras_group_norm(x.slice(1, 2).transpose((0, 2, 3, 1)))),
]
NEAR_MISSES = [
    lambda x: x * sigmoid(1.702 * x),
    lambda x: x * (erf(x / 1.41) + 1.0),
    lambda x: x * ops.Clip(0, 1)(x * 0.2 + 0.5),
    lambda x: ops.Binary("max")(2.0 * x, x),
    lambda x: relu(x) - weights(3, 4) * relu(-x),
    lambda x: relu(x) - a * relu(1.0 - x),
    lambda x: (x - mean(x)) / (sqrt(mean(square(x - mean(x)))) + 0.1),
    lambda x: (x - mean(x)) * rsqrt(mean(square(x)) + 0.1),
    lambda x: x * rsqrt(mean(square(x - mean(x))) + 0.1),
]


@pytest.mark.parametrize(("wanted", "spell"), SPELLINGS)
def test_a_spelling_is_recognised(wanted, spell):
    x = tensor(None, 6, 3, 4)
    assert kinds(optimized(x, spell(x))) == wanted.split()


@pytest.mark.parametrize("spell", NEAR_MISSES)
def test_a_near_miss_is_left(spell):
    x = tensor(None, 6, 3, 4)
    assert not {"gelu", "silu", "hardswish", "PRelu", "LeakyRelu", "LayerNorm"} & set(kinds(optimized(x, spell(x))))
