"""A tokenizer on its way to the file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class AddedToken(NamedTuple):
    id: int
    content: str
    special: bool
    lstrip: bool
    rstrip: bool


@dataclass
class Pipeline:
    """Stock cuts a text at `added`, normalizes and pre-tokenizes each part, and merges the characters of each piece."""

    normalizers: list[bytes]
    pre_tokenizers: list[bytes]
    #: Several tokens may have one id. It decodes to the last of them in the file, which are sorted.
    vocabulary: dict[str, int]
    merges: list[tuple[str, str]]
    added: list[AddedToken]
    #: Tokens to repeat after all others, so that their ids decode to them.
    decoded_as: list[str] = field(default_factory=list)
    #: What a text may start with so that it is encoded as if an added token came before it.
    boundary: str = ""
