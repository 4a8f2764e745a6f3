"""Whether a file's outputs survive float16, and if not, the first layer that spoils them.

A large error in a layer proves nothing: a mask of -1e9 saturates and still masks. So the layer is found by its effect.
It is the first one such that the outputs fail when it and all before it run in float16, and the rest in float32.
"""

from __future__ import annotations

import bisect
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from mnnconv.ir import F32, Graph, Node, ShapeError
from mnnconv.metrics.comparison import FLOAT16_REL_L2, QUANTIZED_FLOAT16_REL_L2, Comparison, Tolerance, compare
from mnnconv.metrics.meter import ErrorMeter
from mnnconv.metrics.parts import OutputParts
from mnnconv.verification.float16 import arithmetic
from mnnconv.verification.float16.arithmetic import LARGEST, SMALLEST_NORMAL
from mnnconv.verification.float16.simulator import Simulator
from mnnconv.verification.oracle import is_quantized

log = logging.getLogger(__name__)

Cause = Literal["overflow", "underflow", "drift"]

# One layer's rounding stays below this relative L2.
_ROUNDING = 1e-2


@dataclass(frozen=True)
class Culprit:
    """`layer` and `op` are the name and the type of an op of the file."""

    layer: str
    op: str
    cause: Cause
    explanation: str


@dataclass(frozen=True)
class Peak:
    """The largest magnitude that a layer computes in float32."""

    layer: str
    value: float

    @property
    def overflows(self) -> bool:
        return self.value > LARGEST


@dataclass(frozen=True)
class Simulation:
    """`outputs` compares the float16 run with the float32 one; `failure` is what kept it from ending."""

    limit: float
    outputs: tuple[Comparison, ...]
    failure: str
    culprit: Culprit | None
    peak: Peak | None

    @property
    def passed(self) -> bool:
        return not self.failure and all(output.passed for output in self.outputs)

    def failures(self) -> Iterator[str]:
        if self.failure:
            yield f"in simulated float16, {self.failure}"
        yield from (f"{y.name!r} in simulated float16: {y.failure}" for y in self.outputs if not y.passed)


def default_limit(graph: Graph) -> float:
    return QUANTIZED_FLOAT16_REL_L2 if is_quantized(graph) else FLOAT16_REL_L2


def simulate(path: Path, feeds: Mapping[str, np.ndarray], limit: float | None = None) -> Simulation:
    """`limit` is on the relative L2 of each output: by default 5e-2, or 0.15 for a quantized file."""
    log.info("Simulating float16")
    trials = _Trials(Simulator(path, feeds), limit)
    candidates = trials.simulator.candidates
    outputs, failure = trials.compare(candidates)
    culprit = None
    if failure or not all(output.passed for output in outputs):
        log.info("Looking for the first layer that float16 spoils")
        first = bisect.bisect_left(range(len(candidates) - 1), True, key=lambda i: trials.fails(candidates[: i + 1]))
        culprit = _explain(trials, candidates[first]) if trials.is_comparable else None
    return Simulation(trials.limit, outputs, failure, culprit, trials.peak)


class _Trials:
    """Runs with some nodes in float16, each held to the run with none."""

    def __init__(self, simulator: Simulator, limit: float | None) -> None:
        self.simulator = simulator
        self.peak: Peak | None = None
        self._quantized = is_quantized(simulator.graph)
        self.limit = default_limit(simulator.graph) if limit is None else limit
        self._candidates = set(simulator.candidates)
        self._exact = simulator.run(watch=self._note_peak)
        self._partitions = OutputParts(simulator.graph).at([array.shape for array in simulator.inputs])
        self.is_comparable = not any(np.isnan(array).any() for array in self._exact.values())

    def _note_peak(self, node: Node, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        if node in self._candidates and not node.op.copies:
            value = _largest(results)
            if self.peak is None or value > self.peak.value:
                self.peak = Peak(node.name, value)

    def compare(self, halves: Collection[Node]) -> tuple[tuple[Comparison, ...], str]:
        try:
            results = self.simulator.run(halves)
        except ShapeError as error:
            return (), f"the run fails: {error}"
        tolerance = Tolerance(self.limit)
        outputs = (
            compare(name, results[name], exact, tolerance, self._partitions.get(name), self._quantized)
            for name, exact in self._exact.items()
        )
        return tuple(outputs), ""

    def fails(self, halves: Collection[Node]) -> bool:
        outputs, failure = self.compare(halves)
        return bool(failure) or not all(output.passed for output in outputs)


class _Examination:
    """Watches one node in a float32 run, and gives it the same inputs in float16."""

    def __init__(self, node: Node, file_op: str) -> None:
        self.node, self.file_op = node, file_op
        self.meter = ErrorMeter()
        self.largest_input = self.largest_result = 0.0
        self.faintest_input = math.inf  # the least of the inputs' largest magnitudes

    def __call__(self, node: Node, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        if node is self.node:
            halves = [arithmetic.saturated(array) if array.dtype == F32 else array for array in inputs]
            self.meter.add(arithmetic.compute(node, halves, self.file_op)[0], results[0])
            magnitudes = [_largest([array]) for array in inputs]
            self.largest_input = max(self.largest_input, *magnitudes)
            self.faintest_input = min([self.faintest_input, *filter(None, magnitudes)])
            self.largest_result = max(self.largest_result, _largest(results))


def _explain(trials: _Trials, node: Node) -> Culprit:
    seen = _Examination(node, trials.simulator.file_op(node))
    trials.simulator.run(watch=seen)
    cause, explanation = _out_of_range(seen) or ("drift", _drift(seen, alone=trials.fails([node])))
    return Culprit(node.name, seen.file_op, cause, explanation)


def _out_of_range(seen: _Examination) -> tuple[Cause, str] | None:
    if seen.largest_input > LARGEST:
        return "overflow", f"it reads {seen.largest_input:.3g}, and float16 ends at {LARGEST:g}"
    if seen.largest_result > LARGEST:
        return "overflow", f"it computes {seen.largest_result:.3g}, and float16 ends at {LARGEST:g}"
    if math.isinf(seen.meter.whole.rel_l2) and seen.largest_result > math.sqrt(LARGEST):
        return "overflow", f"a step inside it exceeds {LARGEST:g}, where float16 ends"
    below = f"and float16 loses digits below {SMALLEST_NORMAL:.1e}"
    if seen.faintest_input < SMALLEST_NORMAL:
        return "underflow", f"one of its inputs is at most {seen.faintest_input:.3g}, {below}"
    if 0 < seen.largest_result < SMALLEST_NORMAL:
        return "underflow", f"it computes at most {seen.largest_result:.3g}, {below}"
    return None


def _drift(seen: _Examination, alone: bool) -> str:
    error = seen.meter.worst().rel_l2
    if error > _ROUNDING:
        return f"float16 has too few digits for it: from exact inputs, it is off by a relative L2 of {error:.1e}"
    if alone:
        return f"its own relative L2 is only {error:.1e}, but the layers after it magnify that"
    return f"its own relative L2 is {error:.1e}; with the rounding of the layers before it, the outputs pass the limit"


def _largest(arrays: Sequence[np.ndarray]) -> float:
    floats = [array for array in arrays if array.dtype == F32]
    return max((float(np.abs(array).max(initial=0, where=np.isfinite(array))) for array in floats), default=0.0)
