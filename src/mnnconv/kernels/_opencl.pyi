"""Launches OpenCL kernels. Handles are addresses, and `connect` is told where the functions of the driver are."""

from array import array
from collections.abc import Callable, Sequence

class DriverError(Exception):
    """Its arguments are the status code, the function that gave it, and for a launch the kernel."""

def connect(address_of: Callable[[str], int]) -> None:
    """Look up OpenCL's functions by name. It comes before all else."""

def needs(program: int, name: bytes, device: int) -> tuple[int, int]:
    """The largest work-group of a kernel, and the bytes of local memory that it takes."""

class Kernel:
    def __init__(
        self,
        program: int,
        name: bytes,
        arguments: Sequence[bytes | Sequence[int]],
        items: Sequence[int],
        group: Sequence[int],
    ) -> None:
        """With its arguments, and its range of one to three dimensions.

        An argument is its bytes, or the lanes of a vector of int32. A lane or one of `items` that has a `register`
        gets its value from `bind`.
        """

    def enqueue(self, queue: int) -> int:
        """Returns the event, which the caller must release."""

def bind(kernels: list[Kernel], registers: array[int]) -> None:
    """Set the arguments and the ranges that come from these 64-bit registers."""

def replay(kernels: list[Kernel], queue: int, flush: int) -> None:
    """Enqueue all, with no events. Unless `flush` is 0, the queue is flushed after each `flush` of them."""
