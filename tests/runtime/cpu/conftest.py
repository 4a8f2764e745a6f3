"""Every test that takes `check` runs on each instruction set, on NEON under an emulator, and with sanitizers."""

import dataclasses

import pytest

from mnnconv.runtime.cpu import CpuBackend, instruction_sets, script
from tests.runtime.cpu import harness

# Plans change with the cache and the threads. A tiny cache and tiny tasks take small tensors down the paths of large ones.
PLANS = {"plain": (1, 1 << 20), "blocked": (3, 8 << 10)}


@pytest.fixture(params=[(isa, plan) for isa in instruction_sets() for plan in PLANS], ids="-".join)
def backend(request, monkeypatch):
    isa, plan = request.param
    threads, cache = PLANS[plan]
    monkeypatch.setattr(script, "MIN_TASK_WORK", 1)
    backend = CpuBackend(threads, isa)
    backend.machine = dataclasses.replace(backend.machine, cache=cache)
    return backend


@pytest.fixture
def check(backend):
    return lambda *arguments, **options: harness.check(backend, *arguments, **options)
