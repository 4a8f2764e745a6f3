"""Small graphs, and the check that a pass keeps their meaning."""

import numpy as np

from mnnconv import passes
from mnnconv.ir import F32, Graph, Type, Value, channels_first, channels_last, ops

_rng = np.random.default_rng(0)


def weights(*shape):
    return (_rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(F32)


def tensor(*shape, dtype=F32, name="x"):
    return Value(Type(np.dtype(dtype), shape), name)


def conv(x, outputs=4, kernel=3, w=None, **attributes):
    count = x.rank - 2
    defaults = {"strides": (1,) * count, "dilations": (1,) * count, "pads": "same_upper"}
    op = ops.Conv(**defaults | attributes)
    w = weights(outputs, x.shape[1] // op.groups, *[kernel] * count) if w is None else w
    return op(x, w, weights(outputs))


def nhwc_conv(x, *args, **attributes):
    return conv(x.transpose(channels_first(x.rank)), *args, **attributes).transpose(channels_last(x.rank))


def kinds(graph):
    """Each node's op, by its kind where it has one."""
    return [
        node.op.kind if isinstance(node.op, ops.Unary | ops.Binary) else type(node.op).__name__ for node in graph.nodes
    ]


def arrays_for(graph, unknown):
    rng = np.random.default_rng(unknown)
    shapes = [[n if n is not None else unknown + axis for axis, n in enumerate(x.shape)] for x in graph.inputs]
    return [
        np.asarray(2 * rng.standard_normal(shape)).astype(x.dtype)
        for shape, x in zip(shapes, graph.inputs, strict=True)
    ]


def assert_same(before, after, unknown=(2, 5)):
    assert after.inputs == before.inputs
    assert list(after.outputs) == list(before.outputs)
    for size in unknown:
        arrays = arrays_for(before, size)
        for y, got, wanted in zip(after.results, after.eval(arrays), before.eval(arrays), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert y.type.admits(got.shape)
            largest = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * largest)


def optimized(inputs, *outputs, level=1, unknown=(2, 5)):
    """The optimised graph, after checking that it computes the same."""
    before = Graph(inputs if isinstance(inputs, list) else [inputs], {f"y{i}": y for i, y in enumerate(outputs)})
    after = passes.optimize(before, level=level)
    assert_same(before, after, unknown)
    return after
