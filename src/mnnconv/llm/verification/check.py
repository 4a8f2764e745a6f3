"""The checks of `mnnconv llm verify`."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import CheckError, UsageError
from mnnconv.llm import probes, reference
from mnnconv.llm.architecture import Architecture
from mnnconv.llm.folder import Folder
from mnnconv.llm.source import Source
from mnnconv.llm.text_files import engine_prefix
from mnnconv.llm.verification.divergence import Divergence
from mnnconv.llm.verification.engines import Engine, OwnEngine, StockEngine
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

log = logging.getLogger(__name__)

#: The tokens of one pass.
LENGTH = 512
_CACHED_LENGTH, _CACHED_STEPS = 24, 2
_STOCK_TIMEOUT = 3600  # emulated cores are slow


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class EngineReport:
    """A figure is None if the engine gave logits that are not numbers."""

    engine: str
    tokens: int
    kl: float | None
    top1: float
    perplexity: float | None
    float_perplexity: float | None
    checks: tuple[Finding, ...]


@dataclass(frozen=True)
class Report:
    bits_per_weight: float
    engines: tuple[EngineReport, ...]

    @property
    def failures(self) -> list[str]:
        failed = ((run.engine, check) for run in self.engines for check in run.checks if not check.passed)
        return [f"{check.name} in {engine}: {check.detail}" for engine, check in failed]


@dataclass(frozen=True)
class CheckSettings:
    #: By default, `probes.prose`.
    text: str | None = None
    tokens: int = LENGTH
    max_kl: float | None = None
    stock: StockSettings | None = None
    threads: int = 1


def verify(folder: Folder, source: Source, settings: CheckSettings) -> Report:
    architecture, sequences = source.model.architecture, _sequences(source, settings)
    if folder.vocabulary() < architecture.vocabulary:
        raise CheckError(f"the folder has {folder.vocabulary():,} tokens and the source {architecture.vocabulary:,}")
    with ExitStack() as stack:
        engines: list[Engine] = [OwnEngine(folder)]
        if settings.stock:
            engines.append(StockEngine(folder, stack.enter_context(Stock(settings.stock, timeout=_STOCK_TIMEOUT))))
        meters = _compare(source, engines, sequences, settings.threads)
        limit = meters[0].limit(folder.matrix_bits())
        reports = []
        for engine, meter in zip(engines, meters, strict=True):
            log.info("checking the cache, the tokenizer and the template in %s", engine.name)
            checks = (
                _within("predictions", meter.kl, limit if settings.max_kl is None else settings.max_kl),
                _cached_decoding(engine, architecture, sequences[0], limit * engine.cache_share),
                _token_ids(engine, source),
                _chats(engine, source),
                _stop_tokens(folder.tokenizer.stop_ids, source),
            )
            kl, perplexity, of_float = map(_finite, (meter.kl, meter.perplexity, meter.float_perplexity))
            reports.append(EngineReport(engine.name, meter.count, kl, meter.top1, perplexity, of_float, checks))
    return Report(8 * folder.weight_bytes() / architecture.weight_count, tuple(reports))


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


def _sequences(source: Source, settings: CheckSettings) -> list[np.ndarray]:
    ids = source.tokenizer.encode(probes.prose() if settings.text is None else settings.text, add_special_tokens=False)
    tokens, room = ids.ids[: settings.tokens], min(LENGTH, max(source.model.architecture.context, 8))
    room -= len(source.prefix_ids)
    pieces = (tokens[start : start + room] for start in range(0, len(tokens), room))
    if not (sequences := [np.array([*source.prefix_ids, *piece]) for piece in pieces if len(piece) > _CACHED_STEPS]):
        raise UsageError(f"the text to compare on needs more than {_CACHED_STEPS} tokens")
    return sequences


def _compare(source: Source, engines: Sequence[Engine], sequences: list[np.ndarray], threads: int) -> list[Divergence]:
    meters = [Divergence() for _ in engines]
    for number, ids in enumerate(sequences, 1):
        log.info("running the float model on passage %d of %d", number, len(sequences))
        expected = reference.logits(source.model, ids[None], threads)[0]
        for engine, meter in zip(engines, meters, strict=True):
            log.info("running the exported model in %s", engine.name)
            actual = engine.logits(ids)
            if actual.shape != expected.shape:
                raise CheckError(f"the folder has {actual.shape[1]:,} tokens and the source {expected.shape[1]:,}")
            meter.add(expected, actual, ids[1:])
            del actual
    return meters


def _within(name: str, kl: float, limit: float) -> Finding:
    figure = f"KL divergence {kl:.3g}" if math.isfinite(kl) else "logits that are not numbers"
    return Finding(name, kl <= limit, f"{figure}; the limit is {limit:.3g}")


def _cached_decoding(engine: Engine, architecture: Architecture, ids: np.ndarray, limit: float) -> Finding:
    """It goes beyond a sliding window if the text does, and does not cross to LongRoPE's other frequencies."""
    window = architecture.window or 0
    length = min(len(ids), _CACHED_LENGTH + (window if window < len(ids) else 0))
    if length - _CACHED_STEPS <= (long_from := architecture.layers[0].rope.long_from) < length:
        length = long_from
    meter, last = Divergence(), slice(-_CACHED_STEPS, None)
    meter.add(engine.logits(ids[:length])[last], engine.logits(ids[:length], _CACHED_STEPS)[last], ids[last])
    return _within("cached decoding", meter.kl, limit)


def _texts(source: Source) -> Iterator[str]:
    yield from probes.AWKWARD_TEXTS
    added = [token.content for _, token in sorted(source.tokenizer.get_added_tokens_decoder().items())]
    for token in dict.fromkeys([*added[:6], *added[-6:]]):
        yield f"{token}a {token} b{token}\n\nc{token}{token}"


def _token_ids(engine: Engine, source: Source) -> Finding:
    texts, prefixes = list(_texts(source)), {source.prefix_ids, engine_prefix(source)}
    for text in texts:
        expected, actual = source.tokenizer.encode(text, add_special_tokens=False).ids, list(engine.encode(text))
        if actual not in ([*prefix, *expected] for prefix in prefixes):
            return Finding("token ids", False, _difference(text, [*engine_prefix(source), *expected], actual))
    return Finding("token ids", True, f"the source's, on {len(texts)} texts")


def _chats(engine: Engine, source: Source) -> Finding:
    """By their ids, as the engine's prefix takes the place of a template's first token."""
    chats = probes.renderings(source.template)
    for messages, text in chats:
        expected = source.tokenizer.encode(text, add_special_tokens=False).ids
        if (actual := list(engine.encode(rendered := engine.render(messages)))) != expected:
            return Finding("chat template", False, _difference(rendered, expected, actual))
    detail = f"the source's ids, on {len(chats)} conversations" if source.template else "the source has none"
    return Finding("chat template", True, detail)


def _difference(text: str, expected: list[int], actual: list[int]) -> str:
    first = next(i for i, pair in enumerate(zip([*expected, -1], [*actual, -2], strict=False)) if pair[0] != pair[1])
    return f"{text[:60]!r} has {actual[first:][:4]} from token {first} on, and the source {expected[first:][:4]}"


def _stop_tokens(found: Sequence[int], source: Source) -> Finding:
    missing = [n for n in source.stop_ids if n not in found]
    names = ", ".join(source.tokenizer.id_to_token(n) or str(n) for n in missing or found)
    return Finding("stop tokens", not missing, f"it would not stop at {names}" if missing else names or "none")
