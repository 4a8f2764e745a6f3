"""The search for the widths that a model can bear: measure the loss, rank the layers, add bits, measure again."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mnnconv.data.natural import natural_samples
from mnnconv.data.samples import Sample, spread
from mnnconv.data.screening import representative_samples
from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.ir import Graph, Node, ShapeError, Value, constant, rewrite
from mnnconv.quantize.bit_allocation import DEFAULT_BUDGETS, Allocator, Budget, Formats, noise_of_each
from mnnconv.quantize.inference import Runner, counted, specialized
from mnnconv.quantize.loss_probe import Loss, LossProbe
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.settings import Compression
from mnnconv.quantize.severity import SEVERE_ERROR
from mnnconv.quantize.weight_formats import Weights
from mnnconv.runtime.backend import flops

log = logging.getLogger(__name__)

# At most this many of the user's samples are run, and no fewer than the second figure however large the model is.
_USER_SAMPLES, _FEWEST_USER_SAMPLES = 100, 20
_SYNTHETIC_SAMPLES, _FEWEST_SYNTHETIC_SAMPLES = 12, 2
# The runs that rank the layers take at most this many samples each.
_RANKING_SAMPLES = 4
# The work that the search may take, in floating-point operations: some 10 s of one core. It is counted and not timed,
# so that the same command gives the same file.
_SEARCH_WORK = 6e11
# What it costs to plan a node, to pack a weight, to store an element of a result, and to compare one of an output.
_WORK_OF_A_NODE, _WORK_OF_A_WEIGHT, _WORK_OF_A_RESULT, _WORK_OF_AN_OUTPUT = 3e7, 100, 30, 3000
_FEWEST_RUNS, _MOST_RUNS = 10, 64
# Errors are scaled down to about this at the outputs while they are ranked, as larger ones no longer add up.
_LINEAR_ERROR = 0.05
# How often bits are added and the loss is measured again.
_ROUNDS, _ROUNDS_FOR_A_LIMIT = 4, 12
# How far a round aims past an SQNR that it has missed, and how much it gains for a missed agreement.
_SPARE_DECIBELS, _DECIBELS_FOR_AGREEMENT = 1.0, 3.0
# Weights are compared this many at a time.
_CHUNK = 1 << 18


def with_weights(graph: Graph, values: Mapping[Weights, Value]) -> Graph:
    """`graph` with these values in place of the weights, in its subgraphs too."""
    replacements = {weights.value: value for weights, value in values.items()}

    def replaced(node: Node) -> Sequence[Value] | None:
        if replacements.keys().isdisjoint(node.inputs):
            return None
        return node.op.apply(*(replacements.get(x, x) for x in node.inputs))

    return rewrite(graph, replaced)


class BitSearch:
    """The formats, from those that were asked for to those that the model can bear. The `fixed` ones stay."""

    def __init__(self, asked: Formats, fixed: set[Weights], settings: Compression) -> None:
        self.asked, self.fixed, self.settings = asked, fixed, settings
        self.changed = [weights for weights, format in asked.items() if format.bits < weights.source_bits]
        self.formats: Formats = {}
        self.values: dict[Weights, Value] = {}
        self.errors: dict[Weights, float] = {}
        self.loss = Loss()
        self.error_as_asked: float | None = None
        self.samples = 0
        self.sample_work = 1.0
        #: Why the model could not be run.
        self.obstacle = ""
        self._adopt(asked, "Compressing the weights")

    def _adopt(self, formats: Formats, doing: str = "") -> None:
        for weights in counted([each for each in self.changed if formats[each] != self.formats.get(each)], doing):
            self.values[weights] = weights.stored_as(formats[weights])
            self.errors[weights] = _relative_error(np.asarray(constant(self.values[weights])), weights.floats())
        self.formats = formats

    def run(self, graph: Graph, scratch: Path) -> None:
        log.info("Measuring the loss")
        if (probe := self._probe(graph, scratch)) is None:
            return
        self.samples = probe.sample_count
        self.loss = probe.measure(with_weights(probe.graph, self.values))
        if self.settings.min_agreement is not None and all(report.agreement is None for report in self._limited()):
            raise UsageError("no output holds the scores of classes, so set the limit with --min-sqnr")
        self.error_as_asked = self.loss.error
        free = {each: self.errors[each] for each in self.changed if each not in self.fixed and self.errors[each]}
        if not free or not self._budgets():
            return
        allocator = Allocator(self.asked, self._noise(graph, probe, free), free)
        for done in range(_ROUNDS_FOR_A_LIMIT if self.settings.has_limit else _ROUNDS):
            error = self.loss.severity
            # A ruined model's error has stopped growing, so the sum of the measured noises says more.
            known = error if done or error <= SEVERE_ERROR or self.settings.has_limit else None
            formats = allocator.widened(self.formats, known, self._budgets())
            if formats == self.formats:
                break
            log.info("Trying more bits for %d layers", sum(formats[each] != self.asked[each] for each in free))
            self._adopt(formats)
            self.loss = probe.measure(with_weights(probe.graph, self.values))

    def _probe(self, graph: Graph, scratch: Path) -> LossProbe | None:
        settings = self.settings
        if settings.data:
            samples = representative_samples(settings.data, graph, settings.images, _USER_SAMPLES, scratch).samples
            return self._probe_on(graph, samples, _FEWEST_USER_SAMPLES)
        try:
            samples = natural_samples(graph, _SYNTHETIC_SAMPLES, Runner([]).executor)
            return self._probe_on(graph, samples, _FEWEST_SYNTHETIC_SAMPLES)
        except (UsageError, UnsupportedError, ShapeError, MemoryError) as error:
            self.obstacle = str(error) or "there is too little memory"
            return None

    def _probe_on(self, graph: Graph, samples: Sequence[Sample], fewest: int) -> LossProbe:
        """A large model is run on fewer of the samples."""
        self.sample_work = _work_of_a_sample(graph, samples[0])
        count = _clipped(_SEARCH_WORK / _FEWEST_RUNS / self.sample_work, fewest, len(samples))
        return LossProbe(graph, Runner(spread(samples, count)))

    def _noise(self, graph: Graph, probe: LossProbe, errors: Mapping[Weights, float]) -> dict[Weights, float]:
        # An error of 2 is as bad as errors get: the outputs no longer resemble the float model's.
        strength = _LINEAR_ERROR / min(max(self.loss.severity, _LINEAR_ERROR), 2)
        setup = _WORK_OF_A_NODE * len(graph.nodes) + _WORK_OF_A_WEIGHT * sum(weights.size for weights in self.asked)
        samples = _clipped(_SEARCH_WORK / _MOST_RUNS / self.sample_work, 1, _RANKING_SAMPLES)
        runs = _clipped(_SEARCH_WORK / (setup + samples * self.sample_work), _FEWEST_RUNS, _MOST_RUNS)

        def perturbed(weights: Weights) -> Value:
            """Integers stay under their Dequantize, so the floats exist only while their stage runs."""
            rounded = self.values[weights]
            return rounded if strength == 1 else weights.value + strength * (rounded - weights.value)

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


def _work_of_a_sample(graph: Graph, sample: Sample) -> float:
    """Of running the model once and comparing its outputs."""
    static = specialized(graph, sample)
    at_these_shapes = (static.get(node.output, node.output).node for node in graph.nodes if node.types)
    nodes = [node for node in at_these_shapes if node and node.output.type.static and not node.output.fixed]
    computed = sum(flops(node) + _WORK_OF_A_RESULT * (node.output.type.size or 0) for node in nodes)
    return 1 + computed + _WORK_OF_AN_OUTPUT * sum(static.get(y, y).type.size or 0 for y in graph.results)


def _clipped(count: float, least: int, most: int) -> int:
    return min(max(int(count), least), most)
