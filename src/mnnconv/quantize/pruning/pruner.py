"""From a float model and samples to one with fewer channels: rank the units, choose, fit the layers, judge."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.data.samples import Sample
from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.files import stored_size
from mnnconv.ir import Graph, op_name, ops
from mnnconv.ir.packed import unpack_weights
from mnnconv.passes.channels.groups import find_groups
from mnnconv.passes.channels.removal import remove
from mnnconv.passes.channels.tracing import Channels
from mnnconv.quantize.accuracy import Judge, Verdict
from mnnconv.quantize.calibration_data import calibration_data
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.loss_probe import LossProbe
from mnnconv.quantize.pruning.refitting import refit
from mnnconv.quantize.pruning.report import PrunedLayer, PruningReport
from mnnconv.quantize.pruning.selection import Arithmetic, Selector, with_parameters
from mnnconv.quantize.quantizer import skipped_nodes
from mnnconv.quantize.settings import Pruning
from mnnconv.quantize.severity import ENOUGH_DETECTIONS, lost_detections

log = logging.getLogger(__name__)

# The search for the smallest model that meets a target halves the range of the arithmetic this often.
_BISECTIONS = 5


@dataclass(frozen=True)
class Pruned:
    graph: Graph
    report: PruningReport
    #: The samples that the report was measured on.
    held_back: list[Sample]
    #: The model before and after, in the scratch folder.
    files: tuple[Path, Path]


def prune(graph: Graph, settings: Pruning, scratch: Path, multiple: int = 1) -> Pruned:
    """`graph` is an optimised float graph. The folder `scratch` must outlive the samples of the result.

    A count of channels that is a `multiple` stays one.
    """
    if any(isinstance(node.op, ops.Quantize) for node in graph.nodes):
        raise UsageError("the model is quantized already; prune its float source, then quantize the result")
    graph = unpack_weights(graph)
    channels = Channels(graph, skipped_nodes(graph, settings.skip))
    groups = [group for group in find_groups(channels) if group.removable(multiple)]
    if not groups:
        raise UnsupportedError("there is nothing to prune: no layer has channels to spare that only other layers read")
    data = calibration_data(graph, settings, scratch)
    runner = Runner(data.calibration, settings.threads)
    arithmetic = Arithmetic(channels, groups, runner)
    least = arithmetic.share(np.array([group.removable(multiple)[-1] for group in groups]))
    if settings.flops is not None and settings.flops < least:
        raise UnsupportedError(f"pruning cannot leave less than {math.ceil(100 * least) / 100} of this model's FLOPs")
    judge = Judge(graph, replace(runner, samples=data.held_back), runner, settings, scratch)
    probe = None if settings.has_target else LossProbe(graph, judge.runner)
    search = _Search(channels, arithmetic, Selector(channels, groups, runner), runner, judge, probe, multiple)
    best = search.smallest(least) if settings.flops is None else search.attempt(settings.flops)
    file = scratch / "pruned.mnn"
    schema.write(best.graph, file, source="ONNX")
    kept = {layer: ~best.removed[channels.units(layer.output)] for layer in channels.layers}
    report = PruningReport(
        passed=not best.verdict.failure,
        failure=best.verdict.failure,
        calibration_samples=len(data.calibration),
        judged_samples=len(data.held_back),
        held_out=data.held_back is not data.calibration,
        skipped_files=data.skipped,
        flops_before=round(arithmetic.whole),
        flops_after=round(arithmetic.whole * best.share),
        bytes_before=judge.float_bytes,
        bytes_after=stored_size(file),
        seconds_before=judge.seconds(judge.exact),
        seconds_after=judge.seconds(runner.executor(schema.read_graph(file))),
        outputs=best.verdict.outputs,
        detections=best.verdict.detections,
        layers=tuple(
            PrunedLayer(layer.name, op_name(layer), len(mask), int(mask.sum()))
            for layer, mask in kept.items()
            if not mask.all()
        ),
    )
    return Pruned(best.graph, report, data.held_back, (judge.float_path, file))


@dataclass(frozen=True)
class _Trial:
    #: What is left of the arithmetic.
    share: float
    removed: np.ndarray
    graph: Graph
    verdict: Verdict


@dataclass(frozen=True)
class _Search:
    channels: Channels
    arithmetic: Arithmetic
    selector: Selector
    runner: Runner
    judge: Judge
    #: It tells a severe loss, where there is no target.
    probe: LossProbe | None
    multiple: int

    def attempt(self, share: float) -> _Trial:
        log.info("Pruning to %.2f of the FLOPs", share)
        counts = self.selector.counts(self.arithmetic, share, self.multiple)
        removed = self.selector.removed(counts)
        fitted = refit(self.channels, removed, self.selector.compensated(removed), self.runner)
        graph = remove(self.channels, removed, fitted)
        verdict = self.judge.judge(graph)
        if self.probe and verdict.detections and verdict.detections.found >= ENOUGH_DETECTIONS:
            verdict = replace(verdict, failure=lost_detections(verdict.detections))
        elif self.probe:
            verdict = replace(verdict, failure=self.probe.measure(with_parameters(self.probe.graph, fitted)).severe)
        return _Trial(self.arithmetic.share(counts), removed, graph, verdict)

    def smallest(self, least: float) -> _Trial:
        """The smallest model that is safe to meet the target, or else the most careful attempt."""
        low, high, best = least, 1.0, None
        for _ in range(_BISECTIONS):
            share = (low + high) / 2
            trial = self.attempt(share)
            low, high = (low, share) if trial.verdict.safe else (share, high)
            if best is None or trial.verdict.safe or not best.verdict.safe:
                best = trial
        assert best
        return best
