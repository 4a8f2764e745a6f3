"""The facts about the processor that a plan depends on."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from mnnconv.errors import UsageError
from mnnconv.ir.symbolic import round_up
from mnnconv.kernels import _cpu, calls

# The floats in a vector, and the vectors in a panel of weights: LANES and PANEL_VECTORS of the kernels.
SHAPES = {"avx512": (16, 4), "avx2": (8, 2), "neon": (4, 4), "portable": (4, 2)}
# What is assumed of a cache whose size the system does not give, and the most that one core is trusted to keep.
DEFAULT_CACHE, MAX_CACHE = 512 << 10, 2 << 20
# The first and second level that a plan for another processor counts on: the least that its like commonly has.
TYPICAL_CACHES = {"avx512": (32 << 10, 1 << 20)}
_FAMILIES = ("float", "int8", "blocks")


@dataclass(frozen=True)
class Machine:
    isa: str
    threads: int
    cache: int  # one core's second-level cache, in bytes
    kernels: Mapping[str, calls.Kernel]
    dots_bytes: bool = False  # whether the int8 kernels have a dot product
    multiplies_octets: bool = False  # whether they also have a product of matrices, eight bytes deep
    half: bool = False  # whether products take their operands in 16 bits
    first_cache: int = 0  # one core's first-level data cache, in bytes, if the system gives it
    spare_adders: bool = False  # whether additions take no time from the multipliers

    @staticmethod
    def detect(threads: int = 1, isa: str | None = None, half: bool = False) -> Machine:
        """This machine, with the instruction set that `isa` or else MNNCONV_ISA names, or else its fastest."""
        sets = {family: calls.chosen_isa(family, isa) for family in _FAMILIES}
        floats, integers = sets["float"], sets["int8"]
        if half:
            sets["half"] = _half_isa(floats)
        cache = min(_cpu.cache_size(2) or DEFAULT_CACHE, MAX_CACHE)
        kernels: dict[str, calls.Kernel] = {}
        for family, chosen in sets.items():
            kernels |= calls.load(f"{family}_{chosen}")
        dots_bytes, multiplies_octets = integers != floats, integers == "neon_i8mm"
        first_cache, spare_adders = _cpu.cache_size(1), floats == "avx512" and _cpu.has_spare_adders()
        return Machine(floats, threads, cache, kernels, dots_bytes, multiplies_octets, half, first_cache, spare_adders)

    @staticmethod
    def typical(isa: str, threads: int = 1, half: bool = False) -> Machine:
        """Any processor with this instruction set. Its kernels have no address, so they can only be planned for.

        A kernel's arguments are the same in every set, so the portable ones declare them.
        """
        kernels = {
            name: replace(kernel, kernel_set=f"{family}_{calls.isa_of(family, isa)}", address=0)
            for family in _FAMILIES
            for name, kernel in calls.load(f"{family}_portable").items()
        }
        floats = calls.isa_of("float", isa)
        first_cache, cache = TYPICAL_CACHES.get(floats, (0, DEFAULT_CACHE))
        return Machine(floats, threads, cache, kernels, isa != floats, isa == "neon_i8mm", half, first_cache)

    @cached_property
    def lanes(self) -> int:
        return SHAPES[self.isa][0]

    @cached_property
    def panel_vectors(self) -> int:
        return SHAPES[self.isa][1]

    def vectors(self, floats: int) -> int:
        return -(-floats // self.lanes)

    def padded(self, floats: int) -> int:
        """Rounded up to whole vectors."""
        return round_up(floats, self.lanes)


def instruction_sets() -> list[str]:
    """The instruction sets that the float kernels can use on this processor, the fastest first."""
    return [isa for _, isa in calls.usable_sets("float")]


def half_format() -> str | None:
    """The 16-bit format that this processor multiplies in, if any."""
    return next(("float16" if isa == "neon" else "bfloat16" for _, isa in calls.usable_sets("half")), None)


def _half_isa(floats: str) -> str:
    offered = [isa for _, isa in calls.usable_sets("half")]
    if not offered:
        raise UsageError(
            "half precision on the CPU needs AVX512-BF16 or ARMv8.2 float16, and this processor has neither; "
            "use the default precision, float"
        )
    if floats not in offered:
        raise UsageError(f"half precision on this processor needs {offered[0]}, but {floats} is forced (MNNCONV_ISA)")
    return floats


def usable_cores(root: Path = Path("/")) -> int:
    """How many threads can run at once, given the process's affinity and its control groups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(max(1, math.floor(quota + 0.5)) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limit, in cores, of each control group that holds this process and has one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / "sys/fs/cgroup" / controllers / level / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
