"""Reads a FlatBuffer into Python objects, and checks every read."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

class DamagedError(Exception):
    """The data is no FlatBuffer that a builder would write."""

class OutsideError(Exception):
    """An offset or a length leads outside the data."""

class Reader:
    def __init__(
        self, data: bytes | memoryview, fields: Callable[[Any], Sequence[Any]], max_tables: int, max_depth: int
    ) -> None:
        """`fields` gives those of a class of table. `schema/tables/base.py` declares them and their kinds."""

    def root(self, cls: type[T]) -> T:
        """The root table, with the fields that are present in its `__dict__`. Arrays are views of the data."""
