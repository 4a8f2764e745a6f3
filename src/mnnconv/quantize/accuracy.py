"""How far a quantized model's outputs are from the float model's, on samples that calibration did not see."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.errors import UsageError
from mnnconv.files import stored_size
from mnnconv.ir import F32, Graph
from mnnconv.quantize.agreement import ROWS, class_scores, subsample
from mnnconv.quantize.detections import SurvivalMeter
from mnnconv.quantize.dynamic import rounded_at_run_time
from mnnconv.quantize.heads import detector_head
from mnnconv.quantize.inference import Runner, counted, run
from mnnconv.quantize.loss import LossMeter
from mnnconv.quantize.report import OutputReport, Survival
from mnnconv.quantize.settings import Calibration
from mnnconv.runtime.backends import with_usable_weights
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import SessionOptions

_LEAST_RUNS, _MOST_RUNS, _TIMED_SECONDS = 3, 30, 0.5


@dataclass(frozen=True)
class Verdict:
    """`failure` is empty if the targets are met. `safe` asks the same of the forecast."""

    outputs: tuple[OutputReport, ...]
    detections: Survival | None
    failure: str
    safe: bool


class Judge:
    """It runs the file that a graph becomes, so the figures are those of what ships."""

    def __init__(self, graph: Graph, judged: Runner, others: Runner, settings: Calibration, scratch: Path) -> None:
        self.runner, self.settings, self.path = judged, settings, scratch / "trial.mnn"
        self.graph, self.scores, self.head = graph, class_scores(graph), detector_head(graph)
        self.float_path = scratch / "float.mnn"
        self.exact = judged.executor(_as_written(graph, self.float_path))
        self.float_bytes = stored_size(self.float_path)
        self.margins: dict[str, list[np.ndarray]] = {name: [] for name in graph.outputs}
        if settings.min_agreement is not None and self.head is None:
            if not any(self.scores.values()) and all(y.dtype == F32 for y in graph.results):
                raise UsageError("no output holds the scores of classes, so set the target with --min-sqnr")
            self._collect_margins(Runner(list(dict.fromkeys([*judged.samples, *others.samples]))))

    def _collect_margins(self, runner: Runner) -> None:
        samples = runner.samples[:ROWS]
        for sample in counted(samples, "Measuring margins"):
            for (name, scores), array in zip(self.scores.items(), run(self.exact, sample), strict=True):
                if scores and array.size:
                    rows = subsample(scores.rows(array), math.ceil(ROWS / len(samples)))
                    self.margins[name].append(scores.margins(rows, rows))

    def judge(self, graph: Graph, *, low_memory: bool = False) -> Verdict:
        written, samples = _as_written(graph, self.path), self.runner.samples
        executor = self.runner.executor(rounded_at_run_time(written) if low_memory else written)
        rows = math.ceil(ROWS / len(samples)) if self.settings.min_agreement is not None else 0
        loss, survival = LossMeter(self.graph, rows), self.head and SurvivalMeter(self.head)
        for sample in counted(samples, "Comparing with the float model"):
            results = run(self.exact, sample), run(executor, sample)
            loss.add(sample.read(), *results)
            if survival:
                survival.add(*(dict(zip(self.graph.outputs, arrays, strict=True)) for arrays in results))
        outputs, detections = loss.reports(self.margins), survival.report() if survival else None
        if detections:
            outputs = tuple(replace(output, agreement=None) for output in outputs)
        failure = "; ".join(filter(None, [self._lost_detections(detections), *map(self._shortfall, outputs)]))
        return Verdict(outputs, detections, failure, not failure and all(map(self._is_safe, outputs)))

    def _lost_detections(self, detections: Survival | None) -> str:
        wanted = self.settings.min_agreement
        if detections is None or wanted is None:
            return ""
        if detections.share is None:
            raise UsageError(
                "the float model detects nothing in the held-back samples, so no agreement can be measured"
            )
        if detections.share < wanted:
            return f"{detections.share:.1%} of the detections survive, short of {wanted:.1%}"
        return ""

    def _shortfall(self, output: OutputReport) -> str:
        agreement, sqnr = self.settings.min_agreement, self.settings.min_sqnr
        if agreement is not None and output.agreement is not None and output.agreement < agreement:
            return f"{output.name!r} agrees on {output.agreement:.1%}, short of {agreement:.1%}"
        if sqnr is not None and output.sqnr_db < sqnr:
            return f"{output.subject} has an SQNR of {output.sqnr_db:.1f} dB, short of {sqnr:g} dB"
        return ""

    def _is_safe(self, output: OutputReport) -> bool:
        """A forecast never reaches 100%, so it is asked for no more than the samples can resolve."""
        if output.expected_agreement is None or self.settings.min_agreement is None:
            return True
        resolved = 1 - 1 / sum(map(len, self.margins[output.name]))
        return output.expected_agreement >= min(self.settings.min_agreement, resolved)

    def int8_seconds(self, graph: Graph, *, low_memory: bool = False) -> float:
        """With the setting of our runtime that matches stock's."""
        written = _as_written(graph, self.path)
        if low_memory:
            written = with_usable_weights(written, SessionOptions(activations="int8"))
        return self.seconds(self.runner.executor(written))

    def seconds(self, executor: Executor) -> float:
        """The fastest of several runs, as the one that other work disturbed least."""
        arrays = self.runner.samples[-1].read()
        times: list[float] = []
        while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _TIMED_SECONDS):
            start = time.perf_counter()
            executor.run(arrays)
            times.append(time.perf_counter() - start)
        return min(times)


def _as_written(graph: Graph, path: Path) -> Graph:
    schema.write(graph, path, source="ONNX", saturate=False)
    return schema.read_graph(path)
