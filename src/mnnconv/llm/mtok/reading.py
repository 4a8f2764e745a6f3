"""Running a `tokenizer.mtok` as stock's engine does, whoever wrote it."""

from __future__ import annotations

import codecs
import functools
import io
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import read_bytes
from mnnconv.llm.mtok import steps
from mnnconv.llm.mtok.pipeline import AddedToken

Normalizer = Callable[[str], str]
PreTokenizer = Callable[[str], Iterable[str]]

_SPACES = " \t\n\r\f\v"
_SPLITS = {steps.ISOLATE: "isolated", steps.JOIN_PREVIOUS: "merged_with_previous"}
#: What the normalizer with a table turns into spaces.
_BLANKED = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff\ufff0-\ufff8]")
# Byte-level tokenizers spell a byte that is not a visible character with one from U+0100 on.
_INVISIBLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}
_BYTE_OF = {chr(_SPELLING.get(byte, byte)): bytes([byte]) for byte in range(256)}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def read_tokenizer(path: Path) -> Tokenizer:
    file = io.BytesIO(read_bytes(path))
    magic, _, kind = file.readline().strip().partition(b" ")
    if magic == b"430" and kind in (b"0", b"1", b"2", b"3"):
        raise UnsupportedError(f"the older tokenizer format of {path.name}; export the model again")
    try:
        if (magic, kind) != (b"430", b"4"):
            raise ValueError("its header is missing")
        return Tokenizer(_Records(file))
    except (ValueError, LookupError, struct.error, RecursionError) as error:
        raise InvalidModelError(f"{path} is no tokenizer of MNN, or is damaged: {error}") from None


class _Records:
    def __init__(self, file: io.BytesIO) -> None:
        self.file = file

    def take(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{form}", self.file.read(struct.calcsize(f"<{form}")))

    def number(self, form: str = "B") -> int:
        return self.take(form)[0]

    def text(self, length: str = "H") -> str:
        return self.take(f"{self.number(length)}s")[0].decode()

    def ended(self) -> bool:
        return self.file.tell() == len(self.file.getbuffer())

    def kinds(self, sequence: int) -> Iterator[int]:
        """The kind of each step, with sequences flattened. The caller takes each payload before the next."""
        if (kind := self.number()) == sequence:
            for _ in range(self.number("I")):
                yield from self.kinds(sequence)
        else:
            yield kind


class Tokenizer:
    def __init__(self, records: _Records) -> None:
        specials, stops, _ = map(int, records.file.readline().split())
        listed = tuple(map(int, records.file.readline().split()))
        self.stop_ids, self.prefix_ids = listed[specials:][:stops], listed[specials + stops :]
        self._normalizers = [_normalizer(kind, records) for kind in records.kinds(steps.NORMALIZERS) if kind]
        self._pre_tokenizers = [_pre_tokenizer(kind, records) for kind in records.kinds(steps.PRE_TOKENIZERS) if kind]
        self._read_model(records)
        decoders = [_decoder(kind, records) for kind in records.kinds(steps.DECODERS)]
        self._byte_level, self._strips_space = 0 in decoders, bool({2, 6} & set(decoders))
        added = (records.take("I3?") + (records.text(),) for _ in range(records.number("I")))  # noqa: RUF005
        self._added = {content: AddedToken(n, content, *flags) for n, *flags, content in added if content}
        self._specials = {text: n for n in listed[:specials] if (text := self.piece(n).decode(errors="replace"))}
        # Stock's exporter leaves added tokens out of the vocabulary, as Qwen 3's <think>.
        for content, token in self._added.items():
            self._tokens.setdefault(token.id, content)
        self.special_ids = {*listed[:specials], *(token.id for token in self._added.values() if token.special)}
        self.template = "" if records.ended() else records.text("I")
        self.eos = "" if records.ended() else records.text()
        records.file.read(1)
        self.bos = "" if records.ended() else records.text()

    def _read_model(self, records: _Records) -> None:
        if records.number():
            raise UnsupportedError("a tokenizer that is not BPE")
        count, _, maps_bytes, merge_count = records.take("I??I")
        entries = [(records.text(), records.number("I")) for _ in range(count)]
        vocabulary = dict(entries)
        self._tokens: dict[int, str] = {n: token for token, n in entries}
        ranked = sorted(struct.iter_unpack("<III", records.file.read(12 * merge_count)), key=lambda merge: merge[2])
        pairs = ((self._tokens[left], self._tokens[right]) for left, right, _ in ranked)
        merges = [pair for pair in pairs if "".join(pair) in vocabulary]
        self._model = tokenizers.models.BPE(vocabulary, merges, byte_fallback=True)
        if maps_bytes:
            self._pre_tokenizers.append(lambda piece: [_spelled(piece)])

    def encode(self, text: str) -> list[int]:
        """With the prefix ids. Text that spells a special token gives that token, as a rendered chat needs."""
        ids = list(self.prefix_ids)
        for index, part in enumerate(_alternatives(tuple(self._specials)).split(text)):
            ids += [self._specials[part]] if index % 2 else self._encode_with_added(part)
        return ids

    def _encode_with_added(self, text: str) -> Iterator[int]:
        parts = _alternatives(tuple(sorted(self._added, key=len, reverse=True))).split(text)
        tokens = [None, *(self._added[content] for content in parts[1::2]), None]
        for before, part, after in zip(tokens, parts[::2], tokens[1:], strict=False):
            part = part.lstrip(_SPACES) if before and before.rstrip else part
            yield from self._encode_plain(part.rstrip(_SPACES) if after and after.lstrip else part)
            yield from [after.id] if after else []

    def _encode_plain(self, text: str) -> list[int]:
        if not text:
            return []
        for normalize in self._normalizers:
            text = normalize(text)
        pieces = [text]
        for cut in self._pre_tokenizers:
            pieces = [part for piece in pieces if piece for part in cut(piece)]
        return [token.id for piece in pieces for token in self._model.tokenize(piece)]

    def piece(self, token_id: int) -> bytes:
        """The UTF-8 of a token, which may be a part of a character. An id that has no token gives none."""
        token = self._tokens.get(token_id, "")
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        if self._byte_level:
            return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in token)
        return token.replace("▁", " ").encode()

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(ids))

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text in pieces of whole characters, as the ids come."""
        unwanted = " " * self._strips_space
        for text in codecs.iterdecode(map(self.piece, ids), "utf-8", "replace"):
            if shown := text.removeprefix(unwanted):
                yield shown
            unwanted = ""


@functools.lru_cache(maxsize=4)
def _alternatives(texts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")


def _spelled(piece: str) -> str:
    return piece.encode().decode("latin-1").translate(_SPELLING)


def _normalizer(kind: int, records: _Records) -> Normalizer:
    match kind:
        case 1:
            return str
        case 2:
            return records.text().__add__
        case 3:
            old, new = records.text(), records.text()
            return lambda text: text.replace(old, new) if old else text
        case 6:
            table = {records.number("I"): records.text() for _ in range(records.number("I"))}
            return lambda text: _BLANKED.sub(" ", text).translate(table) if table else text
    raise UnsupportedError(f"a tokenizer with a normalizer of kind {kind}")


def _pre_tokenizer(kind: int, records: _Records) -> PreTokenizer:
    match kind:
        case 1:
            step: Any = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=bool(records.number()))
        case 2:
            return re.compile("([0-9])" if records.number() else "(?!)").split
        case 3:
            mark, prefix = records.text(), " " * records.number()
            return lambda piece: [(prefix + piece.removeprefix(prefix)).replace(" ", mark)]
        case 4:
            pattern, (invert, mode) = records.text(), records.take("?B")
            try:
                step = pre_tokenizers.Split(tokenizers.Regex(pattern), _SPLITS.get(mode, "removed"), invert)
            except Exception as error:  # the package raises no narrower class
                raise ValueError(error) from None
        case _:
            raise UnsupportedError(f"a tokenizer with a pre-tokenizer of kind {kind}")
    return lambda piece: (part for part, _ in step.pre_tokenize_str(piece))


def _decoder(kind: int, records: _Records) -> int:
    """Only its kind matters, as the engine decodes a token at a time."""
    for _ in range({2: 1, 3: 1, 5: 2, 6: 1}.get(kind, 0)):
        records.text()
    records.take({2: "B", 3: "B", 6: "II"}.get(kind, ""))
    return kind
