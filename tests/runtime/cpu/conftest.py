"""A test that takes `backend` or `check` runs on each instruction set, with sanitizers, and for NEON and Windows."""

import pytest

from mnnconv.runtime.cpu import instruction_sets
from tests.runtime.cpu import harness, remote

TARGETS = [
    *(("native", isa, plan) for isa in instruction_sets() for plan in harness.PLANS),
    *(("sanitized", isa, "blocked") for isa in instruction_sets()),
    ("emulated", "neon", "blocked"),
    *(("windows", isa, "blocked") for isa in instruction_sets() if isa in remote.WINDOWS_SETS),
]
# Like the other tests of an instruction set, these exist only where it does.
collect_ignore = [] if "avx512" in instruction_sets() else ["test_pairs.py"]


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    """Tests get the threads that they ask for, however few cores the machine has."""
    monkeypatch.setattr("mnnconv.runtime.cpu.backend.usable_cores", lambda: 64)


@pytest.fixture(scope="session")
def servers(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    servers = {build: remote.Server(build, own if worker_id == "master" else own.parent) for build in remote.BUILDS}
    yield servers
    for server in servers.values():
        server.close()


@pytest.fixture(params=TARGETS, ids="-".join)
def backend(request, monkeypatch, servers):
    return harness.backend_for(*request.param, monkeypatch, servers)


@pytest.fixture
def check(backend):
    return lambda *arguments, **options: harness.check(backend, *arguments, **options)
