"""The search for the widths that a model can bear: measure the loss, rank the layers, add bits, measure again."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.ir import Graph, constant
from mnnconv.quantize.bit_allocation import DEFAULT_BUDGETS, Allocator, Budget, Formats, noise_of_each, stored_bytes
from mnnconv.quantize.compression_data import SEARCH_WORK
from mnnconv.quantize.inference import counted
from mnnconv.quantize.loss_probe import Loss, LossProbe
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.settings import Compression
from mnnconv.quantize.severity import SEVERE_ERROR
from mnnconv.quantize.weight_formats import Stored, Weights, with_weights

log = logging.getLogger(__name__)

#: The bytes of the file that a graph becomes.
SizeOf = Callable[[Graph], int]

# The runs that rank the layers take at most this many samples each.
_RANKING_SAMPLES = 4
# What it costs to plan a node, and to pack a weight.
_WORK_OF_A_NODE, _WORK_OF_A_WEIGHT = 3e7, 100
_FEWEST_RUNS, _MOST_RUNS = 10, 64
# Errors are scaled down to about this at the outputs while they are ranked, as larger ones no longer add up.
_LINEAR_ERROR = 0.05
# How often bits are added and the loss is measured again.
_ROUNDS, _ROUNDS_FOR_A_LIMIT = 4, 12
# How far a round aims past an SQNR that it has missed, and how much it gains for a missed agreement.
_SPARE_DECIBELS, _DECIBELS_FOR_AGREEMENT = 1.0, 3.0
# Weights are compared this many at a time.
_CHUNK = 1 << 18


class BitSearch:
    """The formats, from those that were asked for to those that the model can bear. The `fixed` ones stay.

    `probe` is None if the model cannot be run, and `sample_work` is that of one of its samples.
    """

    def __init__(
        self,
        graph: Graph,
        asked: Formats,
        fixed: set[Weights],
        settings: Compression,
        probe: LossProbe | None,
        sample_work: float,
    ) -> None:
        self.graph, self.asked, self.fixed, self.settings = graph, asked, fixed, settings
        self.probe, self.sample_work = probe, sample_work
        self.changed = [weights for weights, format in asked.items() if format.bits < weights.source_bits]
        self.formats: Formats = {}
        self.values: dict[Weights, Stored] = {}
        self.errors: dict[Weights, float] = {}
        self._adopt(asked)
        self.loss = self.loss_as_asked = self._measure()

    def _adopt(self, formats: Formats) -> None:
        new = [weights for weights in self.changed if formats[weights] != self.formats.get(weights)]
        for weights in counted(new, "Compressing the weights", [weights.size for weights in new]):
            self.values[weights] = weights.stored_as(formats[weights])
            self.errors[weights] = _relative_error(np.asarray(constant(self.values[weights].value)), weights.floats())
        self.formats = formats

    def _measure(self) -> Loss:
        log.info("Measuring the loss")
        return self.probe.measure(with_weights(self.probe.graph, self.values)) if self.probe else Loss()

    def result(self) -> Graph:
        return with_weights(self.graph, self.values)

    def run(self, size_of: SizeOf) -> None:
        settings = self.settings
        unranked = all(report.agreement is None for report in self._limited())
        if self.probe and settings.min_agreement is not None and unranked:
            raise UsageError("no output holds the scores of classes, so set the limit with --min-sqnr")
        free = {each: self.errors[each] for each in self.changed if each not in self.fixed and self.errors[each]}
        if not free or not (settings.fit_size or self._budgets()):
            return
        allocator = Allocator(self.asked, self._noise(free), free)
        if not settings.fit_size:
            self._widen(allocator)
        if settings.max_bytes:
            self._fit(allocator, settings.max_bytes, size_of)

    def _widen(self, allocator: Allocator) -> None:
        for done in range(_ROUNDS_FOR_A_LIMIT if self.settings.has_limit else _ROUNDS):
            error = self.loss.severity
            # A ruined model's error has stopped growing, so the sum of the measured noises says more.
            known = error if done or error <= SEVERE_ERROR or self.settings.has_limit else None
            formats = allocator.widened(self.formats, known, self._budgets())
            if formats == self.formats:
                break
            self._adopt(formats)
            self.loss = self._measure()

    def _fit(self, allocator: Allocator, limit: int, size_of: SizeOf) -> None:
        """The bytes of weights are estimates, so the file is written until it fits or can get no smaller."""
        size, narrower = size_of(self.result()), self.settings.fit_size
        if size <= limit and not narrower:
            return
        asked_fits = narrower and size <= limit
        while True:
            formats = allocator.within(stored_bytes(self.formats) + limit - size, narrower=narrower)
            if formats == self.formats:
                break
            self._adopt(formats)
            if (size := size_of(self.result())) <= limit:
                break
        self.loss = self._measure()
        if asked_fits and self.loss.severity > self.loss_as_asked.severity:  # the estimates of noise misled
            self._adopt(self.asked)
            self.loss = self.loss_as_asked

    def _noise(self, errors: Mapping[Weights, float]) -> dict[Weights, float]:
        if (probe := self.probe) is None:
            return {weights: error**2 for weights, error in errors.items()}
        # An error of 2 is as bad as errors get: the outputs no longer resemble the float model's.
        strength = _LINEAR_ERROR / min(max(self.loss.severity, _LINEAR_ERROR), 2)
        setup = _WORK_OF_A_NODE * len(self.graph.nodes) + _WORK_OF_A_WEIGHT * sum(each.size for each in self.asked)
        samples = _clipped(SEARCH_WORK / _MOST_RUNS / self.sample_work, 1, _RANKING_SAMPLES)
        runs = _clipped(SEARCH_WORK / (setup + samples * self.sample_work), _FEWEST_RUNS, _MOST_RUNS)

        def perturbed(weights: Weights) -> Stored:
            """Integers stay under their Dequantize, so the floats exist only while their stage runs."""
            rounded, shift = self.values[weights]
            if strength == 1:
                return Stored(rounded, shift)
            value = weights.value + strength * (rounded - weights.value)
            return Stored(value, None if shift is None else np.float32(strength) * shift)

        def measure(group: Sequence[Weights]) -> float:
            variant = with_weights(probe.graph, {weights: perturbed(weights) for weights in group})
            return (probe.measure(variant, samples).severity / strength) ** 2

        return noise_of_each(errors, measure, runs)

    def _budgets(self) -> list[Budget]:
        """What the present loss is worth in bytes. A limit of the user's is worth any number until it is met."""
        if not self.settings.has_limit:
            return [budget for budget in DEFAULT_BUDGETS if self.loss.severity > budget.error]
        if not self.missed_limits():
            return []
        short_by = max((self.settings.min_sqnr or 0) - min(report.sqnr_db for report in self._limited()), 0)
        wanted_gain = short_by + _SPARE_DECIBELS if short_by and self.settings.min_sqnr else _DECIBELS_FOR_AGREEMENT
        return [Budget(self.loss.severity * 10 ** (-wanted_gain / 20), math.inf, 0)]

    def _limited(self) -> tuple[OutputReport, ...]:
        """What the user's limits apply to. A model that gives only labels is held to them by its scores."""
        return self.loss.outputs or self.loss.judged

    def missed_limits(self) -> list[str]:
        sqnr, agreement = self.settings.min_sqnr, self.settings.min_agreement
        missed = []
        for report in self._limited():
            if sqnr is not None and sqnr > 0 and report.sqnr_db < sqnr:
                missed.append(f"{report.subject} has an SQNR of {report.sqnr_db:.1f} dB, short of {sqnr:g} dB")
            if agreement is not None and report.agreement is not None and report.agreement < agreement:
                missed.append(f"{report.name!r} agrees on {report.agreement:.1%}, short of {agreement:.1%}")
        return missed


def _relative_error(actual: np.ndarray, exact: np.ndarray) -> float:
    noise = signal = 0.0
    parts = min(-(-exact.size // _CHUNK), len(exact))
    for rounded, wanted in zip(np.array_split(actual, parts), np.array_split(exact, parts), strict=True):
        noise += np.square(rounded - wanted, dtype=float).sum()
        signal += np.square(wanted, dtype=float).sum()
    return math.sqrt(noise / (signal or 1))


def _clipped(count: float, least: int, most: int) -> int:
    return min(max(int(count), least), most)
