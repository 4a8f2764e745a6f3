"""From a float model and samples to an int8 model: choose schemes, equalise, find ranges, fit, judge."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from mnnconv.data.samples import Sample
from mnnconv.errors import UnsupportedError, UsageError, suggestion
from mnnconv.files import stored_size
from mnnconv.ir import Graph, Node, Value, op_name, ops
from mnnconv.ir.packed import unpack_weights
from mnnconv.quantize import ranges, reconstruction
from mnnconv.quantize.accuracy import Judge, Verdict
from mnnconv.quantize.calibration_data import calibration_data
from mnnconv.quantize.costs import Costs
from mnnconv.quantize.dynamic import rounded_at_run_time
from mnnconv.quantize.equalization import equalize
from mnnconv.quantize.inference import Runner, specialized
from mnnconv.quantize.loss_probe import LossProbe
from mnnconv.quantize.placement import Placement, is_layer, place
from mnnconv.quantize.qdq import build
from mnnconv.quantize.report import LayerReport, Mode, Report, Survival, decibels
from mnnconv.quantize.schemes import Planner, Scheme
from mnnconv.quantize.sensitivity import Probe
from mnnconv.quantize.settings import Quantization
from mnnconv.quantize.severity import ENOUGH_DETECTIONS, lost_detections, lost_output, severe_loss
from mnnconv.quantize.smoothing import smooth
from mnnconv.runtime.backend import flops
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.releases import SCALE_FOR_EACH_TOKEN, Release

log = logging.getLogger(__name__)

# What leaving dominant layers in float may cost unasked, as shares of the layers' arithmetic and of their weights.
_SPARED_WORK, _SPARED_WEIGHTS = 0.15, 0.01
# Static ranges may make this much noise at the outputs, which is 20 dB, before layers do without them.
_TOLERATED_NOISE = 0.01
# If a detector keeps less than this share of its detections, it gives up all the static ranges that it can afford to.
_WANTED_SURVIVAL = 0.95


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    report: Report
    #: The samples that the report was measured on.
    held_back: list[Sample]
    #: The float model as a file, in the scratch folder.
    float_file: Path


def quantize(graph: Graph, settings: Quantization, scratch: Path, release: Release | None = None) -> Quantized:
    """`graph` is an optimised float graph. The folder `scratch` must outlive the samples of the result.

    `release` is the oldest of MNN that must run it.
    """
    may_be_dynamic = release is None or release >= SCALE_FOR_EACH_TOKEN
    if settings.scheme == "dynamic" and not may_be_dynamic:
        raise UsageError(f"dynamic layers need MNN {SCALE_FOR_EACH_TOKEN} or later, and the target is {release}")
    graph = unpack_weights(graph)
    _check(graph, settings)
    data = calibration_data(graph, settings, scratch)
    runner = Runner(data.calibration, settings.threads)
    judge = Judge(graph, replace(runner, samples=data.held_back), runner, settings, scratch)
    search = _Search(graph, runner, judge, settings, may_be_dynamic)
    best = search.run()
    report = Report(
        passed=not best.verdict.failure,
        failure=best.verdict.failure,
        method=settings.method,
        calibration_samples=len(data.calibration),
        judged_samples=len(data.held_back),
        held_out=data.held_back is not data.calibration,
        skipped_files=data.skipped,
        float_bytes=judge.float_bytes,
        int8_bytes=best.size,
        float_seconds=judge.seconds(judge.exact),
        int8_seconds=judge.int8_seconds(best.graph, low_memory=search.scheme.low_memory),
        outputs=best.verdict.outputs,
        layers=search.layers(best),
        stock_memory="low" if search.scheme.low_memory else "normal",
        detections=best.verdict.detections,
    )
    return Quantized(best.graph, report, data.held_back, judge.float_path)


def _check(graph: Graph, settings: Quantization) -> None:
    if any(isinstance(node.op, ops.Quantize) for node in graph.nodes):
        raise UsageError("the model is quantized already; `mnnconv convert` keeps its scales")
    if not place(graph).weighted:
        raise UnsupportedError("there is nothing to quantize: no convolution or dense layer with float weights")
    if not place(graph, skipped_nodes(graph, settings.skip)).weighted:
        raise UsageError("every layer is skipped, so there is nothing to quantize")
    if any(is_layer(node) for node in set(graph.all_nodes()) - set(graph.nodes)):
        log.warning("the layers inside conditionals and loops stay in float")


def skipped_nodes(graph: Graph, patterns: Sequence[str]) -> set[Node]:
    """A node goes by its own name and by its result's. TFLite joins the names of fused ops with semicolons."""
    names = {node: {node.name, *node.name.split(";"), *(y.name for y in node.outputs)} - {""} for node in graph.nodes}
    skipped = set()
    for pattern in patterns:
        found = {node for node in names if pattern in names[node]}
        found = found or {node for node in names if any(fnmatchcase(name, pattern) for name in names[node])}
        if not found:
            hint = suggestion(pattern, [node.name for node in graph.nodes])
            raise UsageError(f"there is no layer {pattern!r} to skip{hint}")
        skipped |= found
    return skipped


@dataclass(frozen=True)
class _Trial:
    """One choice of float layers, each with its reason, and what came of it."""

    floats: Mapping[Node, str]
    placement: Placement
    fit: reconstruction.Fit
    graph: Graph
    size: int
    verdict: Verdict


class _Search:
    def __init__(
        self, graph: Graph, runner: Runner, judge: Judge, settings: Quantization, may_be_dynamic: bool
    ) -> None:
        self.may_be_dynamic = may_be_dynamic
        self.runner, self.judge, self.settings = runner, judge, settings
        self.graph = self._equalized(graph) if settings.equalize else graph
        self.planner, self.scheme = self._planned(self.graph)
        self.placement = self.planner.placement(self.scheme)
        self.time_limit = self.planner.time_limit(self.scheme)
        rounded = self.placement.rounded
        self.ranges = ranges.choose(self.graph, rounded, runner, settings) if rounded else {}
        # Once a layer is float, what was moved from its result may need a range of its own.
        self.ranges |= {x: self.ranges[source] for x, source in self.placement.held.items()}
        self.probe = Probe(self.graph, self.placement, self._grids(self.placement), runner)
        self.loss_probe = None if settings.has_target else LossProbe(self.graph, judge.runner)

    def _planned(self, graph: Graph) -> tuple[Planner, Scheme]:
        costs = Costs(graph, specialized(graph, self.runner.samples[0]))
        planner = Planner(costs, skipped_nodes(graph, self.settings.skip), may_be_dynamic=self.may_be_dynamic)
        scheme = planner.choose(self.settings.scheme)
        return planner, scheme.with_floats(planner.first_layers(scheme)) if self._may_trade_speed(planner) else scheme

    def _may_trade_speed(self, planner: Planner) -> bool:
        return self.settings.spare and self.settings.scheme == "auto" and planner.can_estimate

    def _equalized(self, graph: Graph) -> Graph:
        planner, scheme = self._planned(graph)
        graph = equalize(graph, self.runner, planner.floats | scheme.floats | scheme.unrounded)
        if not scheme.low_memory:
            return graph
        planner, scheme = self._planned(graph)
        return smooth(graph, planner.placement(scheme).dynamic, self.runner)

    def run(self) -> _Trial:
        """If the first try misses the target, or without one loses too much, more and more layers stay in float."""
        spares = self.settings.spare and not self.settings.has_target
        spared = self._spared() if spares else {}
        self._relax(spared, _TOLERATED_NOISE)
        first = self._try(spared)
        found = _enough(first.verdict.detections)
        if found and found.kept < _WANTED_SURVIVAL * found.found and self._relax(spared, 0):
            first = self._try(spared)
        if first.verdict.safe:
            return first
        reason = "target" if self.settings.has_target else "loss"
        choices: list[Mapping[Node, str]] = []
        for group in self.probe.ranking(first.fit.layers, self._dynamic(first.placement)):
            floats = {**dict.fromkeys(group, reason), **(choices[-1] if choices else first.floats)}
            if place(self.graph, floats).weighted:
                choices.append(floats)
        return _first_safe(lambda i: self._try(choices[i]), len(choices)) or first

    def _spared(self) -> dict[Node, str]:
        """The layers around tensors that dominate the noise, as far as they are a small part of the model."""
        if not self.placement.rounded:
            return {}
        log.info("Looking for sensitive layers")
        static = specialized(self.graph, self.runner.samples[0])
        layers = [node for node in self.placement.weighted if is_layer(node)]
        twins = {node: static.get(node.output, node.output).node for node in layers}
        work = {node: flops(twin) if twin and twin.output.type.static else 0 for node, twin in twins.items()}
        size = {node: node.inputs[1].type.size or 0 for node in layers}
        spared: set[Node] = set()
        for x in self.probe.dominant():
            more = spared | self.probe.needs[x]
            budgets = (work, _SPARED_WORK), (size, _SPARED_WEIGHTS)
            if all(sum(cost.get(node, 0) for node in more) <= share * sum(cost.values()) for cost, share in budgets):
                spared = more
        return dict.fromkeys(spared, "sensitive")

    def _relax(self, spared: Mapping[Node, str], tolerated: float) -> bool:
        """Where static ranges make too much noise, layers do without them. It says whether any now do."""
        if not (self._may_trade_speed(self.planner) and self.placement.rounded):
            return False
        scheme = self.planner.relaxed(self.scheme, self.probe.stretches(spared, tolerated), tolerated, self.time_limit)
        if scheme == self.scheme:
            return False
        self.scheme, self.placement = scheme, self.planner.placement(scheme)
        self.probe = Probe(self.graph, self.placement, self._grids(self.placement), self.runner)
        return True

    def _dynamic(self, placement: Placement) -> set[Node]:
        return set(placement.dynamic if self.scheme.low_memory else ())

    def _grids(self, placement: Placement) -> dict[Value, Grid]:
        return ranges.grids(self.graph, placement, self.ranges, self.settings.activation_limit)

    def _try(self, floats: Mapping[Node, str]) -> _Trial:
        scheme = self.scheme
        floats = {**floats, **dict.fromkeys(self.planner.floats, "skipped")}
        if floats:
            log.info("Trying %d layers in float", len(floats))
        floats = dict.fromkeys(scheme.floats, "speed") | floats
        placement = place(self.graph, floats, scheme.unrounded)
        grids = self._grids(placement)
        fit = reconstruction.fit(self.graph, placement, grids, self.runner, self.settings)
        graph = build(self.graph, placement, grids, fit.layers)
        verdict = self.judge.judge(graph, low_memory=scheme.low_memory)
        if self.loss_probe and (detections := _enough(verdict.detections)):
            failure = lost_detections(detections)
            verdict = replace(verdict, failure=failure, safe=not failure)
        elif self.loss_probe:
            variant = build(self.loss_probe.graph, placement, grids, fit.layers)
            loss = self.loss_probe.measure(rounded_at_run_time(variant) if scheme.low_memory else variant)
            failure = severe_loss(loss.judged) or lost_output(loss.outputs)
            verdict = replace(verdict, failure=failure, safe=not failure)
        return _Trial(floats, placement, fit, graph, stored_size(self.judge.path), verdict)

    def layers(self, trial: _Trial) -> tuple[LayerReport, ...]:
        whole, reports = place(self.graph), []
        modes: dict[Node, Mode] = dict.fromkeys(trial.placement.weighted, "weights")
        modes.update(dict.fromkeys(self._dynamic(trial.placement), "dynamic"))
        modes.update(dict.fromkeys(trial.placement.results, "int8"))
        for node in self.graph.nodes:
            if node in whole.weighted or node in modes or (node in whole.results and node in trial.floats):
                noises = trial.fit.own_noise.get(node), trial.fit.total_noise.get(node), self.probe.effect(node)
                figures = [None if noise is None else decibels(noise) for noise in noises]
                mode = modes.get(node, "float")
                reports.append(LayerReport(node.name, op_name(node), mode, trial.floats.get(node, ""), *figures))
        return tuple(reports)


def _enough(detections: Survival | None) -> Survival | None:
    return detections if detections and detections.found >= ENOUGH_DETECTIONS else None


def _first_safe(attempt: Callable[[int], _Trial], count: int) -> _Trial | None:
    """The first of `count` ever more careful attempts that is safe, or else the last. It doubles, then bisects."""
    best, unsafe, safe = None, -1, count
    while safe - unsafe > 1:
        index = min(2 * unsafe + 2, count - 1) if safe == count else (unsafe + safe) // 2
        trial = attempt(index)
        if trial.verdict.safe:
            best, safe = trial, index
        else:
            best, unsafe = trial if safe == count else best, index
    return best
