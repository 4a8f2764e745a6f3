"""Packed weights outside a convolution's table: embedding tables, recurrent weights, operands of MatMul.

The format has no packed constant, so the integers are a constant of bytes, and float ops expand them. A byte holds
one integer, two of up to 4 bits, or four of 2 bits. Stock expands a constant once, as it loads or resizes the model.
A table is looked up first, so only the rows that a run reads are expanded. Every number that is met on the way to the
integers is exact in float16.
"""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, I8, U8, Const, Node, Value, build, constant, ops
from mnnconv.ir.packed import MIN_BLOCK_SIZE, MIN_PACKED_SIZE, MOVES, PackedWeights, is_blocked
from mnnconv.schema.blobs import to_blob
from mnnconv.schema.rules import Native


def lower_packed(node: Node) -> Value | None:
    """The result of a node that gives packed weights or looks rows up in them; None for any other node."""
    if not isinstance(node.op, (ops.Dequantize, *MOVES)):
        return None
    y = node.output
    if y.fixed:
        if weights := _worth_packing(y):
            return _expanded(weights)
        return Const(constant(y)) if is_blocked(y) else None
    if not isinstance(node.op, ops.Gather) or node.op.axis or not (table := _worth_packing(node.inputs[0])):
        return None
    scales_for_rows = len(table.scale) == 1 or math.prod(table.block[1:]) >= MIN_BLOCK_SIZE
    return _looked_up(table, node.op, node.inputs[1]) if len(table.shape) > 1 and scales_for_rows else None


def as_packed(x: Value) -> Value | None:
    """A large constant of bytes as floats that do not fold, so that what is computed from it stays packed."""
    if not isinstance(x, Const) or x.dtype not in (I8, U8) or x.array.size < MIN_PACKED_SIZE // 4:
        return None
    return ops.Dequantize(block=x.array.shape)(x, np.float32(1), x.dtype.type(0), np.float32(0))


def _worth_packing(x: Value) -> PackedWeights | None:
    large = x.fixed and (x.type.size or 0) >= (MIN_PACKED_SIZE // 4 if is_blocked(x) else MIN_PACKED_SIZE)
    weights = PackedWeights.of(x) if large else None
    return weights if weights and math.prod(weights.block) >= MIN_BLOCK_SIZE else None


def _expanded(weights: PackedWeights) -> Value:
    whole = weights.padded()
    sizes, grid = _split_axes(whole.shape, whole.block)
    data = _to_bytes(whole.integers.reshape(1, -1), whole.bits)
    data = data.reshape(sizes) if _fields_per_byte(whole.bits) == 1 else data
    stored = Native("Const", to_blob(data), (Const(data).type,))()  # a `Const` would fold into floats
    steps = _from_bytes(stored, whole.bits, whole.integers.size).reshape(*sizes)
    y = _scaled(steps, whole, Const(whole.scale.reshape(grid)), Const(whole.offset.reshape(grid)))
    return _cropped(y.reshape(*whole.shape), weights.shape)


def _looked_up(weights: PackedWeights, gather: ops.Gather, ids: Value) -> Value:
    table = weights if len(weights.scale) == 1 else weights.with_block((1, *weights.block[1:]))
    table = table.padded()
    rows, *row_shape = table.shape
    sizes, grid = _split_axes(tuple(row_shape), table.block[1:])
    kept = [0] * ids.rank  # the axes of the ids, which a reshape keeps

    def parameter(array: np.ndarray) -> Value:
        return Const(array.reshape(grid)) if len(array) == 1 else gather(array.reshape(rows, *grid), ids)

    picked = gather(_to_bytes(table.integers.reshape(rows, -1), table.bits), ids)
    steps = _from_bytes(picked, table.bits, math.prod(row_shape)).reshape(*kept, *sizes)
    y = _scaled(steps, table, parameter(table.scale), parameter(table.offset))
    return _cropped(y.reshape(*kept, *row_shape), weights.shape[1:])


def _split_axes(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The shape with each axis split into its blocks and their extent, and that in which a scale broadcasts over it."""
    sizes, grid = [], []
    for size, extent in zip(shape, block, strict=True):
        if size > extent:
            sizes.append(size // extent)
            grid.append(size // extent)
        if extent > 1:
            sizes.append(extent)
            grid.append(1)
    return sizes or [1], grid or [1]


def _fields_per_byte(bits: int) -> int:
    return 4 if bits <= 2 else 2 if bits <= 4 else 1


def _to_bytes(rows: np.ndarray, bits: int) -> np.ndarray:
    """The highest field of the bytes holds the first part of each row, the next field the next part, and so on."""
    count = _fields_per_byte(bits)
    if count == 1:
        return rows
    width = 8 // count
    unsigned = np.pad(rows.view(U8) + np.uint8(1 << (width - 1)), [(0, 0), (0, -rows.shape[1] % count)])
    data = np.zeros((len(rows), unsigned.shape[1] // count), U8)
    for part in np.split(unsigned, count, axis=1):
        data = (data << width) | part
    return data


def _from_bytes(data: Value, bits: int, length: int) -> Value:
    """The inverse of `_to_bytes`, as floats, for rows of that length."""
    count, rest = _fields_per_byte(bits), data.astype(F32)
    if count == 1:
        return rest
    width, fields = 8 // count, []
    for shift in range(8 - width, 0, -width):
        fields.append(ops.Unary("floor")(rest * 2.0**-shift))
        rest = rest - fields[-1] * 2.0**shift
    return _cropped(build.concat([*fields, rest], -1), (length,)) - 2.0 ** (width - 1)


def _scaled(steps: Value, weights: PackedWeights, scale: Value, offset: Value) -> Value:
    y = steps if (weights.scale == 1).all() else steps * scale
    return y if weights.symmetric else y + offset


def _cropped(x: Value, sizes: tuple[int, ...]) -> Value:
    """With the last axes cut to these sizes."""
    for axis, size in enumerate(sizes, x.rank - len(sizes)):
        if x.shape[axis] != size:
            x = x.slice(axis, 0, size)
    return x
