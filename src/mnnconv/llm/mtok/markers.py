"""Two settings that stock's tokenizer lacks, built from the steps that it has. Both put markers in the text."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from mnnconv.errors import UnsupportedError
from mnnconv.llm.mtok import steps
from mnnconv.llm.mtok.pipeline import Pipeline

# Noncharacters, and a plane of Unicode that has no characters.
_START, _BOUNDARY, _STRIPS_LEFT, _STRIPS_RIGHT = "\ufdd0\ufdd1\ufdd2\ufdd4"
_FIRST_STAND_IN = 0xD0000
_SPACES = "[ \t\n\r\f\v]*"
_MAX_DEPTH = 31


def prefix_only_at_start(pipeline: Pipeline, space_mark: str) -> None:
    """Metaspace's `prepend_scheme` "first": a space goes before the text, but not after each added token.

    Stock treats all the parts between added tokens alike. So it is told of none, and sees the whole text. There each
    added token is replaced by a character that has its id, between boundaries at which the text is then cut.
    """
    marked = []
    for index, token in enumerate(sorted(pipeline.added, key=lambda token: -len(token.content))):
        stand_in = chr(_FIRST_STAND_IN + index)
        before, after = _STRIPS_LEFT if token.lstrip else _BOUNDARY, _STRIPS_RIGHT if token.rstrip else _BOUNDARY
        marked.append(steps.replace(token.content, before + stand_in + after))
        pipeline.vocabulary[stand_in] = token.id
        pipeline.decoded_as.append(token.content)
    no_prefix = [steps.replace(_START + first, first) for first in (" ", space_mark, _BOUNDARY, _STRIPS_LEFT)]
    pipeline.normalizers = [*marked, *pipeline.normalizers, steps.prepend(_START), *no_prefix]
    pipeline.normalizers.append(steps.replace(_START, " "))
    boundaries = f"{_BOUNDARY}|{_SPACES}{_STRIPS_LEFT}|{_STRIPS_RIGHT}{_SPACES}"
    pipeline.pre_tokenizers.insert(0, steps.split(boundaries, steps.REMOVE))
    pipeline.added, pipeline.boundary = [], _BOUNDARY


def whole_words(pipeline: Pipeline, words: Collection[str]) -> None:
    """Byte-level BPE's `ignore_merges`: a piece that is one of `words` is that token, though no merges lead to it.

    Each piece gets a marker in front, and loses it again unless it is such a word. Merges of the first rank then join
    the marker to the letters one by one. A word that begins with another must not pass through that one's id, so each
    depth of such nesting has its own marker. They are control characters, which the byte mapping has removed.
    """
    depths = {word: sum(word[:end] in words for end in range(1, len(word))) for word in sorted(words)}
    if max(depths.values()) >= _MAX_DEPTH:
        raise UnsupportedError("a tokenizer with ignore_merges, most of whose tokens no merges lead to")
    spare_ids = itertools.count(max(pipeline.vocabulary.values()) + 1)
    merges: dict[tuple[str, str], None] = {}
    for depth in sorted(set(depths.values())):
        marker, chosen = chr(1 + depth), [word for word in depths if depths[word] == depth]
        choices = "|".join(map(steps.escaped, chosen))
        unwanted = f"^{marker}(?!(?:{choices}|{_START})$)"  # `_START` keeps the pattern from being ASCII
        pipeline.pre_tokenizers += [steps.metaspace(marker, prefix=True), steps.split(unwanted, steps.REMOVE)]
        for word in chosen:
            for end, letter in enumerate(word):
                if (begun := marker + word[:end]) not in pipeline.vocabulary:
                    pipeline.vocabulary[begun] = next(spare_ids)
                merges[begun, letter] = None
            pipeline.vocabulary[marker + word] = pipeline.vocabulary[word]
    pipeline.merges = [*merges, *pipeline.merges]
