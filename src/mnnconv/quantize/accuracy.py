"""How far a quantized model's outputs are from the float model's, on samples that calibration did not see."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.errors import UsageError
from mnnconv.inspection import stored_size
from mnnconv.ir import F32, Graph, Value, ops
from mnnconv.quantize.inference import Runner, counted, run
from mnnconv.quantize.report import OutputReport, decibels
from mnnconv.quantize.settings import Quantization
from mnnconv.runtime.executor import Executor
from mnnconv.schema.int8.op_selection import REARRANGING

_RIVALS = 4  # how many runners-up can take the lead
_ROWS = 1000  # of margins, and of the changes in them, to forecast from
_ERRORS = 1.645  # standard errors, for a one-sided confidence of 95%
_LEAST_RUNS, _MOST_RUNS, _TIMED_SECONDS = 3, 30, 0.5


@dataclass(frozen=True)
class Verdict:
    """`failure` is empty if the targets are met. `safe` asks the same of the forecast."""

    outputs: tuple[OutputReport, ...]
    seconds: float
    failure: str
    safe: bool


@dataclass(frozen=True)
class Scores:
    """An output that ranks classes along `axis`. Probabilities are compared as logarithms."""

    axis: int
    probabilities: bool

    @staticmethod
    def of(y: Value) -> Scores | None:
        if y.dtype != F32 or not y.rank:
            return None
        inner = y
        while isinstance(inner.op, REARRANGING):
            inner = inner.inputs[0]
        if isinstance(y.op, ops.Softmax):
            axis = y.op.axis
        else:
            axis = 1 if y.rank > 3 and not isinstance(y.op, ops.Transpose) else y.rank - 1
        return Scores(axis, isinstance(inner.op, ops.Softmax)) if y.shape[axis] != 1 else None

    def rows(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])

    def margins(self, exact: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """By how much `exact`'s winner leads each of its runners-up in `rows`."""
        ranked = np.take_along_axis(rows, np.argsort(-exact, 1, kind="stable")[:, : _RIVALS + 1], 1)
        ranked = np.log(np.maximum(ranked, 1e-30)) if self.probabilities else ranked
        return ranked[:, :1] - ranked[:, 1:]


@dataclass
class _Tally:
    scores: Scores | None
    quota: int
    signal: float = 0.0
    noise: float = 0.0
    cosines: float = 0.0
    samples: int = 0
    same: int = 0
    compared: int = 0
    changes: list[np.ndarray] = field(default_factory=list)

    def add(self, exact: np.ndarray, actual: np.ndarray) -> None:
        """A result of another shape, as a detector may give, counts as lost altogether."""
        comparable = exact.shape == actual.shape
        a = np.nan_to_num(exact, posinf=0, neginf=0).astype(float).reshape(-1)
        b = np.where(np.isfinite(exact), actual, 0).astype(float).reshape(-1) if comparable else np.zeros_like(a)
        norms = math.sqrt((a @ a) * (b @ b))
        self.signal += a @ a
        self.noise += (a - b) @ (a - b)
        self.cosines += a @ b / norms if 0 < norms < math.inf else float(np.array_equal(a, b))
        self.samples += 1
        if exact.dtype != F32:
            self.same += int((exact == actual).sum()) if comparable else 0
            self.compared += exact.size
        elif self.scores and exact.size:
            rows = self.scores.rows(exact)
            self.compared += len(rows)
            if comparable:
                self._compare(self.scores, rows, self.scores.rows(actual))

    def _compare(self, scores: Scores, exact: np.ndarray, actual: np.ndarray) -> None:
        self.same += int((exact.argmax(1) == actual.argmax(1)).sum())
        if self.quota:
            exact, actual = _thinned(exact, self.quota), _thinned(actual, self.quota)
            self.changes.append(scores.margins(exact, actual) - scores.margins(exact, exact))

    def report(self, name: str, margins: Sequence[np.ndarray]) -> OutputReport:
        noise = self.noise / (self.signal or 1)
        sqnr, agreement = decibels(noise), self.same / self.compared if self.compared else None
        expected = _forecast(margins, self.changes) if margins and self.changes else None
        error = 10 ** (-sqnr / 20) if noise else 0.0
        return OutputReport(name, sqnr, error, float(self.cosines / self.samples), agreement, expected)


def _thinned(rows: np.ndarray, count: int) -> np.ndarray:
    return rows if len(rows) <= count else rows[np.random.default_rng(0).integers(len(rows), size=count)]


def _forecast(margins: Sequence[np.ndarray], changes: Sequence[np.ndarray]) -> float | None:
    """A few dozen samples cannot tell 90% from 97%. But they do show how much the margins between scores move, and the
    float model's margins are known for every sample. So each change is tried on each margin, and the share of reversals
    is raised to its upper confidence bound.
    """
    if len({rows.shape[1] for rows in (*margins, *changes)}) > 1:
        return None
    leads, moves = _thinned(np.concatenate(margins), _ROWS), _thinned(np.concatenate(changes), _ROWS)
    reversed_share = float((leads[:, None] + moves[None] < 0).any(2).mean())
    return max(1 - reversed_share - _ERRORS * math.sqrt(reversed_share / len(leads)), 0)


class Judge:
    """It runs the file that a graph becomes, so the figures are those of what ships."""

    def __init__(self, graph: Graph, judged: Runner, others: Runner, settings: Quantization, scratch: Path) -> None:
        self.runner, self.settings, self.path = judged, settings, scratch / "trial.mnn"
        scores = {name: Scores.of(y) for name, y in graph.outputs.items()}
        # Beside probabilities, other outputs are boxes and the like, whose largest element means nothing.
        classifies = any(found and found.probabilities for found in scores.values())
        self.scores = {name: s if s and s.probabilities == classifies else None for name, s in scores.items()}
        self.exact = self._load(graph)
        self.float_bytes = stored_size(self.path)
        self.margins: dict[str, list[np.ndarray]] = {name: [] for name in graph.outputs}
        if settings.min_agreement is not None:
            if not any(self.scores.values()) and all(y.dtype == F32 for y in graph.results):
                raise UsageError("no output holds the scores of classes, so set the target with --min-sqnr")
            self._collect_margins(Runner(list(dict.fromkeys([*judged.samples, *others.samples]))))

    def _load(self, graph: Graph) -> Executor:
        schema.write(graph, self.path, source="ONNX")
        return self.runner.executor(schema.read(self.path).graph)

    def _collect_margins(self, runner: Runner) -> None:
        samples = runner.samples[:_ROWS]
        for sample in counted(samples, "Measuring margins"):
            for (name, scores), array in zip(self.scores.items(), run(self.exact, sample), strict=True):
                if scores and array.size:
                    rows = _thinned(scores.rows(array), -(-_ROWS // len(samples)))
                    self.margins[name].append(scores.margins(rows, rows))

    def judge(self, graph: Graph) -> Verdict:
        executor, samples = self._load(graph), self.runner.samples
        quota = -(-_ROWS // len(samples)) if self.settings.min_agreement is not None else 0
        tallies = {name: _Tally(scores, quota) for name, scores in self.scores.items()}
        for sample in counted(samples, "Comparing with the float model"):
            for tally, *pair in zip(tallies.values(), run(self.exact, sample), run(executor, sample), strict=True):
                tally.add(*pair)
        outputs = tuple(tally.report(name, self.margins[name]) for name, tally in tallies.items())
        failure = "; ".join(filter(None, map(self._shortfall, outputs)))
        return Verdict(outputs, self.seconds(executor), failure, not failure and all(map(self._is_safe, outputs)))

    def _shortfall(self, output: OutputReport) -> str:
        agreement, sqnr = self.settings.min_agreement, self.settings.min_sqnr
        if agreement is not None and output.agreement is not None and output.agreement < agreement:
            return f"{output.name!r} agrees on {output.agreement:.1%}, short of {agreement:.1%}"
        if sqnr is not None and output.sqnr_db < sqnr:
            return f"{output.name!r} has an SQNR of {output.sqnr_db:.1f} dB, short of {sqnr:g} dB"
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
