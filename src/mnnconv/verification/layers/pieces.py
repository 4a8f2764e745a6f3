"""A few ops of a graph, run apart from the rest, and how far their precision lets their result move."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.frontends.subgraph import MAX_PARAMETER
from mnnconv.ir import F32, Graph, Node, ShapeError, Type, Value, ancestors, constant, ops, replay, rewrite
from mnnconv.metrics.meter import ErrorMeter
from mnnconv.metrics.parts import Partition
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.executor import Executor
from mnnconv.schema import packing
from mnnconv.schema import tables as t

# Relative errors of one number. That of float32 allows for the several roundings of a kernel.
SINGLE, HALF, BYTE = 2.0**-20, 2.0**-12, 2.0**-7


@dataclass(frozen=True)
class Piece:
    """The `nodes` that compute `result` from `reads`."""

    nodes: tuple[Node, ...]
    reads: tuple[Value, ...]
    result: Value

    @staticmethod
    def ending_at(result: Value, given: Container[Value]) -> Piece:
        return Piece.making([result], given)

    @staticmethod
    def making(results: Sequence[Value], given: Container[Value]) -> Piece:
        """A piece that computes all of `results`. Its `result` is the last."""
        wanted = set(results)
        nodes = tuple(ancestors(results, lambda x: x.fixed or (x in given and x not in wanted)))
        made = set(nodes)
        inputs = (x for node in nodes for x in node.inputs if not x.fixed)
        reads = (x for x in inputs if x in given or x.node not in made)
        return Piece(nodes, tuple(dict.fromkeys(reads)), results[-1])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.nodes if node.name))

    def applied(self, arguments: Sequence[Value]) -> Value:
        """Its result from other values."""
        return self.replayed(arguments)[self.result]

    def replayed(self, arguments: Sequence[Value]) -> dict[Value, Value]:
        """What each of its values becomes. An input that was on an int8 grid is put back on it."""
        given = {x: _rounded_like(x, argument) for x, argument in zip(self.reads, arguments, strict=True)}
        mapping = dict(given)
        for node in self.nodes:
            replay([node], mapping)
            mapping |= {y: given[y] for y in node.outputs if y in given}
        return mapping

    def run(
        self, arrays: Mapping[Value, np.ndarray], backends: Sequence[Backend], noise: Noise | None = None
    ) -> np.ndarray | None:
        """None if the arrays do not fit it."""
        given = [arrays[x] for x in self.reads]
        inputs = [Value(Type.of(array)) for array in given]
        try:
            graph = Graph.positional(inputs, [self.applied(inputs)])
            if noise:
                graph, given = noise.added(graph, given)
            return Executor(graph, backends).run(given)[0]
        except ShapeError:
            return None


def _rounded_like(model: Value, x: Value) -> Value:
    if isinstance(model.op, ops.Dequantize) and all(parameter.fixed for parameter in model.inputs[1:]):
        return model.op(ops.Quantize(model.op.axis)(x, *model.inputs[1:]), *model.inputs[1:])
    return x


@dataclass(frozen=True)
class Noise:
    """Relative errors: `floats` of every float, and `weights` of the compressed weights of the ops so named."""

    floats: float
    weights: Mapping[str, float]
    strength: float = 1.0  # at 0, it only leaves the activations float

    @staticmethod
    def of(path: Path, floats: float) -> Noise:
        weights = {}
        for op in schema.load(path).oplists:
            if (
                isinstance(op.main, t.Convolution2D)
                and (table := op.main.quanParameter)
                and packing.has_integers(table)
            ):
                groups = packing.unpack(table)
                size = np.square(groups.floats(), dtype=float).mean()
                weights[op.name or ""] = math.sqrt(np.square(groups.scale, dtype=float).mean() / 12 / (size or 1))
        return Noise(floats, weights)

    def added(self, graph: Graph, arrays: Sequence[np.ndarray]) -> tuple[Graph, list[np.ndarray]]:
        """An equally good rounding of the same model: each number moves by its error, and activations stay float."""
        rng = np.random.default_rng(0)

        def moved(array: np.ndarray, error: float) -> np.ndarray:
            if array.dtype != F32:
                return array
            with np.errstate(over="ignore"):
                return np.asarray(array * (1 + self.strength * error * rng.standard_normal(array.shape, F32)))

        def loosened(node: Node) -> Value | Sequence[Value] | None:
            if node.output.fixed:
                return None
            if (
                isinstance(node.op, ops.Dequantize)
                and isinstance(node.inputs[0].op, ops.Quantize)
                and node.inputs[2].fixed
            ):
                y, zero = _unclipped(node.inputs[0].inputs[0]), np.asarray(constant(node.inputs[2]))
                return ops.RELU(y) if (zero == np.iinfo(zero.dtype).min).all() else y  # the range stood for a ReLU
            weights = {x: np.asarray(constant(x)) for x in node.inputs if is_weights(x)}
            return node.op.apply(*(moved(weights[x], self._error(node, x)) if x in weights else x for x in node.inputs))

        return rewrite(graph, loosened), [moved(array, self.floats) for array in arrays]

    def _error(self, node: Node, x: Value) -> float:
        if node.name in self.weights and x.rank > 1:
            return self.weights[node.name]
        if any(isinstance(maker.op, ops.Dequantize) for maker in ancestors([x])):
            return BYTE
        array = np.asarray(constant(x))
        with np.errstate(over="ignore"):
            return HALF if np.array_equal(array.astype(np.float16), array) else self.floats


def is_weights(x: Value) -> bool:
    return x.fixed and x.dtype == F32 and (x.type.size or 0) > MAX_PARAMETER


def _unclipped(y: Value) -> Value:
    """Without the clip that keeps it in a narrowed range of integers. One that starts at zero is also a ReLU."""
    if isinstance(y.op, ops.Conv | ops.Dense) and y.op.act:
        return replace(y.op, act=ops.RELU if y.op.act.low == 0 else None)(*y.inputs)
    return y.inputs[0] if isinstance(y.op, ops.Clip) and y.op.low else y


@dataclass(frozen=True, order=True)
class Distance:
    """`rel_l2` is that of the worst `part`. Both figures are infinite if the shapes differ, or only ours is NaN."""

    rel_l2: float = math.inf
    max_error: float = math.inf
    part: str = ""

    @staticmethod
    def between(ours: np.ndarray | None, theirs: np.ndarray | None, partition: Partition | None = None) -> Distance:
        """An inner tensor may hold NaNs that are masked later, and either kind of largest number in a mask."""
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return Distance()
        if np.array_equal(ours, theirs):
            return Distance(0.0, 0.0)
        if not (np.isfinite(theirs).all() and np.isfinite(ours).all()):
            ours, theirs = np.nan_to_num(ours, nan=np.nan), np.nan_to_num(theirs, nan=np.nan)
        meter = ErrorMeter()
        meter.add(ours, theirs, partition)
        worst = meter.worst()
        return (
            Distance(worst.rel_l2, float(meter.whole.max_error), worst.part) if worst.rel_l2 < math.inf else Distance()
        )

    @property
    def figure(self) -> float | None:
        """The relative L2 as a report has it."""
        return self.rel_l2 if math.isfinite(self.rel_l2) else None
