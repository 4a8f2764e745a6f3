"""Choosing the next token from the logits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

from mnnconv.errors import InvalidModelError, UsageError

_OTHER_SPELLINGS = {"topK": "top_k", "topP": "top_p", "minP": "min_p", "penalty": "repetition_penalty"}
# Stock's further samplers, each with the value at which it does nothing.
_OTHER_SAMPLERS: dict[str, object] = {
    **dict.fromkeys(["tfs_z", "tfsZ", "typical", "ngram_factor"], 1),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "penalty_window"], 0),
    "logit_bias": {},
    "banned_tokens": [],
}


def unapplied_keys(config: Mapping[str, Any]) -> list[str]:
    return [key for key, neutral in _OTHER_SAMPLERS.items() if config.get(key, neutral) != neutral]


class SamplingOptions(TypedDict, total=False):
    """None leaves an option as the folder has it."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None


@dataclass(frozen=True)
class Sampling:
    """The steps are taken in this order, as in transformers. Each default leaves its step out."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        rules = [
            ("repetition_penalty", Real, "a number above 0", lambda x: 0 < x < math.inf),
            ("temperature", Real, "a number of 0 or more", lambda x: 0 <= x < math.inf),
            ("top_k", Integral, "a whole number of 0 or more", lambda x: x >= 0),
            ("top_p", Real, "above 0 and at most 1", lambda x: 0 < x <= 1),
            ("min_p", Real, "from 0 to 1", lambda x: 0 <= x <= 1),
            ("seed", Integral | None, "a whole number of 0 or more", lambda x: x is None or x >= 0),
        ]
        for name, kind, expected, holds in rules:
            if not isinstance(value := getattr(self, name), kind) or not holds(value):
                raise UsageError(f"{name} must be {expected}, not {value!r}")

    @staticmethod
    def of(config: Mapping[str, Any], options: Mapping[str, Any]) -> Sampling:
        """`options`, and for the others what a folder's `config` says."""
        stated = {name: config[key] for key, name in _OTHER_SPELLINGS.items() if key in config}
        stated |= {field.name: config[field.name] for field in fields(Sampling) if field.name in config}
        if "greedy" in (config.get("sampler_type"), *config.get("mixed_samplers", ())):
            stated["temperature"] = 0
        return Sampling(**stated | {name: value for name, value in options.items() if value is not None})

    def choose(self, logits: np.ndarray, earlier: Sequence[int], random: np.random.Generator) -> int:
        """It may change `logits`."""
        if self.repetition_penalty != 1:
            ids = np.asarray(earlier)
            seen = logits[ids]
            logits[ids] = np.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise InvalidModelError("the model's logits are not finite")
        if not self.temperature:
            return best
        candidates, weights = self.candidates(logits)
        totals = weights.cumsum()
        return int(candidates[totals.searchsorted(random.random() * totals[-1], "right")])

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids that may be chosen, and weights in proportion to their chances."""
        limited = 0 < self.top_k < len(logits)
        ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k]) if limited else None
        scores = (logits if ids is None else logits[ids]).astype(np.float64)
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / self.temperature)
        # Weights below this add up to less than what top_p drops, so they need no sorting.
        total = weights.sum()
        kept = np.flatnonzero(weights >= max(self.min_p, (1 - self.top_p) * total / len(weights)))
        if self.top_p < 1:
            kept = kept[np.argsort(-weights[kept], kind="stable")]
            kept = kept[: weights[kept].cumsum().searchsorted(self.top_p * total) + 1]
        return kept if ids is None else ids[kept], weights[kept]
