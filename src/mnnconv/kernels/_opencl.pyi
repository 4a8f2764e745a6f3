"""Launches OpenCL kernels. Handles are addresses, and `connect` is told where the functions of the driver are."""

from collections.abc import Callable, Sequence

class DriverError(Exception):
    """Its arguments are the status code, and the function that gave it."""

def connect(address_of: Callable[[str], int]) -> None:
    """Look up OpenCL's functions by name. It comes before all else."""

class Kernel:
    def __init__(
        self, program: int, name: bytes, arguments: Sequence[bytes], items: Sequence[int], group: Sequence[int]
    ) -> None:
        """With its arguments set for good, and its range of one to three dimensions."""

    def enqueue(self, queue: int) -> int:
        """Returns the event, which the caller must release."""

def replay(kernels: list[Kernel], queue: int, flush: int) -> None:
    """Enqueue all, with no events. Unless `flush` is 0, the queue is flushed after each `flush` of them."""
