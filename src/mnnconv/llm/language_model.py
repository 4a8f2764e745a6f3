"""Generating text with a folder's model."""

from __future__ import annotations

import logging
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Unpack

import numpy as np

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.files import PathLike
from mnnconv.llm.extra import require_extra
from mnnconv.llm.sampling import Sampling, SamplingOptions, unapplied_keys
from mnnconv.runtime.cpu.machine import usable_cores
from mnnconv.runtime.options import Activations, SessionOptions

if TYPE_CHECKING:
    from mnnconv.llm.template import ChatTemplate, Messages

log = logging.getLogger(__name__)

# As in stock's engine.
DEFAULT_THREADS, DEFAULT_MAX_TOKENS = 4, 512


class LanguageModel:
    """Runs a folder that `mnnconv llm export` or stock's exporter wrote. Threads may share one; they take turns.

    `threads` is by default the number of cores, up to 4. `activations` is "int8", which multiplies packed weights as
    integers, or "float", which expands them. By default it is "int8" if the folder's `memory` is "low".
    """

    def __init__(self, folder: PathLike, threads: int | None = None, *, activations: Activations | None = None) -> None:
        require_extra()
        from mnnconv.llm.folder import Folder
        from mnnconv.llm.runner import Runner

        self._folder = Folder(folder)
        activations = activations or ("int8" if self._folder.config.get("memory", "low") == "low" else "float")
        options = SessionOptions(threads=default_threads() if threads is None else threads, activations=activations)
        #: The most tokens in a prompt and its answer, if the folder says.
        self.context = self._folder.context
        self._tokenizer = self._folder.tokenizer
        self._runner = Runner(self._folder, options)
        if keys := unapplied_keys(self._folder.config):
            log.warning("only stock's engine applies %s in %s", ", ".join(keys), self._folder.config_path)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, after those that the tokenizer puts before every text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"the text is not valid Unicode at {text[error.start]!a}") from None
        return self._tokenizer.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, with its special tokens."""
        return self._tokenizer.decode(ids)

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int | None = None,
        *,
        stop_ids: Collection[int] | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Iterator[int]:
        """The tokens that follow `ids`, starting from an empty cache.

        They end after `max_tokens`, or with one of `stop_ids`, which by default are the folder's.
        """
        stops = self._tokenizer.stop_ids if stop_ids is None else stop_ids
        tokens = self._continuation(self._prompt(ids), self._limit(max_tokens), self._sampling(sampling), stops)
        self._runner.clear()
        return tokens

    def chat(
        self, messages: Messages, max_tokens: int | None = None, **sampling: Unpack[SamplingOptions]
    ) -> Iterator[str]:
        """The answer to `messages`, each with a `role` and a `content`, in pieces of whole characters.

        What the conversation shares with the last one is not computed again.
        """
        if not _are_messages(messages):
            raise UsageError('messages must be a list of one or more such as {"role": "user", "content": "Hello"}')
        ids, prefix = self.encode(self._template.render(messages)), self._tokenizer.prefix_ids
        if tuple(ids[len(prefix) :][: len(prefix)]) == prefix:  # the template has printed them too
            ids = ids[len(prefix) :]
        limit, stops = self._limit(max_tokens), self._tokenizer.stop_ids
        tokens = self._continuation(self._prompt(ids), limit, self._sampling(sampling), stops)
        return self._tokenizer.stream(_shown(tokens, stops, self._tokenizer.special_ids, limit))

    def _continuation(self, tokens: list[int], count: int, sampling: Sampling, stops: Collection[int]) -> Iterator[int]:
        random = np.random.default_rng(sampling.seed)
        for _ in range(count):
            if self.context and len(tokens) > self.context:
                raise UsageError(f"the text has reached the end of the model's context of {self.context} tokens")
            tokens.append(token := sampling.choose(self._runner.logits(tokens), tokens, random))
            yield token
            if token in stops:
                return

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise UsageError("ids must be one list of integers; `encode` makes that of a text") from None
        if not tokens:
            raise UsageError("the prompt has no tokens")
        if not 0 <= min(tokens) <= max(tokens) < self._runner.vocabulary:
            raise UsageError(f"token ids must be from 0 to {self._runner.vocabulary - 1}")
        if self.context and len(tokens) > self.context:
            raise UsageError(f"the prompt has {len(tokens)} tokens, and the model's context holds {self.context}")
        return tokens

    def _limit(self, max_tokens: int | None) -> int:
        limit = self._folder.config.get("max_new_tokens", DEFAULT_MAX_TOKENS) if max_tokens is None else max_tokens
        if not isinstance(limit, Integral) or int(limit) < 0:
            raise UsageError(f"max_tokens must be a whole number of 0 or more, not {limit!r}")
        return int(limit)

    def _sampling(self, options: SamplingOptions) -> Sampling:
        return Sampling.of(self._folder.config, options)

    @cached_property
    def _template(self) -> ChatTemplate:
        if not (template := self._folder.template()):
            raise UnsupportedError(f"a chat with {self._folder.path}, which has no chat template")
        return template


def default_threads() -> int:
    return min(DEFAULT_THREADS, usable_cores())


def _are_messages(messages: object) -> bool:
    if not isinstance(messages, Sequence) or not messages:
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in messages)


def _shown(tokens: Iterator[int], stops: Collection[int], hidden: Collection[int], limit: int) -> Iterator[int]:
    for token in tokens:
        if token in stops:
            return
        if token not in hidden:
            yield token
    log.warning("the answer was cut off after %d tokens", limit)
