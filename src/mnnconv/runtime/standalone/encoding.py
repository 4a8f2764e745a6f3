"""Commands for another process: as the words that `engine/encoded.h` reads, with no address in them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mnnconv.kernels.calls import Call

#: From a pointer's target and offset, as a `Call` has them, to a buffer of the other process and an offset in that.
Locate = Callable[[np.ndarray | int, int], tuple[int, int]]


def encode(call: Call, kernel: int, locate: Locate) -> np.ndarray:
    """`kernel` is the place of the call's kernel in the reader's table."""
    arguments = np.frombuffer(call.arguments, "<i8")
    relocations = [n for position, target, offset in call.pointers for n in (position, *locate(target, offset))]
    head = kernel, call.items, call.tasks, call.scratch_offset, call.scratch_bytes, len(arguments), len(call.pointers)
    return np.array([*head, *arguments, *relocations], "<i8")


class Regions:
    """The memory that some arrays span, each stretch once and in the order of their first use."""

    def __init__(self) -> None:
        self.contents: list[memoryview] = []
        self._numbers: dict[tuple[int, int], int] = {}

    def locate(self, array: np.ndarray) -> tuple[int, int]:
        """The number of the array's region, and the offset of its first element there. It may have any strides."""
        low, high = bounds = byte_bounds(array)
        if bounds not in self._numbers:
            self._numbers[bounds] = len(self.contents)
            span = (ctypes.c_ubyte * (high - low)).from_address(low)
            span.owner = array  # type: ignore[attr-defined]  # keeps the memory alive
            self.contents.append(memoryview(span).cast("B"))
        return self._numbers[bounds], array.ctypes.data - low
