"""Here `backend` and `check` run on each int8 set: natively, with sanitizers, for NEON in QEMU and for Windows."""

import pytest

from mnnconv.kernels import calls
from tests.runtime.cpu import harness, remote

SETS = [isa for _, isa in calls.usable_sets("int8")]
TARGETS = [
    *(("native", isa, "plain") for isa in SETS),
    *(("sanitized", isa, "blocked") for isa in SETS),
    ("emulated", "neon_i8mm", "blocked"),
    ("emulated", "neon_dot", "blocked"),
    ("emulated", "neon", "plain"),
    *(("windows", isa, "blocked") for isa in remote.WINDOWS_SETS),
]


@pytest.fixture(params=TARGETS, ids="-".join)
def backend(request, monkeypatch, servers):
    return harness.backend_for(*request.param, monkeypatch, servers)
