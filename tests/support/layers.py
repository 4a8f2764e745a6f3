"""Float layers with seeded weights, for tests that remove channels."""

import itertools

import numpy as np

from mnnconv.ir import F32, Graph, Type, Value, named, ops
from tests.support.data import randn

_seeds = itertools.count()


def graph_of(function, shape):
    """Its weights are the same whatever was built before."""
    global _seeds
    _seeds = itertools.count(1)
    x = Value(Type(F32, shape), "x")
    results = function(x)
    return Graph([x], results if isinstance(results, dict) else {"y": results})


def noise(*shape):
    return randn(*shape, seed=next(_seeds))


def _parameters(shape, edit):
    w, bias = noise(*shape) / np.float32(np.prod(shape[1:]) ** 0.5), noise(shape[0]) / 4
    if edit:
        edit(w, bias)
    return w, bias


def conv(x, outputs, kernel=1, *, groups=1, act=None, edit=None, name=""):
    """`edit` changes the weights and the bias in place."""
    op = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((kernel // 2,) * 2,) * 2, groups=groups, act=act)
    with named(name):
        return op(x, *_parameters((outputs, x.shape[1] // groups, kernel, kernel), edit))


def dense(x, outputs, *, act=None, edit=None, name=""):
    with named(name):
        return ops.Dense(act)(x, *_parameters((outputs, x.shape[-1]), edit))


def attention(x, heads, width=4, *, edit=None):
    """With one layer for queries, keys and values. `edit` is for the layer after it."""
    batch, length, features = x.dims()
    parts = dense(x, 3 * heads * width).reshape(batch, length, 3, heads, width).transpose((2, 0, 3, 1, 4))
    q, k, v = (ops.Gather(0)(parts, i) for i in range(3))
    mixed = ops.MatMul()(ops.Softmax(3)(ops.MatMul(transpose_b=True)(q, k) * 0.5 + noise(heads, 1, 1)), v)
    return dense(mixed.transpose((0, 2, 1, 3)).reshape(batch, length, heads * width), features, edit=edit)


def widths(graph):
    """The count of outputs of each layer."""
    return [node.inputs[2].shape[0] for node in graph.nodes if isinstance(node.op, ops.Conv | ops.Dense)]
