"""Values as C source. Whatever a model calls its tensors and nodes stays text there."""

from __future__ import annotations

import string
import textwrap
from collections.abc import Iterable

# Without `*` no comment opens or closes, and without `?` there is no trigraph.
_PLAIN = frozenset((string.ascii_letters + string.digits + " !#$%&'()+,-./:;<=>@[]^_`{|}~").encode())
_WIDTH = 120


def literal(text: str) -> str:
    """A string literal of UTF-8, in ASCII. It is also safe within a comment."""
    escaped = (chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode("utf-8", "surrogateescape"))
    return f'"{"".join(escaped)}"'


def words(numbers: Iterable[int]) -> str:
    """Indented elements of an array of 64 unsigned bits. Those in hexadecimal are negative, or hold floats."""
    text = " ".join(f"{n}," if 0 <= n < 10**9 else f"{n % 2**64:#x}," for n in numbers)
    return textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="  ")
