"""Measuring what changed weights do to a model's outputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.errors import UsageError
from mnnconv.ir import F32, Graph, Node, ShapeError, Value, ancestors, ops, replay
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.quantize.inference import Runner, specialized
from mnnconv.quantize.loss import LossMeter
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.severity import LOST_ERROR, SEVERE_ERROR, has_sigmoid, judged_tensors, lost_output, severe_loss
from mnnconv.quantize.staged_runs import run_in_stages

_DISCRETE = (ops.ArgReduce, ops.TopK, ops.NonZero, ops.NonMaxSuppression, FixedSizeNMS)
_WEIGHTED = (ops.Conv, ops.ConvTranspose, ops.Dense, ops.Recurrent, ops.Control)
# The float model's inputs and results are kept in memory, for as many samples as fit in this.
_MAX_KEPT_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Loss:
    """Of the float outputs, and of the tensors that `severity` judges. An output may be among both."""

    outputs: tuple[OutputReport, ...] = ()
    judged: tuple[OutputReport, ...] = ()
    #: Those of the outputs that hold scores from a sigmoid.
    sigmoids: tuple[OutputReport, ...] = ()

    @property
    def error(self) -> float:
        return max((report.rel_l2 for report in self.judged), default=0.0)

    @property
    def severe(self) -> str:
        """What is wrong, if the loss is severe; otherwise empty."""
        return severe_loss(self.judged) or lost_output(self.sigmoids)

    @property
    def severity(self) -> float:
        """One figure for both rules, which is above `SEVERE_ERROR` if either finds the loss severe."""
        return max([self.error, *(report.rel_l2 * SEVERE_ERROR / LOST_ERROR for report in self.sigmoids)])


@dataclass(frozen=True)
class _Run:
    """The float model on one sample. Its `inputs` end with its choices."""

    inputs: list[np.ndarray]
    results: list[np.ndarray]


class LossProbe:
    """Compares variants of `graph` with the float model. `graph` is the model with the outputs that are measured.

    A small error can change a discrete choice, such as the boxes that survive NMS, and then the results cannot be
    compared. So each variant is given the float model's choices as inputs, and the scores behind them are measured.
    """

    def __init__(self, model: Graph, runner: Runner) -> None:
        self._runner = runner
        choosers = _discrete_choices(model)
        choices = [y for node in choosers for y in node.outputs]
        outputs = {name: y for name, y in model.outputs.items() if y.dtype == F32 and not y.fixed}
        judged = judged_tensors(model.outputs | _chosen_from(choosers))
        self._outputs, self._judged, tensors = set(outputs), set(judged), outputs | judged
        self._sigmoids = {name for name, y in outputs.items() if has_sigmoid(y)}
        given = {y: Value(y.type) for y in choices}
        mapping = dict(given)
        replay([node for node in ancestors(list(tensors.values())) if node not in choosers], mapping)
        self.graph = Graph([*model.inputs, *given.values()], {name: mapping.get(y, y) for name, y in tensors.items()})
        self._runs = self._run_float(Graph.positional(model.inputs, [*choices, *tensors.values()]), len(choices))

    @property
    def sample_count(self) -> int:
        return len(self._runs)

    def _run_float(self, graph: Graph, choices: int) -> list[_Run]:
        samples = self._runner.samples
        static = specialized(graph, samples[0])
        elements = sum(static.get(x, x).type.size or 0 for x in (*graph.inputs, *graph.results))
        samples = spread(samples, max(_MAX_KEPT_ELEMENTS // (elements or 1), 2))
        inputs = [sample.read() for sample in samples]
        results, runs = run_in_stages(graph, inputs, self._runner.executor), []
        for sample, given in zip(samples, inputs, strict=True):
            try:
                arrays = next(results)
            except ShapeError as error:
                raise UsageError(f"the model cannot run on {sample.origin}: {error}") from None
            if any(np.isnan(array).any() for array in arrays[choices:]):
                raise UsageError(f"the float model gives NaN on {sample.origin}")
            runs.append(_Run([*given, *arrays[:choices]], arrays[choices:]))
        return runs

    def measure(self, variant: Graph, samples: int | None = None) -> Loss:
        """`variant` is a rewriting of `graph`. It is run on at most that many samples."""
        runs = spread(self._runs, samples)
        results = run_in_stages(variant, (each.inputs for each in runs), self._runner.executor)
        # Each channel's weights have their own scale, so a small slice is not swamped by a large one. But the
        # relative error of a slice that is all but zero, such as a saturated state, has no bound and no meaning.
        meter = LossMeter(self.graph, by_slices=False)
        for each in runs:
            try:
                actual = next(results)
            except (ShapeError, StopIteration):  # an index inside a loop went astray: the rest counts as lost
                actual = [np.zeros_like(array) for array in each.results]
            meter.add(each.inputs, each.results, actual)
        reports = meter.reports()
        kinds = self._outputs, self._judged, self._sigmoids
        return Loss(*(tuple(report for report in reports if report.name in names) for names in kinds))


def _discrete_choices(model: Graph) -> dict[Node, None]:
    """The nodes that turn what the layers computed into positions or counts."""
    after_layers: set[Node | None] = set()
    choosers: dict[Node, None] = {}
    for node in model.nodes:
        follows = any(x.node in after_layers for x in node.inputs)
        if isinstance(node.op, _WEIGHTED) or (follows and not isinstance(node.op, ops.Shape)):
            after_layers.add(node)
        truncates = isinstance(node.op, ops.Cast) and node.inputs[0].dtype == F32 and node.output.dtype.kind in "iu"
        if follows and (truncates or isinstance(node.op, _DISCRETE)):
            choosers[node] = None
    return choosers


def _chosen_from(choosers: dict[Node, None]) -> dict[str, Value]:
    """An ArgMax stands for its own scores."""
    return {
        f"{node.name or type(node.op).__name__} input {i}": node.output if isinstance(node.op, ops.ArgReduce) else x
        for node in choosers
        for i, x in enumerate(node.inputs)
    }
