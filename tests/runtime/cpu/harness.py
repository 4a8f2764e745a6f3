import dataclasses

import numpy as np

from mnnconv import passes
from mnnconv.ir import Graph, Type, Value, channels_first, channels_last
from mnnconv.kernels import _cpu, calls
from mnnconv.runtime.cpu import CpuBackend, Machine, script
from tests.support import assert_close

# Threads and cache. With a tiny cache and tiny tasks, small tensors take the paths of large ones.
PLANS = {"plain": (1, 1 << 20), "blocked": (3, 8 << 10)}


def backend_for(build, isa, plan, monkeypatch, servers, half=False):
    """The arguments of a kernel are the same in every set, so any local one can plan for another build."""
    threads, cache = PLANS[plan]
    monkeypatch.setattr(script, "MIN_TASK_WORK", 1)
    floats = isa
    while floats in calls.EXTENDS:
        floats = calls.EXTENDS[floats]
    if build == "native":
        backend = CpuBackend(threads, isa, half)
        backend.machine = dataclasses.replace(backend.machine, cache=cache)
        return backend
    sets = {"float": floats, "half": floats, "int8": isa, "blocks": "neon_dot" if isa == "neon_i8mm" else isa}
    servers[build].take_over(monkeypatch, lambda name: f"{(family := name.split('_')[0])}_{sets[family]}")
    backend = CpuBackend(threads, "portable")
    local_halves = next(name for name, _, _ in _cpu.kernel_sets() if name.startswith("half_"))
    kernels = {**backend.machine.kernels, **calls.load(local_halves)}
    backend.machine = Machine(floats, threads, cache, kernels, isa != floats, isa == "neon_i8mm", half)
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
