"""The tokens that a model is calibrated on: those of a given text, and those that it writes itself."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.errors import InvalidModelError
from mnnconv.llm.quantization import generation, prompts
from mnnconv.llm.source import Source
from mnnconv.llm.template import Rejected
from mnnconv.llm.weights import Model

log = logging.getLogger(__name__)

# The moments of a layer's inputs settle with about this many tokens for each input.
_TOKENS_FOR_AN_INPUT, _LEAST_TOKENS, _MOST_TOKENS = 8, 512, 12288
_MAX_LENGTH, _MIN_SEQUENCES = 256, 16
_BATCH_TOKENS = 2048
# The first tokens of a text behave unlike all others, so there are further short excerpts, this many for each sequence.
_EXCERPTS, _EXCERPT_LENGTH = 2, 8
# Of a long text, only pieces of this many characters for each token wanted are tokenized.
_CHARACTERS_FOR_A_TOKEN = 16


class Calibration:
    """There are `tokens` in all. Where `text` has too few, `unwritten` are left for the model to write."""

    def __init__(self, source: Source, model: Model, text: str | None) -> None:
        self._source, self._model = source, model
        architecture = model.architecture
        widest = max(architecture.hidden, architecture.intermediate)
        wanted = min(max(_TOKENS_FOR_AN_INPUT * widest, _LEAST_TOKENS), _MOST_TOKENS)
        longest = min(_MAX_LENGTH, wanted // _MIN_SEQUENCES, max(architecture.context, 2 * _EXCERPT_LENGTH))
        self._length = longest // 2 * 2
        self._count = wanted // self._length
        self._given = self._from_text(text) if text else []
        self.tokens = self._count * (self._length + _EXCERPTS * _EXCERPT_LENGTH)
        self.unwritten = (self._count - len(self._given)) * self._length
        if text and self.unwritten:
            log.warning("the calibration text is short, so the model writes %d more tokens itself", self.unwritten)

    def sequences(self, threads: int, wrote: Callable[[int], None]) -> np.ndarray:
        """Ids [sequences, length]. `wrote` is told each number of further tokens.

        A written sequence is two passages, as many short ones are written faster and vary more.
        """
        if not self.unwritten:
            return np.array(self._given)
        length, columns = self._length // 2, []
        shape = self.unwritten // length, length
        for column in generation.write(self._model, self._prompts(length // 2), self._source.stop_ids, shape, threads):
            columns.append(column)
            wrote(len(column))
        return np.array([*self._given, *np.stack(columns, 1).reshape(-1, self._length)])

    def batches(self, sequences: np.ndarray) -> list[np.ndarray]:
        """`sequences` and excerpts from them, in batches of a size that bounds the memory."""
        prefix, random = self._source.prefix_ids, np.random.default_rng(0)
        starts = random.integers(sequences.size - _EXCERPT_LENGTH, size=_EXCERPTS * self._count)
        excerpts = [[*prefix, *sequences.flat[start : start + _EXCERPT_LENGTH]][:_EXCERPT_LENGTH] for start in starts]
        # Whatever the text is, the model will be given chats.
        excerpts[0] = np.resize(self._request(prompts.REQUESTS[0]), _EXCERPT_LENGTH).tolist()
        return [*np.array_split(sequences, math.ceil(sequences.size / _BATCH_TOKENS)), np.array(excerpts)]

    def _from_text(self, text: str) -> list[list[int]]:
        """They are spread over the whole text. A last short one is filled by repeating it."""
        prefix, size = self._source.prefix_ids, _CHARACTERS_FOR_A_TOKEN * self._length
        pieces = [text[start : start + size] for start in spread(range(0, len(text), size), self._count)]
        ids, room = self._encode("".join(pieces)), self._length - len(prefix)
        starts = spread(range(0, len(ids), room), self._count) if ids else []
        return [[*prefix, *np.resize(ids[start : start + room], room).tolist()] for start in starts]

    def _prompts(self, longest: int) -> list[list[int]]:
        """In a mixed order. One that is too long loses its middle."""
        encoded = [*map(self._request, prompts.REQUESTS), *map(self._plain, prompts.OPENINGS)]
        shuffled = [ids for index in np.random.default_rng(0).permutation(len(encoded)) if (ids := encoded[index])]
        return [ids if len(ids) <= longest else [ids[0], *ids[1 - longest :]] for ids in shuffled]

    def _request(self, text: str) -> list[int]:
        if template := self._source.template:
            with suppress(Rejected, InvalidModelError):  # it wants another kind of conversation
                return self._encode(template.render([{"role": "user", "content": text}]))
        return self._plain(f"{text}\n")

    def _plain(self, text: str) -> list[int]:
        return [*self._source.prefix_ids, *self._encode(text)]

    def _encode(self, text: str) -> list[int]:
        """Added tokens may lie beyond the model's."""
        ids = self._source.tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in ids if token < self._model.architecture.vocabulary]
