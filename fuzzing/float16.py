"""Tells the error of float16 arithmetic itself from a fault in stock MNN at low precision.

The graph is evaluated several times with every float tensor disturbed by as much as float16 rounds it (Monte Carlo
arithmetic). How far the outputs then move is what float16 alone can do to them, be it through cancellation or through
a comparison that flips. A result is at fault if it is several times as far off as the worst of those evaluations.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mnnconv.errors import MnnconvError
from mnnconv.ir import F32, Const, Graph, Node, Op, ShapeError, Value, ops

Arrays = Mapping[str, np.ndarray]

LARGEST = float(np.finfo(np.float16).max)
#: The gap between float16 numbers, relative to their size, and between the smallest ones.
RELATIVE_GAP, SMALLEST_GAP = 2.0**-10, 2.0**-24
TRIALS = 8
#: Stock rounds several times inside an op, where a trial disturbs only its result.
MARGIN = 4

_PRODUCTS = (ops.Conv, ops.ConvTranspose, ops.Dense, ops.MatMul)


class OutOfRange(Exception):
    """The graph's meaning has a finite number that float16 cannot hold, or an input is infinite."""


def faults(graph: Graph, inputs: Arrays, results: Arrays, expected: Arrays) -> dict[str, str]:
    """What is wrong with each of `results` that float16 does not explain. Raises `OutOfRange` if it cannot tell."""
    errors = {name: _distance(results[name], array) for name, array in expected.items()}
    allowed = {name: MARGIN * _distance(_rounded_away(array), array) for name, array in expected.items()}
    for name in expected:
        allowed[name] += _one_step(graph.outputs[name])
    for seed in range(TRIALS):
        if all(errors[name] <= allowed[name] for name in expected):
            break
        disturbed = _Trial(seed).outputs(graph, inputs)
        for name, array in expected.items():
            allowed[name] = max(allowed[name], MARGIN * _distance(disturbed[name], array))
    return {
        name: f"off by {errors[name]:.3g}, float16 explains {allowed[name]:.3g}, and its norm is {_size(array):.3g}"
        for name, array in expected.items()
        if errors[name] > allowed[name]
    }


def _one_step(y: Value) -> float:
    """Any rounding can move one element of a quantized output by a step, too rarely for the trials to meet it."""
    scale = y.inputs[1] if isinstance(y.op, ops.Dequantize) else None
    return float(scale.array.max()) if isinstance(scale, Const) else 0.0


def _size(array: np.ndarray) -> float:
    array = np.asarray(array, np.float64)
    return float(np.linalg.norm(array[np.isfinite(array)]))


def _distance(actual: np.ndarray | None, expected: np.ndarray) -> float:
    """The L2 distance. Stock may give float16's largest number for an infinity, and anything for a NaN."""
    if actual is None or np.shape(actual) != np.shape(expected):
        return np.inf
    defined = ~np.isnan(expected)
    actual, wanted = (np.asarray(array, np.float64)[defined] for array in (actual, expected))
    if np.asarray(expected).dtype.kind == "f":
        actual, wanted = np.clip(actual, -LARGEST, LARGEST), np.clip(wanted, -LARGEST, LARGEST)
    return float(np.nan_to_num(np.linalg.norm(actual - wanted), nan=np.inf, posinf=np.inf))


def _gaps(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), np.maximum(np.abs(array) * RELATIVE_GAP, SMALLEST_GAP), 0)


def _rounded_away(array: np.ndarray) -> np.ndarray:
    """An output with the error of its own last rounding."""
    array = np.asarray(array)
    return array + _gaps(array) / 2 if array.dtype.kind == "f" else array


def _rounds_partial_sums(op: Op) -> bool:
    """A reduction sums in float32, but one axis at a time."""
    if isinstance(op, ops.Reduce):
        return op.kind in ("sum", "mean") and len(op.axes) > 1
    return isinstance(op, _PRODUCTS)


class _Trial:
    """One evaluation. The first rounds to the nearest float16, which makes near ties equal; the others add noise."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed) if seed else None

    def outputs(self, graph: Graph, inputs: Arrays) -> dict[str, np.ndarray | None]:
        """An output is None if a disturbance changed a shape or an index so that the graph cannot go on."""
        if any(np.isinf(array).any() for array in inputs.values()):  # stock makes it 65504
            raise OutOfRange
        try:
            with np.errstate(all="ignore"):
                arrays = self._run(graph, [np.asarray(inputs[x.name], x.dtype) for x in graph.inputs])
        except (MnnconvError, ShapeError, IndexError, ValueError):
            return dict.fromkeys(graph.outputs)
        return dict(zip(graph.outputs, arrays, strict=True))

    def _run(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = dict(zip(graph.inputs, map(self._disturbed, arrays), strict=True))
        for node in graph.nodes:
            operands = [self._operand(node, x) if isinstance(x, Const) else values[x] for x in node.inputs]
            values.update(zip(node.outputs, self._compute(node, operands), strict=True))
        return [y.array if isinstance(y, Const) else values[y] for y in graph.results]

    def _operand(self, node: Node, x: Const) -> np.ndarray:
        """A constant that float16 cannot hold stays as it is: writing it in a form that survives is our job."""
        if x.dtype != F32 or isinstance(node.op, ops.Resize):  # the scales of a resize decide a shape
            return x.array
        rounded = x.array.astype(np.float16).astype(F32)
        return np.where(np.abs(rounded - x.array) <= np.abs(x.array) * RELATIVE_GAP, rounded, x.array)

    def _compute(self, node: Node, operands: list[np.ndarray]) -> Sequence[np.ndarray]:
        op = node.op
        if isinstance(op, ops.Control):
            return op.run(self._run, *operands)
        results = op.compute(operands)
        if op.copies:
            return results
        if self._random and node.types[0].dtype == F32 and _rounds_partial_sums(op):
            (magnitudes,) = op.compute([np.abs(array) for array in operands])
            results = ((results[0] + self._noise(magnitudes) / 2).astype(F32),)
        return [self._disturbed(array) for array in results]

    def _disturbed(self, array: np.ndarray) -> np.ndarray:
        if array.dtype != F32:
            return array
        if (np.abs(array[np.isfinite(array)]) > LARGEST).any():
            raise OutOfRange
        rounded = array.astype(np.float16).astype(F32)
        if self._random is None:
            return rounded
        return np.where(rounded == array, array, array + self._noise(array)).astype(F32)

    def _noise(self, array: np.ndarray) -> np.ndarray:
        assert self._random
        return _gaps(array) * self._random.uniform(-1, 1, array.shape)
