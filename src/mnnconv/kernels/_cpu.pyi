from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnconv.kernels.calls import Call

def kernel_sets() -> list[tuple[str, str, bool]]:
    """Each set's name, its instruction set, and whether this processor runs it. The fastest of a family is first."""

def declarations(set_index: int) -> list[tuple[str, str, str, int, int]]:
    """The kind, name, C text, size in bytes and function address of what a set declares."""

def cache_size(level: int) -> int:
    """One core's data cache of level 1 or 2 in bytes, or 0 if the system does not say."""

def has_spare_adders() -> bool:
    """Whether the processor adds vectors of AVX-512 without taking time from its multipliers."""

def write_record(
    fields: dict[str, tuple[int, str, Any]],
    data: bytearray,
    values: dict[str, Any],
    late: list[tuple[int, Any]] | None = None,
) -> list[tuple[int, Any]]:
    """Fill a struct. Fields that are absent or None stay zero. Pointers are not written, but listed with their places.

    A field is an offset, a kind and a detail: "P" for a pointer, "R" and a record's fields, "C" and choices by name,
    or "n" (`isize`) or "f" (`float`) and the length of an array of them, which is 0 for a single one.

    An integer with a `register` is one that `Commands.bind` will supply. It is appended to `late` with its place.
    """

class Pool:
    """Threads, counting the caller's. While one caller has them, others compute on their own thread."""

    def __init__(self, size: int) -> None: ...
    @property
    def size(self) -> int: ...

class Commands:
    def __init__(self, calls: Sequence[Call]) -> None: ...
    def bind(self, registers: array[int]) -> None:
        """Give every number of the calls that has a `register` the value in that one. No run may be in progress."""

    def run(self, pool: Pool, buffers: list[np.ndarray], seconds: np.ndarray | None = None) -> int | None:
        """Run without the interpreter lock, and return the index of the command that met a fault, if one did.

        Buffer 0 holds the scratch. `seconds`, a float64 for each command, receives their times.
        """
