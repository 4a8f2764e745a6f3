"""Unicode's NFC as a list of replacements, which is all that stock's tokenizer can run.

It is exact for letters whose marks compose with them one after another, and it sorts two neighbouring marks of one
script. It misses a mark that must move past two others, or that composes across one that does not.
"""

from __future__ import annotations

import functools
import itertools
import unicodedata
from collections.abc import Iterator

_LAST_DECOMPOSABLE = 0x2FA1D
_SCRIPT_BLOCK = 128


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _nfd(text: str) -> str:
    return unicodedata.normalize("NFD", text)


@functools.cache
def nfc_replacements() -> tuple[tuple[str, str], ...]:
    """Each is applied to the whole text before the next."""
    characters = list(map(chr, range(_LAST_DECOMPOSABLE + 1)))
    decomposable = [c for c in characters if _nfd(c) != c]
    never_composed = [(c, _nfc(c)) for c in decomposable if _nfc(c) != c]
    marks = [c for c in characters if unicodedata.combining(c) and _nfc(c) == c]
    swaps = [
        (first + second, second + first)
        for _, block in itertools.groupby(marks, lambda c: ord(c) // _SCRIPT_BLOCK)
        for first, second in itertools.permutations(block, 2)
        if unicodedata.combining(first) > unicodedata.combining(second)
    ]
    composites = sorted((c for c in decomposable if _nfc(c) == c), key=lambda c: len(_nfd(c)))
    return (*never_composed, *swaps, *((pair, c) for c in composites for pair in _pairs(c)))


def _pairs(composite: str) -> Iterator[str]:
    """The ways to make it from another character and one mark."""
    parts = _nfd(composite)
    for last in range(1, len(parts)):
        pair = _nfc(parts[:last] + parts[last + 1 :]) + parts[last]
        if len(pair) == 2 and _nfc(pair) == composite:
            yield pair
