"""Records dispatches through wgpu-native. Handles are addresses."""

from collections.abc import Callable

def connect(address_of: Callable[[str], int]) -> None:
    """Look up wgpu's functions by name. It comes before all else."""

def record(compute_pass: int, table: bytes) -> None:
    """A row of `table` is five 64-bit numbers: a pipeline, a bind group, and the work-groups on three axes."""
