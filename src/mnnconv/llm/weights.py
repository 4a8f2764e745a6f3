"""A model's weights, one layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import F32, Const, Value
from mnnconv.ir.packed import PackedWeights
from mnnconv.llm.architecture import Architecture

#: [outputs, inputs], as float32 or as integers in blocks along the rows.
Matrix = np.ndarray | PackedWeights


@dataclass(frozen=True)
class Linear:
    weights: Matrix
    bias: np.ndarray | None = None

    def operands(self) -> tuple[Value, Value]:
        """The weights and the bias for `ops.Dense`."""
        weights = self.weights.value() if isinstance(self.weights, PackedWeights) else Const(self.weights)
        return weights, Const(np.zeros(self.weights.shape[0], F32) if self.bias is None else self.bias)


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x * x) + epsilon) * gamma."""

    gamma: np.ndarray
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Layer:
    """`blocks.forward` says how the parts are joined."""

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: Norm
    gate: Linear
    up: Linear
    down: Linear
    #: Over each head, before the rotation.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    #: Over a branch's result, before it is added to the residual stream.
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None

    def linears(self) -> dict[str, Linear]:
        """By field name, in the order in which they run."""
        return {name: part for name, part in vars(self).items() if isinstance(part, Linear)}

    def with_linears(self, linears: Mapping[str, Linear]) -> Layer:
        return Layer(**{**vars(self), **linears})


@dataclass(frozen=True, kw_only=True)
class Ends:
    """What comes before the first layer and after the last."""

    #: None if they are the weights of `head`.
    embeddings: Matrix | None
    #: Multiplies each row that is looked up.
    scale: np.ndarray
    norm: Norm
    head: Linear


@dataclass(frozen=True)
class Model:
    """Each call reads its weights anew, so only those that the caller holds are in memory."""

    architecture: Architecture
    layer: Callable[[int], Layer]
    ends: Callable[[], Ends]

    def converted(
        self, convert: Callable[[Matrix], Matrix], progress: Callable[[int, int], None]
    ) -> Iterator[tuple[int, Layer] | Ends]:
        """All parts in turn, with `convert` applied to each matrix."""

        def changed(linear: Linear) -> Linear:
            return replace(linear, weights=convert(linear.weights))

        count = len(self.architecture.layers)
        for index in range(count):
            progress(index, count + 1)
            layer = self.layer(index)
            yield index, layer.with_linears({name: changed(linear) for name, linear in layer.linears().items()})
        progress(count, count + 1)
        ends = self.ends()
        ends = replace(ends, embeddings=None if ends.embeddings is None else convert(ends.embeddings))
        ends = replace(ends, head=changed(ends.head))
        yield ends


def rows_of(matrix: Matrix, rows: np.ndarray | slice) -> np.ndarray:
    """Some rows, as floats."""
    if isinstance(matrix, np.ndarray):
        return matrix[rows]
    integers, scale, offset = matrix.integers[rows], matrix.scale[rows], matrix.offset[rows]
    return PackedWeights(integers, scale, offset, matrix.block, matrix.bits).floats()
