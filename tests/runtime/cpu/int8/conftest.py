"""Here `backend` and `check` run on each int8 set: natively, with sanitizers, and for NEON under an emulator."""

import pytest

from mnnconv.kernels import calls
from tests.runtime.cpu import harness

SETS = [isa for _, isa in calls.usable_sets("int8")]
TARGETS = [
    *(("native", isa, "plain") for isa in SETS),
    *(("sanitized", isa, "blocked") for isa in SETS),
    ("emulated", "neon_i8mm", "blocked"),
    ("emulated", "neon_dot", "blocked"),
    ("emulated", "neon", "plain"),
]


@pytest.fixture(params=TARGETS, ids="-".join)
def backend(request, monkeypatch, servers):
    return harness.backend_for(*request.param, monkeypatch, servers)
