"""Which weights need more bits than were asked for, and which bits fit a size best.

Small errors add up as independent noise. So the noise that each tensor's rounding makes at the outputs is measured
once, each further bit is taken to quarter it, and bits go where they remove the most noise for their bytes.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from mnnconv import progress
from mnnconv.quantize.severity import SEVERE_ERROR
from mnnconv.quantize.weight_formats import FLOAT16, Format, Weights

Key = TypeVar("Key")


class Budget(NamedTuple):
    """While the error at the outputs is above `error`, the weights may grow by `growth`, a share of the size asked for.

    For each byte, a step must remove `min_yield` times as much of the noise as widening every tensor alike would.
    """

    error: float
    growth: float
    min_yield: float


#: Widening every layer alike is not what was asked for, so it is done only to avoid a severe loss. Before that, bits
#: go only to the layers that are more sensitive than the rest.
DEFAULT_BUDGETS = (
    Budget(0.01, 0.05, 4),
    Budget(0.02, 0.10, 2),
    Budget(0.10, 0.25, 2),
    Budget(0.9 * SEVERE_ERROR, 1.0, 0.2),
)
# The relative error of rounding to float16: a step of 2^-11 to 2^-10, over the root of 12.
_FLOAT16_ERROR = 2e-4

Formats = dict[Weights, Format]


def stored_bytes(formats: Formats) -> int:
    return sum(weights.stored_bytes(format) for weights, format in formats.items())


def noise_of_each(
    errors: Mapping[Weights, float], measure: Callable[[Sequence[Weights]], float], runs: int
) -> dict[Weights, float]:
    """The squared error at the outputs that each tensor causes, from about `runs` calls of `measure` on groups.

    If there are more tensors than runs, the noisiest group is halved again and again. Within a group, the noise is
    shared by the squares of `errors`, the relative errors of the weights themselves.
    """
    # Tensors of one size tend to have one role, and they cost the same to widen.
    ordered = sorted(errors, key=lambda weights: weights.size)
    count = len(ordered) if len(ordered) <= runs else runs // 2
    groups = [ordered[i * len(ordered) // count : (i + 1) * len(ordered) // count] for i in range(count)]
    measured: list[tuple[float, list[Weights]]] = []
    report, doing = progress.reporter(), "Looking for sensitive layers"
    for group in groups:
        report(doing, len(measured), min(runs, len(ordered)))
        measured.append((measure(group), group))
    for done in range(count, runs - 1, 2):
        divisible = [entry for entry in measured if len(entry[1]) > 1]
        if not divisible:
            break
        report(doing, done, runs)
        # Knowing more pays most where a group is both noisy and costly to widen as a whole.
        entry = max(divisible, key=lambda entry: entry[0] * sum(weights.size for weights in entry[1]))
        measured.remove(entry)
        group, middle = entry[1], len(entry[1]) // 2
        measured += [(measure(half), half) for half in (group[:middle], group[middle:])]
    noise: dict[Weights, float] = {}
    for total, group in measured:
        squares = sum(errors[weights] ** 2 for weights in group) or 1.0
        noise |= {weights: total * errors[weights] ** 2 / squares for weights in group}
    return noise


class Choice(NamedTuple):
    """One way to store a tensor, with its bytes and the noise that it makes at the outputs."""

    format: Format
    size: int
    noise: float


def fit_to_size(choices: Mapping[Key, Sequence[Choice]], limit: int, min_yield: float) -> dict[Key, Format]:
    """Each tensor starts with its first choice. The best steps to larger ones are taken while they fit `limit` bytes.

    A step that adds 1% to the size must remove `min_yield` percent of the noise.
    """
    chosen = {key: options[0] for key, options in choices.items()}
    while True:
        size, noise = sum(old.size for old in chosen.values()), sum(old.noise for old in chosen.values())
        steps = [
            ((old.noise - new.noise) / (new.size - old.size), key, new)
            for key, old in chosen.items()
            for new in choices[key]
            if 0 < new.size - old.size <= limit - size
        ]
        best = max(steps, key=lambda step: step[0], default=None)
        if best is None or best[0] <= min_yield * noise / size:
            return {key: choice.format for key, choice in chosen.items()}
        chosen[best[1]] = best[2]


@dataclass(frozen=True)
class Allocator:
    """`noise` and `errors` are those of the `asked` formats. Only the tensors in `noise` can be widened."""

    asked: Formats
    noise: Mapping[Weights, float]
    errors: Mapping[Weights, float]

    def widened(self, formats: Formats, error: float | None, budgets: Sequence[Budget]) -> Formats:
        """`formats` with the further bits that `budgets` allow. `error` is theirs at the outputs, if it is known."""
        formats = dict(formats)
        asked_bytes = stored_bytes(self.asked)
        added_bytes = stored_bytes(formats) - asked_bytes
        remaining = sum(self._noise(weights, formats[weights]) for weights in self.noise)
        correction = error**2 / remaining if error is not None and remaining else 1.0
        tensors, even_yield = list(self.noise), self._even_yield()
        steps = [step for i, weights in enumerate(tensors) for step in self._steps(i, weights, formats[weights])]
        heapq.heapify(steps)
        while steps:
            _, i, old_bits, new_bits = heapq.heappop(steps)
            weights = tensors[i]
            old, new = formats[weights], replace(formats[weights], bits=new_bits)
            predicted = math.sqrt(max(correction * remaining, 0))
            cost = weights.stored_bytes(new) - weights.stored_bytes(old)
            gain = self._noise(weights, old) - self._noise(weights, new)
            allowed = any(
                predicted > budget.error
                and added_bytes + cost <= budget.growth * asked_bytes
                and gain >= budget.min_yield * even_yield * cost * remaining
                for budget in budgets
            )
            if allowed and old.bits == old_bits:
                formats[weights], added_bytes, remaining = new, added_bytes + cost, remaining - gain
                for step in self._steps(i, weights, new):
                    heapq.heappush(steps, step)
        return formats

    def within(self, size: int, *, narrower: bool) -> Formats:
        """The formats with the least noise whose weights take `size` bytes at most, or else the smallest ones.

        Only if `narrower` may they have fewer bits than were asked for.
        """
        choices = {}
        for weights, asked in self.asked.items():
            widths = weights.widths() if weights in self.noise else [asked.bits]
            formats = [replace(asked, bits=bits) for bits in widths if narrower or bits >= asked.bits]
            options = [Choice(each, weights.stored_bytes(each), self._noise(weights, each)) for each in formats]
            choices[weights] = sorted(options, key=lambda option: (option.size, option.noise))
        return fit_to_size(choices, size, 0)

    def _even_yield(self) -> float:
        """The share of the noise that each byte removes when every tensor gets its next width."""
        gain = cost = 0.0
        for weights in self.noise:
            old = self.asked[weights]
            new = replace(old, bits=next(bits for bits in weights.widths() if bits > old.bits))
            gain += self._noise(weights, old) - self._noise(weights, new)
            cost += weights.stored_bytes(new) - weights.stored_bytes(old)
        return gain / (sum(self.noise.values()) or 1) / max(cost, 1)

    def _steps(self, index: int, weights: Weights, old: Format) -> list[tuple[float, int, int, int]]:
        """Each wider format that removes noise, as a heap's entry: the most noise for each byte comes first."""
        steps = []
        for new in (replace(old, bits=bits) for bits in weights.widths() if bits > old.bits):
            gain = self._noise(weights, old) - self._noise(weights, new)
            cost = max(weights.stored_bytes(new) - weights.stored_bytes(old), 1)
            if gain > 0:
                steps.append((-gain / cost, index, old.bits, new.bits))
        return steps

    def _noise(self, weights: Weights, format: Format) -> float:
        asked = self.asked[weights].bits
        if format.bits == weights.source_bits or weights not in self.noise:
            return 0.0
        if format.bits == FLOAT16 != asked:
            return self.noise[weights] * min(_FLOAT16_ERROR / self.errors[weights], 1) ** 2
        return self.noise[weights] * ((2**asked - 1) / (2**format.bits - 1)) ** 2
