"""Computes a plan's sizes, strides and offsets for new input shapes, and checks its guards."""

from array import array
from collections.abc import Sequence

class Program:
    def __init__(self, instructions: Sequence[tuple[int, int, int]]) -> None:
        """`Opcode` in `ir/tape.py` explains the instructions."""

    def run(self, inputs: tuple[tuple[int, ...], ...], registers: array[int], start: int, stop: int) -> bool:
        """Fill the 64-bit registers from `start` up to `stop`.

        Returns False at the first guard that fails, overflow, or division by zero.
        """
