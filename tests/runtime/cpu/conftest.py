"""A test that takes `backend` or `check` runs on each instruction set, with sanitizers, and on emulated NEON."""

import dataclasses

import pytest

from mnnconv.runtime.cpu import CpuBackend, instruction_sets, script
from tests.runtime.cpu import harness, remote

# Threads and cache. With a tiny cache and tiny tasks, small tensors take the paths of large ones.
PLANS = {"plain": (1, 1 << 20), "blocked": (3, 8 << 10)}
TARGETS = [
    *(("native", isa, plan) for isa in instruction_sets() for plan in PLANS),
    *(("sanitized", isa, "blocked") for isa in instruction_sets()),
    ("emulated", "neon", "blocked"),
]


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    """Tests get the threads that they ask for, however few cores the machine has."""
    monkeypatch.setattr("mnnconv.runtime.cpu.backend.usable_cores", lambda: 64)


@pytest.fixture(scope="session")
def servers():
    servers = {build: remote.Server(build) for build in remote.BUILDS}
    yield servers
    for server in servers.values():
        server.close()


@pytest.fixture(params=TARGETS, ids="-".join)
def backend(request, monkeypatch, servers):
    build, isa, plan = request.param
    threads, cache = PLANS[plan]
    monkeypatch.setattr(script, "MIN_TASK_WORK", 1)
    if build == "sanitized":
        servers[build].take_over(monkeypatch)
    elif build == "emulated":  # the arguments of a kernel are the same in every set
        servers[build].take_over(monkeypatch, lambda kernel_set: kernel_set.replace("portable", isa))
    backend = CpuBackend(threads, "portable" if build == "emulated" else isa)
    backend.machine = dataclasses.replace(backend.machine, isa=isa, cache=cache)
    return backend


@pytest.fixture
def check(backend):
    return lambda *arguments, **options: harness.check(backend, *arguments, **options)
