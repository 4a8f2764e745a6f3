"""What planners call to compute with sizes, which are plain integers or the symbols of `tape.py`.

These functions take both kinds, and record fewer guards than Python's own would, so that a plan serves more shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mnnconv.ir.tape import MEANINGS, Opcode, SymInt, tape_of
from mnnconv.ir.tape import Deferred as Deferred
from mnnconv.ir.tape import hint as hint
from mnnconv.ir.tape import unguarded as unguarded

#: A choice that is made for speed alone is kept for sizes this many times as large or as small.
SLACK = 4


def is_symbolic(*sizes: Any) -> bool:
    return SymInt in map(type, sizes)


def estimate(n: int) -> int:
    """`hint` of a positive size, with a guard that the size stays within a factor of SLACK of that."""
    if isinstance(n, SymInt):
        n.tape.guard(Opcode.AT_LEAST, n * SLACK, n.value)
        n.tape.guard(Opcode.AT_LEAST, n.value * SLACK, n)
    return hint(n)


def upper_bound(n: int, limit: int) -> int:
    """`n` if it is a plain integer. For a symbol, `limit`, with the guard that the size does not pass it."""
    if isinstance(n, SymInt):
        n.tape.guard(Opcode.AT_LEAST, limit, n)
        return limit
    return n


def roughly_less(a: int, b: int) -> bool:
    """`a < b` for a choice that is right either way. Its guard fails once the answer is wrong by a factor of SLACK."""
    if not (tape := tape_of((a, b))):
        return a < b
    if hint(a) < hint(b):
        tape.guard(Opcode.LESS, a, b * SLACK)
        return True
    tape.guard(Opcode.AT_LEAST, a * SLACK, b)
    return False


def worth_from(n: int, least: int) -> bool:
    """`n >= least` for an optimisation. True is guarded exactly, and False holds until `n` is SLACK times `least`."""
    return n >= least if hint(n) >= least else not roughly_less(n, least)


def same(a: Any, b: Any) -> bool:
    """`a == b` for sizes or shapes, where False is right at every size and so needs no guard.

    A plan then also serves the sizes at which the two happen to be equal.
    """
    if type(a) is int is type(b):
        return a == b
    if type(a) is tuple:
        if len(a) != len(b) or (SymInt in map(type, a + b) and hints(a) != hints(b)):
            return False
    elif (type(a) is SymInt or type(b) is SymInt) and hint(a) != hint(b):
        return False
    return a == b


def minimum(a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return a if a < b else b
    return _extreme(Opcode.MINIMUM, a, b)


def maximum(a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return a if a > b else b
    return _extreme(Opcode.MAXIMUM, a, b)


def _extreme(opcode: Opcode, a: int, b: int) -> int:
    if a is b:
        return a
    if not (tape := tape_of((a, b))):
        return MEANINGS[opcode](a, b)
    key = opcode, getattr(a, "key", a), getattr(b, "key", b)
    if (result := tape.results.get(key)) is None:
        result = tape.results[key] = tape.apply(opcode, a, b)
    return result


def highest(sizes: Iterable[int]) -> int:
    """The largest of some sizes, or 0 if there are none."""
    distinct = {id(n): n for n in sizes}  # equal symbols are one object
    return functools.reduce(maximum, distinct.values()) if distinct else 0


def clamp(n: int, low: int, high: int) -> int:
    return minimum(maximum(n, low), high)


def if_less(a: int, b: int, then: int, otherwise: int) -> int:
    """`then if a < b else otherwise`, with no guard."""
    if not isinstance(a, SymInt) and not isinstance(b, SymInt):
        return then if a < b else otherwise
    return otherwise + (then - otherwise) * clamp(b - a, 0, 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def apply(function: Callable[..., int], *arguments: Any) -> int:
    """`function(*arguments)`, for arithmetic that a tape has no instruction for."""
    tape = tape_of(arguments)
    return tape.integers(tape.defer(function, *arguments))[0] if tape else function(*arguments)


def slice_range(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """The first index and the length of `range(size)[start:end:step]`."""
    if not is_symbolic(size, start, end):
        kept = range(size)[start:end:step]
        return kept.start, len(kept)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(index: int | None, default: int) -> int:
        if index is None:
            return default
        if same(index, 0) and step > 0:
            return 0
        return maximum(index + size, low) if index < 0 else minimum(index, high)

    first, stop = (bound(start, low), bound(end, high)) if step > 0 else (bound(start, high), bound(end, low))
    return first, maximum(ceil_div(stop - first, step), 0)


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))
