"""How much a model may ask for. Real ones stay far below; a small file could otherwise take all time or memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir.types import INT_MAX, Dims, show

MAX_RANK = 32
#: MNN counts a tensor's elements in an int32.
MAX_ELEMENTS = INT_MAX
#: How many more elements a constant that is computed at conversion may have than the largest one that it comes from.
MAX_FOLDED = 1 << 26
#: The ops that reading a file may take, beyond one for each of its bytes. Calls and unrolled loops multiply them.
MAX_EXTRA_OPS = 100_000
#: The numbers in a parameter such as a list of axes or of sizes.
MAX_LISTED = 1 << 16
#: Of one run of a loop.
MAX_ITERATIONS = 1 << 20

_allowance: ContextVar[Iterator[int] | None] = ContextVar("allowance", default=None)


def check_shape(shape: Dims) -> None:
    """A size that is unknown or zero counts as one."""
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor of {len(shape)} axes; the limit is {MAX_RANK}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {show(shape)}; the limit is {MAX_ELEMENTS:,} elements")


def check_folded(elements: int, stored: int = 0) -> None:
    """Call this ahead of making `elements` numbers from a file's `stored` ones."""
    if elements - stored > MAX_FOLDED:
        raise UnsupportedError(f"computing a constant of {elements:,} elements; the limit is {MAX_FOLDED:,}")


def listed(array: np.ndarray, what: str) -> list[Any]:
    """The elements of a parameter as Python numbers."""
    if array.size > MAX_LISTED:
        raise UnsupportedError(f"{array.size:,} numbers for {what}; the limit is {MAX_LISTED:,}")
    return array.ravel().tolist()


@contextmanager
def allowance(file_size: int) -> Iterator[None]:
    """Bound the calls of `spend` inside."""
    token = _allowance.set(iter(range(file_size + MAX_EXTRA_OPS, 0, -1)))
    try:
        yield
    finally:
        _allowance.reset(token)


def spend() -> None:
    """Count one op."""
    left = _allowance.get()
    if left is not None and not next(left, 0):
        raise InvalidModelError(f"the model expands to over {MAX_EXTRA_OPS:,} ops more than its file has bytes")
