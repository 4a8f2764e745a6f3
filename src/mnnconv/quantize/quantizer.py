"""From a float model and samples to an int8 model: equalise, find ranges, fit the layers, judge."""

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
from mnnconv.quantize.equalization import equalize
from mnnconv.quantize.inference import Runner, specialized
from mnnconv.quantize.loss_probe import LossProbe
from mnnconv.quantize.placement import Placement, is_layer, place
from mnnconv.quantize.qdq import build
from mnnconv.quantize.report import LayerReport, Report, decibels
from mnnconv.quantize.sensitivity import Probe
from mnnconv.quantize.settings import Quantization
from mnnconv.quantize.severity import lost_output, severe_loss
from mnnconv.runtime.backend import flops
from mnnconv.schema.int8.grid import Grid

log = logging.getLogger(__name__)

# What leaving dominant layers in float may cost unasked, as shares of the layers' arithmetic and of their weights.
_SPARED_WORK, _SPARED_WEIGHTS = 0.15, 0.01


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    report: Report
    #: The samples that the report was measured on.
    held_back: list[Sample]
    #: The float model as a file, in the scratch folder.
    float_file: Path


def quantize(graph: Graph, settings: Quantization, scratch: Path) -> Quantized:
    """`graph` is an optimised float graph. The folder `scratch` must outlive the samples of the result."""
    graph = unpack_weights(graph)
    _check(graph, settings)
    data = calibration_data(graph, settings, scratch)
    runner = Runner(data.calibration, settings.threads)
    judge = Judge(graph, replace(runner, samples=data.held_back), runner, settings, scratch)
    search = _Search(graph, runner, judge, settings)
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
        int8_seconds=best.verdict.seconds,
        outputs=best.verdict.outputs,
        layers=search.layers(best),
    )
    return Quantized(best.graph, report, data.held_back, judge.float_path)


def _check(graph: Graph, settings: Quantization) -> None:
    if any(isinstance(node.op, ops.Quantize) for node in graph.nodes):
        raise UsageError("the model is quantized already; `mnnconv convert` keeps its scales")
    if not place(graph).weighted:
        raise UnsupportedError("there is nothing to quantize: no convolution or dense layer with float weights")
    if not place(graph, _skipped(graph, settings.skip)).weighted:
        raise UsageError("every layer is skipped, so there is nothing to quantize")
    if any(is_layer(node) for node in set(graph.all_nodes()) - set(graph.nodes)):
        log.warning("the layers inside conditionals and loops stay in float")


def _skipped(graph: Graph, patterns: Sequence[str]) -> set[Node]:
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
    def __init__(self, graph: Graph, runner: Runner, judge: Judge, settings: Quantization) -> None:
        self.graph = equalize(graph, runner, _skipped(graph, settings.skip)) if settings.equalize else graph
        self.runner, self.judge, self.settings = runner, judge, settings
        self.skipped = dict.fromkeys(_skipped(self.graph, settings.skip), "skipped")
        self.placement = place(self.graph, self.skipped)
        self.ranges = ranges.choose(self.graph, self.placement.rounded, runner, settings)
        # Once a layer is float, what was moved from its result may need a range of its own.
        self.ranges |= {x: self.ranges[source] for x, source in self.placement.held.items()}
        self.probe = Probe(self.graph, self.placement, self._grids(self.placement), runner)
        self.loss_probe = None if settings.has_target else LossProbe(self.graph, judge.runner)

    def run(self) -> _Trial:
        """If the first try misses the target, or without one loses too much, more and more layers stay in float."""
        spares = self.settings.spare and not self.settings.has_target
        first = self._try(self._spared() if spares else {})
        if first.verdict.safe:
            return first
        reason = "target" if self.settings.has_target else "loss"
        choices: list[Mapping[Node, str]] = []
        for group in self.probe.ranking(first.fit.layers):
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

    def _grids(self, placement: Placement) -> dict[Value, Grid]:
        return ranges.grids(self.graph, placement, self.ranges, self.settings.activation_limit)

    def _try(self, floats: Mapping[Node, str]) -> _Trial:
        floats = {**floats, **self.skipped}
        if floats:
            log.info("Trying %d layers in float", len(floats))
        placement = place(self.graph, floats)
        grids = self._grids(placement)
        fit = reconstruction.fit(self.graph, placement, grids, self.runner, self.settings)
        graph = build(self.graph, placement, grids, fit.layers)
        verdict = self.judge.judge(graph)
        if self.loss_probe:
            loss = self.loss_probe.measure(build(self.loss_probe.graph, placement, grids, fit.layers))
            failure = severe_loss(loss.judged) or lost_output(loss.outputs)
            verdict = replace(verdict, failure=failure, safe=not failure)
        return _Trial(floats, placement, fit, graph, stored_size(self.judge.path), verdict)

    def layers(self, trial: _Trial) -> tuple[LayerReport, ...]:
        whole, reports = place(self.graph), []
        for node in self.graph.nodes:
            if node in whole.results or node in whole.weighted:
                noises = trial.fit.own_noise.get(node), trial.fit.total_noise.get(node), self.probe.effect(node)
                figures = [None if noise is None else decibels(noise) for noise in noises]
                mode = trial.placement.mode(node)
                reports.append(LayerReport(node.name, op_name(node), mode, trial.floats.get(node, ""), *figures))
        return tuple(reports)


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
