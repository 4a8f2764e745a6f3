import dataclasses

import numpy as np
import pytest

from mnnconv import passes
from mnnconv.ir import Graph, Type, Value, channels_first, channels_last
from mnnconv.kernels import _cpu, calls
from mnnconv.runtime.cpu import CpuBackend, Machine, script
from mnnconv.runtime.cpu.backend import CpuProgram
from mnnconv.runtime.planning.arena import place
from tests.support import assert_close

# Threads and cache. With a tiny cache and tiny tasks, small tensors take the paths of large ones.
PLANS = {"plain": (1, 1 << 20), "blocked": (3, 8 << 10)}
_COMMANDS = _cpu.Commands  # before any server takes over


def backend_for(build, isa, plan, monkeypatch, servers, half=False):
    """Another build is planned for as a compiled project is, but it also packs its own weights."""
    threads, cache = PLANS[plan]
    monkeypatch.setattr(script, "MIN_TASK_WORK", 1)
    if build == "native":
        backend = CpuBackend(threads, isa, half)
        backend.machine = dataclasses.replace(backend.machine, cache=cache, spare_adders=False)
        return backend
    servers[build].take_over(monkeypatch)
    backend, machine = CpuBackend(threads, "portable"), Machine.typical(isa, threads, half)
    local_halves = next(name for name, _, _ in _cpu.kernel_sets() if name.startswith("half_"))
    narrow = dataclasses.replace(calls.load(local_halves)["narrow"], kernel_set=f"half_{machine.isa}")
    kernels = {**machine.kernels, "narrow": narrow}
    backend.machine = dataclasses.replace(machine, cache=cache, first_cache=0, kernels=kernels)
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


def check_packed_here(backend, function, *arrays, tolerance=0):
    """Weights that this machine packs for `backend` give the results of those that it packs itself."""
    graph, timings = trace(function, *arrays), []
    expected = backend.compile(graph).run(arrays, timings)
    with pytest.MonkeyPatch.context() as local:
        local.setattr(_cpu, "Commands", _COMMANDS)
        local.setattr(script, "place", place)
        commands, spans = CpuBackend().script_for(graph, backend.machine)
    for actual, result in zip(CpuProgram(backend, commands, graph, spans).run(arrays), expected, strict=True):
        assert np.abs(actual.astype(float) - result).max() <= tolerance * np.abs(result).max()
    return [timing.kernel for timing in timings if timing.op != "Copy"]
