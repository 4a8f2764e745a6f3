"""The steps of a `tokenizer.json` as steps of stock's tokenizer that do the same, each as the bytes of its record."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.llm.mtok.nfc import nfc_replacements

Step = Mapping[str, Any]

NORMALIZERS, PRE_TOKENIZERS, DECODERS = 4, 6, 7
ISOLATE, REMOVE, JOIN_PREVIOUS = 0, 1, 2
# Stock's matcher takes \p{Lu} for any letter, \d for any number, a lazy repeat for a greedy one, and a character that
# is not ASCII for its whole category. It has no anchors, and only one kind of lookaround.
_UNDERSTOOD = r"\\p\{[LNMPS]\}|\\[sSrntfv]|\\[^\w\s]|\(\?(?:i?:|!)|\[\^"
_MISREAD = r"\\[pP]\{\w*\}|\\.|[$^]|\(\?.|[*+?}][?+]|[^\x00-\x7f]"
_PATTERN_PARTS = re.compile(f"{_UNDERSTOOD}|({_MISREAD})")


def text(content: str) -> bytes:
    data = content.encode()
    if len(data) > 0xFFFF:
        raise UnsupportedError(f"a token or a pattern of {len(data):,} bytes")
    return struct.pack("<H", len(data)) + data


def sequence(kind: int, steps: Sequence[bytes]) -> bytes:
    return struct.pack("<BI", kind, len(steps)) + b"".join(steps)


def prepend(content: str) -> bytes:
    return b"\2" + text(content)


def replace(old: str, new: str) -> bytes:
    return b"\3" + text(old) + text(new)


def metaspace(replacement: str, *, prefix: bool) -> bytes:
    """With `prefix`, a piece gets a space in front unless it has one. Then its spaces become `replacement`."""
    return b"\3" + text(replacement) + bytes([prefix])


def split(pattern: str, mode: int = ISOLATE, *, invert: bool = False) -> bytes:
    """A pattern that is not ASCII goes to C++'s regex, which has anchors and lookahead but no \\p."""
    return b"\4" + text(pattern) + bytes([invert, mode])


def escaped(literal: str) -> str:
    return re.sub(r"[\\^$.*+?()[\]{}|-]", r"\\\g<0>", literal)


def flattened(step: Step | None) -> Iterator[Step]:
    if step and step["type"] == "Sequence":
        for member in next(members for members in step.values() if isinstance(members, list)):
            yield from flattened(member)
    elif step:
        yield step


def normalizer(step: Step) -> list[bytes]:
    match step:
        case {"type": "Prepend", "prepend": content}:
            return [prepend(content)]
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return [replace(old, new)]
        case {"type": "NFC"}:  # stock's own stand-in composes nothing, and blanks joiners and control characters
            return [replace(old, new) for old, new in nfc_replacements()]
    raise _lacking("normalizer", step)


def pre_tokenizer(step: Step) -> list[bytes]:
    """A Metaspace that prepends to the first piece alone is left to `markers`, apart from its other work."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": prefix, "use_regex": use_regex}:
            return [metaspace(" ", prefix=True)] * prefix + [bytes([1, use_regex])]
        case {"type": "Digits", "individual_digits": individual}:  # stock's own step knows only ASCII digits
            return [split(r"\p{N}" if individual else r"\p{N}+")]
        case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": splits}:
            prefixed = [metaspace(" ", prefix=True)] * (scheme == "always")
            return [*prefixed, *[split(" [^ ]*")] * splits, metaspace(mark, prefix=False)]
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}:
            return [split("[^ ]* ")]
        case {"type": "Split", "pattern": pattern, "behavior": "Isolated" | "Removed" as mode, "invert": invert}:
            regex = pattern["Regex"] if "Regex" in pattern else escaped(pattern["String"])
            _check_pattern(regex)
            return [split(regex, REMOVE if mode == "Removed" else ISOLATE, invert=invert)]
    raise _lacking("pre-tokenizer", step)


def decoder(step: Step) -> list[bytes]:
    match step:
        case {"type": "ByteLevel"}:
            return [b"\0"]
        case {"type": "ByteFallback"}:
            return [b"\1"]
        case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
            return [b"\2" + text("▁") + bytes([scheme != "never"])]
        case {"type": "Fuse"}:
            return [b"\4"]
        case {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}:  # the only one that streaming applies
            return [b"\5" + text("▁") + text(" ")]
        case {"type": "Strip", "content": content, "start": start, "stop": stop}:
            return [b"\6" + text(content) + struct.pack("<II", start, stop)]
    raise _lacking("decoder", step)


def _check_pattern(pattern: str) -> None:
    if misread := next(filter(None, _PATTERN_PARTS.findall(pattern)), None):
        raise UnsupportedError(f"{misread} in the tokenizer's Split pattern, which stock MNN would misread")


def _lacking(stage: str, step: Step) -> UnsupportedError:
    settings = "".join(f", {key} {value!r}" for key, value in step.items() if key != "type" and len(repr(value)) < 40)
    return UnsupportedError(f"the tokenizer's {stage} {step['type']}{settings}")
