"""How fast a folder's model reads a prompt and then decodes, in our runtime or in stock's engine."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.llm.folder import Folder
from mnnconv.llm.language_model import LanguageModel
from mnnconv.stock.client import Stock

log = logging.getLogger(__name__)

#: From a prompt and a count to the seconds until the first token, and those for that many further ones.
Timer = Callable[[list[int], int], tuple[float, float]]


@dataclass(frozen=True)
class Speed:
    """Tokens a second, as medians. `start` is the seconds for loading and for a first run, which plans."""

    start: float
    prompt: float
    decoding: float


def our_timer(model: LanguageModel) -> Timer:
    def timer(prompt: list[int], count: int) -> tuple[float, float]:
        start = time.perf_counter()
        tokens = model.generate(prompt, 1 + count, stop_ids=(), temperature=0, repetition_penalty=1)
        next(tokens)
        middle = time.perf_counter()
        for _ in tokens:
            pass
        return middle - start, time.perf_counter() - middle

    return timer


def stock_timer(stock: Stock, folder: Folder) -> Timer:
    return partial(stock.language_model, folder.config_path, "time")


def random_prompt(folder: Folder, length: int) -> list[int]:
    return list(np.random.default_rng(0).integers(folder.vocabulary(), size=length).tolist())


def measure(load: Callable[[], Timer], folder: Folder, prompt_tokens: int, new_tokens: int, runs: int) -> Speed:
    """Each run starts from an empty cache, and decodes the likeliest tokens after its prompt."""
    if folder.context and prompt_tokens + new_tokens > folder.context:
        raise UsageError(f"{prompt_tokens} and {new_tokens} tokens do not fit the model's context of {folder.context}")
    log.info("Loading the model")
    prompt, began = random_prompt(folder, prompt_tokens), time.perf_counter()
    timer = load()
    timer(prompt, 1)
    start, times = time.perf_counter() - began, []
    for run in range(runs):
        log.info("Timing run %d of %d", run + 1, runs)
        times.append(timer(prompt, new_tokens))
    reading, decoding = map(statistics.median, zip(*times, strict=True))
    return Speed(start, prompt_tokens / reading, new_tokens / decoding)
