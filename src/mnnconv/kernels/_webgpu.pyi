"""Records dispatches through wgpu-native. Handles are addresses.

What wgpu or cffi calls back in each run is here too: in Python, a KeyboardInterrupt could end it, and would be lost.
"""

from collections.abc import Callable
from typing import Any

#: The address of a WGPUBufferMapCallback, which puts its status in `mappings` under its first user data.
ON_MAPPED: int
mappings: dict[int, int]

def connect(address_of: Callable[[str], int]) -> None:
    """Look up wgpu's functions by name. It comes before all else."""

def record(compute_pass: int, table: bytes) -> None:
    """A row of `table` is five 64-bit numbers: a pipeline, a bind group, and the work-groups on three axes."""

def release_in(process: int, release: Callable[[Any], None], lock: object, handle: Any) -> None:
    """Release a handle under a lock or None, unless this is a forked child of `process`, or the process is ending."""
