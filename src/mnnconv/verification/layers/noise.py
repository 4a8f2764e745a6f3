"""Another rounding of the same model, which shows how far its precision lets a result move."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.frontends.subgraph import MAX_PARAMETER
from mnnconv.ir import F32, Graph, Node, Value, ancestors, constant, ops, rewrite
from mnnconv.ir.types import product
from mnnconv.runtime.options import GPU_BACKENDS
from mnnconv.schema import packing
from mnnconv.schema import tables as t

# Relative errors of one number. That of float32 allows for the several roundings of a kernel.
SINGLE, HALF, BYTE = 2.0**-20, 2.0**-12, 2.0**-7
# Those of a backend's half precision. The CPU's is that of bfloat16.
HALF_ARITHMETIC = {"cpu": 2.0**-8, **dict.fromkeys(GPU_BACKENDS, 4 * HALF)}
# Of one addition in float32. A sum of n terms in a row is off by about the root of n times this.
_ROUNDING = 2.0**-24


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
                mean_square = np.square(groups.floats(), dtype=float).mean()
                variance = np.square(groups.scale, dtype=float).mean() / 12  # of rounding to a uniform step
                weights[op.name or ""] = math.sqrt(variance / (mean_square or 1))
        return Noise(floats, weights)

    def added(self, graph: Graph, arrays: Sequence[np.ndarray]) -> tuple[Graph, list[np.ndarray]]:
        """An equally good rounding of the same model: each number moves by its error, and activations stay float."""
        rng = np.random.default_rng(0)

        def moved(array: np.ndarray, error: float) -> np.ndarray:
            if array.dtype != F32:
                return array
            with np.errstate(over="ignore"):
                return np.asarray(array * (1 + self.strength * error * rng.standard_normal(array.shape, F32)))

        def disturbed(node: Node) -> Value | Sequence[Value] | None:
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

        error = max(self.floats, _ROUNDING * math.sqrt(max(map(_averaged, graph.nodes), default=1)))
        return rewrite(graph, disturbed), [moved(array, error) for array in arrays]

    def _error(self, node: Node, x: Value) -> float:
        if node.name in self.weights and x.rank > 1:
            return self.weights[node.name]
        if any(isinstance(maker.op, ops.Dequantize) for maker in ancestors([x])):
            return BYTE
        array = np.asarray(constant(x))
        with np.errstate(over="ignore"):
            return HALF if np.array_equal(array.astype(np.float16), array) else self.floats


def _averaged(node: Node) -> int:
    """How many numbers a normalisation sums for a mean. It magnifies their rounding where they lie close to that."""
    shape = node.inputs[0].shape if node.inputs else ()
    match node.op:
        case ops.LayerNorm(axis=axis):
            return product(shape[axis:]) or 1
        case ops.GroupNorm(groups=groups):
            return (product(shape[1:]) or groups) // groups
    return 1


def is_weights(x: Value) -> bool:
    return x.fixed and x.dtype == F32 and (x.type.size or 0) > MAX_PARAMETER


def _unclipped(y: Value) -> Value:
    """Without the clip that keeps it in a narrowed range of integers. One that starts at zero is also a ReLU."""
    if isinstance(y.op, ops.Conv | ops.Dense) and y.op.act:
        return replace(y.op, act=ops.RELU if y.op.act.low == 0 else None)(*y.inputs)
    return y.inputs[0] if isinstance(y.op, ops.Clip) and y.op.low else y
