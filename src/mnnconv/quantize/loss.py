"""What a quantized model loses at its outputs against the float model, added up over samples."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mnnconv.ir import F32, Graph
from mnnconv.metrics.meter import ErrorMeter
from mnnconv.metrics.parts import OutputParts, Partition
from mnnconv.quantize.agreement import Scores, class_scores, forecast, subsample
from mnnconv.quantize.heads import is_embedding
from mnnconv.quantize.report import OutputReport, decibels

Arrays = Sequence[np.ndarray]


class LossMeter:
    """`graph` is the float model. `forecast_rows` is how many rows of scores to keep of each sample, to forecast."""

    def __init__(self, graph: Graph, forecast_rows: int = 0, *, by_slices: bool = True) -> None:
        self._parts = OutputParts(graph)
        self._outputs = {
            name: _OutputLoss(scores, forecast_rows, ErrorMeter(by_slices=by_slices), is_embedding(graph.outputs[name]))
            for name, scores in class_scores(graph).items()
        }

    def add(self, inputs: Arrays, exact: Arrays, actual: Arrays) -> None:
        """One sample, with the outputs of the float model and those of the quantized one."""
        partitions = self._parts.at([array.shape for array in inputs])
        for (name, loss), expected, array in zip(self._outputs.items(), exact, actual, strict=True):
            loss.add(expected, array, partitions.get(name))

    def reports(self, margins: Mapping[str, Arrays] | None = None) -> tuple[OutputReport, ...]:
        """With the float model's `margins` on all samples, agreement is forecast too."""
        return tuple(loss.report(name, (margins or {}).get(name, ())) for name, loss in self._outputs.items())


@dataclass
class _OutputLoss:
    scores: Scores | None
    forecast_rows: int
    error: ErrorMeter
    is_embedding: bool
    cosines: list[float] = field(default_factory=list)
    same: int = 0
    compared: int = 0
    margin_changes: list[np.ndarray] = field(default_factory=list)

    def add(self, exact: np.ndarray, actual: np.ndarray, partition: Partition | None) -> None:
        """A result of another shape, as a detector may give, counts as lost altogether."""
        comparable = exact.shape == actual.shape
        self.error.add(actual, exact, partition)
        length = exact.shape[-1] if self.is_embedding and exact.ndim else exact.size
        self.cosines.append(_cosine(exact, actual, length) if comparable else 0.0)
        if exact.dtype != F32:
            self.same += int((exact == actual).sum()) if comparable else 0
            self.compared += exact.size
        elif self.scores and exact.size:
            rows = self.scores.rows(exact)
            self.compared += len(rows)
            if comparable:
                self._add_scores(self.scores, rows, self.scores.rows(actual))

    def _add_scores(self, scores: Scores, exact: np.ndarray, actual: np.ndarray) -> None:
        self.same += int((exact.argmax(1) == actual.argmax(1)).sum())
        if self.forecast_rows:
            exact, actual = subsample(exact, self.forecast_rows), subsample(actual, self.forecast_rows)
            self.margin_changes.append(scores.margins(exact, actual) - scores.margins(exact, exact))

    def report(self, name: str, margins: Arrays) -> OutputReport:
        worst = self.error.worst()
        sqnr = decibels(worst.rel_l2**2)
        return OutputReport(
            name,
            sqnr_db=sqnr,
            rel_l2=10 ** (-sqnr / 20) if worst.rel_l2 else 0.0,  # by way of decibels, which are always finite
            cosine=float(np.mean(self.cosines)),
            agreement=self.same / self.compared if self.compared else None,
            expected_agreement=forecast(margins, self.margin_changes) if margins and self.margin_changes else None,
            part=worst.part,
        )


def _cosine(exact: np.ndarray, actual: np.ndarray, length: int) -> float:
    """The mean over vectors of that length."""
    if not exact.size:
        return 1.0
    a, b = (np.where(np.isfinite(exact), array, 0).astype(float).reshape(-1, length) for array in (exact, actual))
    norms = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    measurable = (norms > 0) & (norms < math.inf)
    return float(np.divide(np.vecdot(a, b), norms, out=(a == b).all(1).astype(float), where=measurable).mean())
