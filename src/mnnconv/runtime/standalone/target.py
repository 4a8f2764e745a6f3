"""The processor that a project is for. It imports no NumPy, so the command line can declare flags from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mnnconv.runtime.options import SessionOptions


class Feature(NamedTuple):
    """What some kernels need of a processor. `constant` is its name in `engine/system.h`."""

    title: str
    constant: str
    architecture: str


NATIVE = "native"
#: By instruction set, and for the kernels on halves by kernel set.
FEATURES = {
    "avx2": Feature("AVX2", "CPU_AVX2", "x86_64"),
    "avx_vnni": Feature("AVX-VNNI", "CPU_AVX_VNNI", "x86_64"),
    "avx512": Feature("AVX-512", "CPU_AVX512", "x86_64"),
    "avx512_vnni": Feature("AVX512-VNNI", "CPU_AVX512_VNNI", "x86_64"),
    "half_avx512": Feature("AVX512-BF16", "CPU_BFLOAT16", "x86_64"),
    "neon": Feature("NEON", "CPU_NEON", "aarch64"),
    "neon_dot": Feature("the dot product of ARMv8.2", "CPU_DOT", "aarch64"),
    "neon_i8mm": Feature("I8MM", "CPU_I8MM", "aarch64"),
    "half_neon": Feature("the float16 of ARMv8.2", "CPU_FLOAT16", "aarch64"),
}
ISAS = (NATIVE, *(name for name in FEATURES if not name.startswith("half_")), "portable")


@dataclass(frozen=True)
class Target:
    """With the `isa` "native", the plan is the one that a session with these options makes on this machine."""

    isa: str
    session: SessionOptions
