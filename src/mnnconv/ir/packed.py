"""Packed weights: constants that are stored in fewer than 32 bits each.

Integers lie under a `Dequantize`, and `PackedWeights` is their form as arrays. Float16 weights need no op: they are
float32 constants that float16 holds exactly, which `fits_float16` tells.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mnnconv.ir import ops
from mnnconv.ir.graph import Graph, ancestors, constant
from mnnconv.ir.op import Op
from mnnconv.ir.rewrite import rewrite
from mnnconv.ir.types import F32, I8, I32, U8, Type, require
from mnnconv.ir.value import Const, Node, Value

#: Smaller constants are thresholds, scales and anchors, on which packing saves next to nothing.
MIN_PACKED_SIZE = 1024
#: With fewer weights than this to a block, the scales and the offsets would cost about as much as floats.
MIN_BLOCK_SIZE = 4
#: The ops that packed weights pass through.
MOVES = (ops.Transpose, ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Slice, ops.Concat, ops.Gather)

_FLOAT16_CHUNK = 1 << 16

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class PackedWeights:
    """`integers * scale + offset`, with one scale and one offset for each block of the shape `block`.

    The integers are int8, within the signed range of `bits`. The last block along an axis may be short.
    """

    integers: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    block: Sizes
    bits: int
    half_scales: bool = False

    @staticmethod
    def of(weights: Value) -> PackedWeights | None:
        """`weights`, if they are dequantized bytes that depend on constants alone, however they were moved since."""
        if not weights.fixed or weights.dtype != F32 or not weights.rank or not weights.type.size:
            return None
        found: dict[Value, PackedWeights] = {}
        for node in ancestors([weights], stop=lambda x: x.dtype != F32):
            if isinstance(node.op, ops.Dequantize):
                packed = _dequantized(node.op, node.inputs)
            elif isinstance(node.op, MOVES) and all(x in found for x in node.inputs[node.op.data]):
                packed = _moved(node, [found[x] for x in node.inputs[node.op.data]])
            else:
                packed = None
            if packed:
                found[node.output] = packed
        return found.get(weights)

    @property
    def shape(self) -> Sizes:
        return self.integers.shape

    @property
    def symmetric(self) -> bool:
        return not self.offset.any()

    def value(self) -> Value:
        op = ops.Dequantize(bits=self.bits, block=self.block, half_scales=self.half_scales)
        return op(self.integers, self.scale, np.int8(0), np.float32(0) if self.symmetric else self.offset)

    def floats(self) -> np.ndarray:
        return np.asarray(constant(self.value()))

    def with_block(self, block: Sizes) -> PackedWeights:
        """The same numbers in smaller blocks, each of which must lie within one of the present ones."""
        owners = [np.arange(0, size, new) // old for size, new, old in zip(self.shape, block, self.block, strict=True)]
        index = np.ix_(*owners)
        return replace(self, scale=self.scale[index], offset=self.offset[index], block=block)

    def padded(self) -> PackedWeights:
        """With further integers at the end of each axis, so that every block is whole."""
        widths = [(0, -size % extent) for size, extent in zip(self.shape, self.block, strict=True)]
        return replace(self, integers=np.pad(self.integers, widths)) if np.any(widths) else self

    def scaled(self, factors: np.ndarray) -> PackedWeights:
        """With each entry of the first axis multiplied by its factor."""
        rows = self.with_block((1, *self.block[1:]))
        factors = factors.astype(F32).reshape(-1, *[1] * (len(self.shape) - 1))
        return replace(rows, scale=rows.scale * factors, offset=rows.offset * factors)


@dataclass(frozen=True)
class Nibbles(Op):
    """(bytes): their halves, the high one first, as uint8 of `shape`. It keeps 4-bit weights as a file holds them."""

    shape: Sizes

    folds = False

    def infer(self, data: Value) -> Type:
        require(data.dtype == U8 and 2 * (data.type.size or 0) == math.prod(self.shape), "its weights do not fit it")
        return Type(U8, self.shape)

    def eval(self, data: np.ndarray) -> np.ndarray:
        wide = data.astype("<u2")
        return np.asarray((wide >> 4 | (wide & 15) << 8).view(U8).reshape(self.shape))


def is_blocked(x: Value) -> bool:
    """Whether `x` is the result of a `Dequantize` with blocks."""
    return isinstance(x.op, ops.Dequantize) and x.op.block is not None


def unpack_weights(graph: Graph) -> Graph:
    """`graph` with float constants in place of its blocked weights, for code that computes on floats."""
    nodes = list(graph.all_nodes())
    derived: set[Node | None] = set()
    for node in nodes:
        blocked = isinstance(node.op, ops.Dequantize) and node.op.block is not None
        if (blocked or (derived and any(x.node in derived for x in node.inputs))) and node.output.fixed:
            derived.add(node)
    if not derived:
        return graph
    # Only the ends of a chain of constant ops are kept, so the steps between are freed as they are passed.
    graphs = [graph, *(subgraph for node in nodes for subgraph in node.op.subgraphs)]
    read = [*(x for node in nodes if node not in derived for x in node.inputs), *(y for g in graphs for y in g.results)]
    ends = derived.intersection(x.node for x in read)

    @cache  # a subgraph may share weights with its parent
    def floats(node: Node) -> list[Value]:
        return [Const(constant(y)) for y in node.outputs]

    return rewrite(graph, lambda node: floats(node) if node in ends else None)


def fits_float16(array: np.ndarray) -> bool:
    """Whether these are floats that float16 holds exactly. Ordinary float32 weights fail on their first few."""
    if array.dtype != F32 or not _round_trips(array.flat[:64]):
        return False
    flat = array.ravel(order="K")
    return all(_round_trips(flat[start : start + _FLOAT16_CHUNK]) for start in range(0, flat.size, _FLOAT16_CHUNK))


def _round_trips(numbers: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.astype(np.float16).astype(F32), numbers)


def _dequantized(op: ops.Dequantize, inputs: Sequence[Value]) -> PackedWeights | None:
    if inputs[0].dtype not in (I8, U8) or not inputs[0].rank or not inputs[0].type.size:
        return None
    q, *parameters = (np.asarray(constant(x)) for x in inputs)
    block = op.block or tuple(1 if axis == op.axis else size for axis, size in enumerate(q.shape))
    block = tuple(map(min, block, q.shape))
    grid = op.count_blocks(q.shape, block)
    scale, zero, *offsets = (np.broadcast_to(p.reshape(grid) if p.ndim else p, grid) for p in parameters)
    half = 1 << (op.bits - 1)
    zero = zero.astype(np.int16)
    if q.dtype == U8:
        q, zero = (q - np.uint8(half)).view(I8), zero - half
    if op.block is None and zero.any():  # if the distances from the zero point fit, no offset is needed
        steps = q - op.along(zero.reshape(parameters[0].shape), q.ndim)
        if -half <= steps.min() and steps.max() < half:
            q, zero = steps.astype(I8), np.zeros_like(zero)
    offset = (offsets[0] if offsets else 0) - zero * scale
    return PackedWeights(q, scale, offset, block, op.bits, op.half_scales)


def _moved(node: Node, parts: Sequence[PackedWeights]) -> PackedWeights | None:
    """The result of one of `MOVES`, unless it repeats elements or is a scalar or empty."""
    op, first, size = node.op, parts[0], node.output.type.size
    if not size or size > sum(part.integers.size for part in parts) or not node.output.rank:
        return None
    arguments = [constant(x) for x in node.inputs[len(parts) :]]

    def move(*arrays: np.ndarray) -> np.ndarray:
        return op.eval(*arrays, *arguments)

    match op:
        case ops.Transpose(perm):
            block = tuple(first.block[axis] for axis in perm)
        case ops.Squeeze(axes):
            block = tuple(extent for axis, extent in enumerate(first.block) if axis not in axes)
        case ops.Unsqueeze(axes):
            extents = iter(first.block)
            block = tuple(1 if axis in axes else next(extents) for axis in range(node.output.rank))
        case _:
            return _reblocked(parts, move)
    return replace(
        first, integers=move(first.integers), scale=move(first.scale), offset=move(first.offset), block=block
    )


def _reblocked(parts: Sequence[PackedWeights], move: Callable[..., np.ndarray]) -> PackedWeights:
    """Move the number of each element's block along with it, then find the largest blocks that are still uniform."""
    numbers, start = [], 0
    for part in parts:
        number = np.arange(start, start + part.scale.size, dtype=I32).reshape(part.scale.shape)
        for axis, (size, extent) in enumerate(zip(part.shape, part.block, strict=True)):
            number = number.take(np.arange(size) // extent, axis)
        numbers.append(number)
        start += part.scale.size
    owners = move(*numbers)
    block = tuple(run_length(owners, axis) for axis in range(owners.ndim))
    corners = owners[tuple(slice(None, None, extent) for extent in block)]
    scale = np.concatenate([part.scale.ravel() for part in parts])[corners]
    offset = np.concatenate([part.offset.ravel() for part in parts])[corners]
    integers, bits = move(*(part.integers for part in parts)), max(part.bits for part in parts)
    return PackedWeights(integers, scale, offset, block, bits, all(part.half_scales for part in parts))


def run_length(array: np.ndarray, axis: int) -> int:
    """The largest n such that `array` changes along `axis` only at multiples of n."""
    lines = np.moveaxis(array, axis, 0)
    changes = (lines[1:] != lines[:-1]).any(tuple(range(1, array.ndim)))
    return int(np.gcd.reduce(np.flatnonzero(changes) + 1)) or len(lines)
