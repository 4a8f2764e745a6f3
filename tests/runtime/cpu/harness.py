import dataclasses

import numpy as np

from mnnconv import passes
from mnnconv.ir import Graph, Type, Value, channels_first, channels_last
from mnnconv.kernels import calls
from mnnconv.runtime.cpu import CpuBackend, script
from tests.support import assert_close

# Threads and cache. With a tiny cache and tiny tasks, small tensors take the paths of large ones.
PLANS = {"plain": (1, 1 << 20), "blocked": (3, 8 << 10)}


def backend_for(build, isa, plan, monkeypatch, servers):
    threads, cache = PLANS[plan]
    floats = calls.WITHOUT_DOT.get(isa, isa)
    monkeypatch.setattr(script, "MIN_TASK_WORK", 1)
    if build == "sanitized":
        servers[build].take_over(monkeypatch)
    elif build == "emulated":  # the arguments of a kernel are the same in every set
        sets = {"float": floats, "int8": isa, "blocks": isa}
        servers[build].take_over(monkeypatch, {f"{name}_portable": f"{name}_{to}" for name, to in sets.items()}.get)
    backend = CpuBackend(threads, "portable" if build == "emulated" else isa)
    backend.machine = dataclasses.replace(backend.machine, isa=floats, cache=cache, dots_bytes=isa != floats)
    return backend


def trace(function, *arrays):
    inputs = [Value(Type.of(array), f"x{i}") for i, array in enumerate(arrays)]
    results = function(*inputs)
    return Graph.positional(inputs, [results] if isinstance(results, Value) else results)


def check(backend, function, *arrays, tolerance=2e-6):
    """The graph that `function` builds gives its NumPy meaning, and changes no input. Returns how its steps ran."""
    graph = trace(function, *arrays)
    planned = passes.driver.run(graph, passes.attention.RULES)
    assert [node for node in planned.nodes if not backend.supports(node)] == []
    inputs, timings = [np.array(array, order="C") for array in arrays], []
    results = backend.compile(planned).run(inputs, timings)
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
