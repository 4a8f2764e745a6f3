"""How far a quantized model's outputs are from the float model's, on samples that calibration did not see."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.errors import UsageError
from mnnconv.files import stored_size
from mnnconv.ir import F32, Graph
from mnnconv.quantize.agreement import ROWS, class_scores, subsample
from mnnconv.quantize.inference import Runner, counted, run
from mnnconv.quantize.loss import LossMeter
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.settings import Quantization
from mnnconv.runtime.executor import Executor

_LEAST_RUNS, _MOST_RUNS, _TIMED_SECONDS = 3, 30, 0.5


@dataclass(frozen=True)
class Verdict:
    """`failure` is empty if the targets are met. `safe` asks the same of the forecast."""

    outputs: tuple[OutputReport, ...]
    seconds: float
    failure: str
    safe: bool


class Judge:
    """It runs the file that a graph becomes, so the figures are those of what ships."""

    def __init__(self, graph: Graph, judged: Runner, others: Runner, settings: Quantization, scratch: Path) -> None:
        self.runner, self.settings, self.path = judged, settings, scratch / "trial.mnn"
        self.graph, self.scores = graph, class_scores(graph)
        self.float_path = scratch / "float.mnn"
        self.exact = self._load(graph, self.float_path)
        self.float_bytes = stored_size(self.float_path)
        self.margins: dict[str, list[np.ndarray]] = {name: [] for name in graph.outputs}
        if settings.min_agreement is not None:
            if not any(self.scores.values()) and all(y.dtype == F32 for y in graph.results):
                raise UsageError("no output holds the scores of classes, so set the target with --min-sqnr")
            self._collect_margins(Runner(list(dict.fromkeys([*judged.samples, *others.samples]))))

    def _load(self, graph: Graph, path: Path) -> Executor:
        schema.write(graph, path, source="ONNX")
        return self.runner.executor(schema.read_graph(path))

    def _collect_margins(self, runner: Runner) -> None:
        samples = runner.samples[:ROWS]
        for sample in counted(samples, "Measuring margins"):
            for (name, scores), array in zip(self.scores.items(), run(self.exact, sample), strict=True):
                if scores and array.size:
                    rows = subsample(scores.rows(array), math.ceil(ROWS / len(samples)))
                    self.margins[name].append(scores.margins(rows, rows))

    def judge(self, graph: Graph) -> Verdict:
        executor, samples = self._load(graph, self.path), self.runner.samples
        rows = math.ceil(ROWS / len(samples)) if self.settings.min_agreement is not None else 0
        loss = LossMeter(self.graph, rows)
        for sample in counted(samples, "Comparing with the float model"):
            loss.add(sample.read(), run(self.exact, sample), run(executor, sample))
        outputs = loss.reports(self.margins)
        failure = "; ".join(filter(None, map(self._shortfall, outputs)))
        return Verdict(outputs, self.seconds(executor), failure, not failure and all(map(self._is_safe, outputs)))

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

    def seconds(self, executor: Executor) -> float:
        """The fastest of several runs, as the one that other work disturbed least."""
        arrays = self.runner.samples[-1].read()
        times: list[float] = []
        while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _TIMED_SECONDS):
            start = time.perf_counter()
            executor.run(arrays)
            times.append(time.perf_counter() - start)
        return min(times)
