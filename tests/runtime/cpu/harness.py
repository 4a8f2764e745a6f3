import numpy as np

from mnnconv.ir import Graph, Type, Value, channels_first, channels_last
from tests.support import assert_close


def trace(function, *arrays):
    inputs = [Value(Type.of(array), f"x{i}") for i, array in enumerate(arrays)]
    results = function(*inputs)
    return Graph.positional(inputs, [results] if isinstance(results, Value) else results)


def check(backend, function, *arrays, tolerance=2e-6):
    """The graph that `function` builds gives its NumPy meaning, and changes no input. Returns how its steps ran."""
    graph = trace(function, *arrays)
    assert [node for node in graph.nodes if not backend.supports(node)] == []
    inputs, timings = [np.array(array, order="C") for array in arrays], []
    results = backend.compile(graph).run(inputs, timings)
    for actual, expected in zip(results, graph.eval(arrays), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance)
    for given, original in zip(inputs, arrays, strict=True):
        np.testing.assert_array_equal(given, original)
    return [timing.kernel for timing in timings if timing.op != "Copy"]


def interleaved(function):
    """`function` for images that come and go with their channels last, as they are between two convolutions."""

    def wrapped(*images):
        y = function(*(x.transpose(channels_first(x.rank)) for x in images))
        return y.transpose(channels_last(y.rank))

    return wrapped
