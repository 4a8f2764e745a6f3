"""Measuring what changed weights do to a model's outputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.data.samples import Sample, spread
from mnnconv.errors import UsageError
from mnnconv.ir import F32, Graph, Node, ShapeError, Value, ancestors, ops, replay
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.quantize.inference import Runner, run
from mnnconv.quantize.loss import LossMeter
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.severity import judged_tensors

_DISCRETE = (ops.ArgReduce, ops.TopK, ops.NonZero, ops.NonMaxSuppression, FixedSizeNMS)
_WEIGHTED = (ops.Conv, ops.ConvTranspose, ops.Dense, ops.Recurrent, ops.Control)
# The float model's inputs and results are kept in memory, for as many samples as fit in this.
_MAX_KEPT_BYTES = 1 << 26


@dataclass(frozen=True)
class Loss:
    """Of the float outputs, and of the tensors that `severity` judges. An output may be among both."""

    outputs: tuple[OutputReport, ...] = ()
    judged: tuple[OutputReport, ...] = ()

    @property
    def error(self) -> float:
        return max((report.rel_l2 for report in self.judged), default=0.0)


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
        given = {y: Value(y.type) for y in choices}
        mapping = dict(given)
        replay([node for node in ancestors(list(tensors.values())) if node not in choosers], mapping)
        self.graph = Graph([*model.inputs, *given.values()], {name: mapping.get(y, y) for name, y in tensors.items()})
        self._runs = self._run_float(Graph.positional(model.inputs, [*choices, *tensors.values()]), len(choices))

    @property
    def sample_count(self) -> int:
        return len(self._runs)

    def _run_float(self, graph: Graph, choices: int) -> list[_Run]:
        executor, samples = self._runner.executor(graph), self._runner.samples

        def float_run(sample: Sample) -> _Run:
            arrays = run(executor, sample)
            if any(np.isnan(array).any() for array in arrays[choices:]):
                raise UsageError(f"the float model gives NaN on {sample.origin}")
            return _Run([*sample.read(), *arrays[:choices]], arrays[choices:])

        first = float_run(samples[0])
        others = _MAX_KEPT_BYTES // (1 + sum(array.nbytes for array in (*first.inputs, *first.results))) - 1
        return [first, *map(float_run, spread(samples[1:], max(others, 1)))]

    def measure(self, variant: Graph, samples: int | None = None) -> Loss:
        """`variant` is a rewriting of `graph`. It is run on at most that many samples."""
        executor = self._runner.executor(variant)
        # Each channel's weights have their own scale, so a small slice is not swamped by a large one. But the
        # relative error of a slice that is all but zero, such as a saturated state, has no bound and no meaning.
        meter = LossMeter(self.graph, by_slices=False)
        for each in spread(self._runs, samples):
            try:
                results = executor.run(each.inputs)
            except ShapeError:  # an index inside a loop went astray: everything is lost
                results = [np.zeros_like(array) for array in each.results]
            meter.add(each.inputs, each.results, results)
        reports = meter.reports()
        outputs = tuple(report for report in reports if report.name in self._outputs)
        return Loss(outputs, tuple(report for report in reports if report.name in self._judged))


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
