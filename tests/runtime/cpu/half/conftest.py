"""Here `backend` and `check` are at half precision: native where the processor has it, with sanitizers and a model of
the bfloat16 instructions, and for NEON under an emulator."""

import pytest

from mnnconv.kernels import calls
from mnnconv.runtime.cpu import instruction_sets
from tests.runtime.cpu import harness

TARGETS = [
    *(("native", isa, plan) for _, isa in calls.usable_sets("half") for plan in harness.PLANS),
    *(("sanitized", "avx512", "blocked") for isa in instruction_sets() if isa == "avx512"),
    ("sanitized", "portable", "plain"),
    ("emulated", "neon", "blocked"),
]


@pytest.fixture(params=TARGETS, ids="-".join)
def backend(request, monkeypatch, servers):
    return harness.backend_for(*request.param, monkeypatch, servers, half=True)
