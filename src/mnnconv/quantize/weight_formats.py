"""The weights of a model that compression can shrink, and each one at every width that it may get."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Value, constant, ops, rewrite
from mnnconv.ir.packed import MIN_PACKED_SIZE, PackedWeights, fits_float16
from mnnconv.quantize import compensation, rounding
from mnnconv.quantize.layer_inputs import LayerInputs, groups_of
from mnnconv.schema.packing import MAX_HALF
from mnnconv.schema.weights import MIN_FLOAT16_WEIGHTS, comes_from_integers

FLOAT16, FLOAT32 = 16, 32

# Smaller lookup tables are not worth their error.
_MIN_TABLE_SIZE = 1 << 14
_LAYERS = (ops.Conv, ops.ConvTranspose, ops.Dense)
# The parameters of these lie in their op's table, which holds float32 only.
_FLOAT32_PARAMETERS = (*_LAYERS, ops.PerChannel, ops.LayerNorm, ops.GroupNorm, ops.Quantize, ops.Dequantize)


@dataclass(frozen=True)
class Format:
    """How to store weights: as integers of 2 to 8 `bits`, in 16 for float16, or in 32."""

    bits: int
    #: How many input channels share a scale; None for all of them.
    block: int | None = None
    asymmetric: bool = True
    hqq: bool = False


class Stored(NamedTuple):
    value: Value
    #: What its layer's bias gains, to make up for the mean error.
    shift: np.ndarray | None = None


@dataclass(eq=False)
class Weights:
    """One tensor, however many nodes read it. A "constant" is any other large one, which can only become float16."""

    value: Value
    kind: Literal["layer", "table", "constant"]
    #: Of the nodes that read it.
    names: list[str] = field(default_factory=list)
    #: Whether its layer takes a scale for a block of input channels.
    takes_blocks: bool = True
    #: The width in which the source holds it.
    source_bits: int = FLOAT32
    #: The largest magnitude.
    peak: float = 0.0
    #: The convolution or dense layer that alone reads it, if that is in no subgraph, and what it meets there.
    layer: Node | None = None
    inputs: LayerInputs | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.type.sizes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def floats(self) -> np.ndarray:
        return np.asarray(constant(self.value))

    def widths(self) -> list[int]:
        """Those that can hold it, up to the source's, which leaves it as it is."""
        integers = range(2, 9) if self.kind != "constant" and self.peak <= np.finfo(F32).max / 2 else ()
        halves = [FLOAT16] if self.peak <= MAX_HALF and self.size >= MIN_FLOAT16_WEIGHTS else []
        return [bits for bits in (*integers, *halves) if bits < self.source_bits] + [self.source_bits]

    def block(self, format: Format) -> int:
        """The input channels that share a scale."""
        fits = format.block and self.takes_blocks and self.shape[1] % format.block == 0
        return format.block if format.block and fits else self.shape[1]

    def stored_bytes(self, format: Format) -> int:
        data = self.size * format.bits // 8
        if format.bits >= FLOAT16:
            return data
        scales = self.shape[0] * self.shape[1] // self.block(format)
        if self.kind == "table":  # whole integers to a byte
            data = self.size // (8 // format.bits)
        bytes_of_a_scale, table_of_values = 8 if format.asymmetric else 4, 2**format.bits
        return data + scales * bytes_of_a_scale + table_of_values

    def stored_as(self, format: Format) -> Stored:
        """With `inputs`, integers are compensated within their spans, and the bias is corrected if they are centred."""
        if format.bits == self.source_bits:
            return Stored(self.value)
        floats = self.floats()
        if format.bits == FLOAT16:
            return Stored(Const(floats.astype(np.float16)))
        block = (1, self.block(format), *self.shape[2:])
        packed = rounding.to_blocks(floats, block, format.bits, asymmetric=format.asymmetric, hqq=format.hqq)
        if self.layer is None or self.inputs is None:
            return Stored(packed.value())
        rows = floats.reshape(groups_of(self.layer), -1, floats[0].size)
        if self.inputs.span > 1:
            packed = compensation.improved(packed, rows, self.inputs)
        if not self.inputs.centred:
            return Stored(packed.value())
        lost = rows - packed.floats().reshape(rows.shape)
        return Stored(packed.value(), (self.inputs.mean() @ lost.mT).reshape(-1))


def with_weights(graph: Graph, stored: Mapping[Weights, Stored]) -> Graph:
    """`graph` with these in place of the weights, in its subgraphs too."""
    replacements = {weights.value: each for weights, each in stored.items()}

    def replaced(node: Node) -> Sequence[Value] | None:
        if replacements.keys().isdisjoint(node.inputs):
            return None
        inputs = [replacements[x].value if x in replacements else x for x in node.inputs]
        for shift in (replacements[x].shift for x in node.inputs if x in replacements):
            if shift is not None:
                inputs[2] = Const(np.asarray(constant(inputs[2])) + shift)
        return node.op.apply(*inputs)

    return rewrite(graph, replaced)


def find_weights(graph: Graph) -> list[Weights]:
    """In the order in which the model first reads them. The integer weights of an int8 model are left out."""
    is_int8 = any(isinstance(node.op, ops.Quantize) for node in graph.all_nodes())
    found: dict[Value, Weights] = {}
    for node in graph.all_nodes():
        for value, kind in _weights_of(node):
            weights = found.setdefault(value, Weights(value, kind))
            if weights.kind == "constant" or kind == "layer":
                weights.kind = kind
            weights.names.append(node.name or type(node.op).__name__)
            if isinstance(node.op, ops.ConvTranspose) or (isinstance(node.op, ops.Conv) and node.op.groups > 1):
                weights.takes_blocks = False
    readers = Counter(x for node in graph.all_nodes() for x in node.inputs)
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv | ops.Dense) and (own := found.get(node.inputs[1])):
            own.layer = node if own.kind == "layer" and readers[own.value] == 1 else None
    return [weights for weights in found.values() if _survey(weights, is_int8)]


def _weights_of(node: Node) -> Iterator[tuple[Value, Literal["layer", "table", "constant"]]]:
    for position, x in enumerate(node.inputs if node.types and not node.output.fixed else ()):
        if not x.fixed or x.dtype != F32 or not (size := x.type.size):
            continue
        looked_up = isinstance(node.op, ops.Gather) and node.op.axis == 0 and x.rank == 2
        if isinstance(node.op, _LAYERS) and position == 1 and node.inputs[2].fixed:
            yield x, "layer"
        elif looked_up and size >= _MIN_TABLE_SIZE and x.dim(1) >= 16:
            yield x, "table"
        elif isinstance(x, Const) and size >= MIN_PACKED_SIZE and not isinstance(node.op, _FLOAT32_PARAMETERS):
            yield x, "constant"


def _survey(weights: Weights, is_int8: bool) -> bool:
    """Fill in what the numbers tell, and say whether compression may change them."""
    if packed := PackedWeights.of(weights.value):
        weights.source_bits = packed.bits
        return not is_int8
    if comes_from_integers(weights.value):
        return False
    array = weights.floats()
    weights.peak = float(np.maximum(array.max(), -array.min()))
    weights.source_bits = FLOAT16 if fits_float16(array) else FLOAT32
    # Whole numbers outside a layer are positions or counts, which must stay exact.
    return weights.kind == "layer" or not (_are_whole(array.flat[:64]) and _are_whole(array))


def _are_whole(array: np.ndarray) -> bool:
    return np.array_equal(array, np.rint(array))
