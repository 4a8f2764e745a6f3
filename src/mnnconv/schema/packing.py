"""The `IDSTQuan` table: weights as halves, or as integers of 2 to 8 bits in equal groups that each have a scale."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, I8, U8
from mnnconv.ir.packed import fits_float16
from mnnconv.ir.types import require
from mnnconv.schema import tables as t

DENSE, SPARSE, HALF, RAW = 1, 2, 3, 4
MAX_HALF = float(np.finfo(np.float16).max)
# Sparse weights may stand for this many elements, or for a thousand times their bytes. More is damage.
_MAX_SPARSE = 1 << 24


@dataclass(frozen=True)
class Groups:
    """Row g of the weights is `integers[g] * scale[g] + offset[g]`. Symmetric ones have no offset."""

    integers: np.ndarray
    scale: np.ndarray
    offset: np.ndarray | None = None
    bits: int = 8
    #: Whether the scales and the offsets are stored in float16, if they fit. Older releases of stock cannot read that.
    half_scales: bool = False

    def floats(self) -> np.ndarray:
        weights = self.integers * self.scale.astype(F32)[:, None]
        return weights if self.offset is None else weights + self.offset.astype(F32)[:, None]


class Codes(NamedTuple):
    """`Groups` as a table holds them: `data` has each integer plus 2 ** (bits - 1), high bit first."""

    data: np.ndarray
    scale: np.ndarray
    offset: np.ndarray | None
    bits: int


def pack_halves(weights: np.ndarray) -> t.IDSTQuan:
    return t.IDSTQuan(type=HALF, buffer=weights.astype("<f2").reshape(-1).view(I8))


def pack(groups: Groups) -> t.IDSTQuan:
    """The dense form, with the full table of values that stock's fast kernels expect."""
    half, wide = 1 << (groups.bits - 1), max(groups.integers.shape) > 0xFFFF
    indexes = _join_fields(groups.integers.reshape(-1).view(U8) + np.uint8(half), groups.bits)
    dims = np.array(groups.integers.shape, "<u4" if wide else "<u2")
    parts = [np.array([2], U8), dims, np.array([2 * half % 256], U8), np.arange(-half, half).astype(I8), indexes]
    table = t.IDSTQuan(type=DENSE, quantScale=1.0, aMaxOrBits=groups.bits, shapeInt32=wide)
    table.buffer = np.concatenate([part.view(I8) for part in parts])
    alpha = groups.scale.astype(F32)
    if groups.offset is not None:
        # A pair is the lowest weight and the scale; or, with a positive `aMin`, the offset and the scale.
        as_offset = groups.half_scales and fits_float16(groups.offset)
        first = groups.offset if as_offset else groups.offset - half * groups.scale
        alpha = np.stack([first, groups.scale], 1).astype(F32).reshape(-1)
        table.aMin, table.readType = 1 if as_offset else -half, len(groups.scale)
    if groups.half_scales and fits_float16(alpha):
        table.scaleStorage, table.alphaFp16 = "FP16", alpha.astype("<f2").view("<u2")
    else:
        table.alpha = alpha
    return table


def _join_fields(numbers: np.ndarray, bits: int) -> np.ndarray:
    """Numbers of a few bits each as one stream, high bit first. Eight numbers fill `bits` bytes."""
    if bits == 8:
        return numbers
    octets = np.pad(numbers, (0, -numbers.size % 8)).reshape(-1, 8)
    data = np.zeros((len(octets), bits), U8)
    for i in range(8):
        byte, used = divmod(i * bits, 8)
        data[:, byte] |= octets[:, i] << (8 - bits) >> used
        if used + bits > 8:
            data[:, byte + 1] |= octets[:, i] << (16 - bits - used)
    return data.reshape(-1)[: -(-numbers.size * bits // 8)]


def _split_fields(data: np.ndarray, count: int, bits: int) -> np.ndarray:
    """The inverse of `_join_fields`."""
    if bits == 8:
        return data
    rows = np.pad(data, (0, -data.size % bits)).reshape(-1, bits)
    octets = np.empty((len(rows), 8), U8)
    for i in range(8):
        byte, used = divmod(i * bits, 8)
        octets[:, i] = rows[:, byte] << used >> (8 - bits)
        if used + bits > 8:
            octets[:, i] |= rows[:, byte + 1] >> (16 - bits - used)
    return octets.reshape(-1)[:count]


def unpack_floats(table: t.IDSTQuan) -> np.ndarray:
    """The weights of any form, as a vector."""
    if table.index is not None and table.index.size:
        values = _alpha(table)
        require(table.weightSize <= max(_MAX_SPARSE, 1000 * values.nbytes), "its sparse weights are too many")
        weights = np.zeros(table.weightSize, F32)
        weights[table.index] = values
        return weights
    if table.type == HALF:
        return _buffer(table).view("<f2").astype(F32)
    return unpack(table).floats().reshape(-1)


def has_integers(table: t.IDSTQuan | None) -> bool:
    return table is not None and table.type != HALF and table.buffer is not None and table.buffer.size > 0


def unpack(table: t.IDSTQuan) -> Groups:
    if table.has_scaleInt:
        raise UnsupportedError("the obsolete integer convolution that `has_scaleInt` selects")
    if table.type not in (DENSE, SPARSE, RAW):
        raise UnsupportedError(f"compressed weights of type {table.type}")
    scale, offset, lowest = _parameters(table)

    def groups(integers: np.ndarray, index_bits: int) -> Groups:
        """A short table of values may hold integers that are wider than its indices."""
        largest = max(int(integers.max(initial=0)), -1 - int(integers.min(initial=0)))
        bits = max(index_bits, largest.bit_length() + 1, 2)
        return Groups(integers.reshape(len(scale), -1), scale, offset, bits, table.scaleStorage == "FP16")

    if table.type == RAW:
        return groups(_buffer(table).view(I8), 8)
    stream = _Stream(_buffer(table))
    count = stream.count(table)
    if table.type == DENSE:
        return groups(*stream.values(count))
    require(count <= max(_MAX_SPARSE, 1000 * stream.data.size), "its sparse weights are too many")
    entries = stream.number("<u4")
    positions = np.cumsum(stream.fields(entries, stream.number()), dtype=np.int64)
    values, bits = stream.values(entries)
    integers = np.zeros((len(scale), count // len(scale)), I8)
    if lowest is not None:  # what is left out is the integer nearest to a weight of zero
        steps = np.rint(np.divide(-lowest, scale, out=np.zeros_like(scale), where=scale > 1e-6))
        integers[:] = np.clip(steps - (1 << (bits - 1)), -128, 127)[:, None]
    integers.reshape(-1)[positions] = values
    return groups(integers, bits)


def stored_codes(table: t.IDSTQuan) -> Codes | None:
    """The weights without a pass over them, if they are dense, of 4 or 8 bits, and have the full table of values."""
    if table.type != DENSE or table.has_scaleInt:
        return None
    stream = _Stream(_buffer(table))
    count, values = stream.count(table), stream.table()
    half = len(values) // 2
    if half not in (8, 128) or not np.array_equal(values, np.arange(-half, half)) or (half == 8 and count % 2):
        return None
    bits, (scale, offset, _) = half.bit_length(), _parameters(table)
    return Codes(stream.take(count * bits // 8), scale, offset, bits)


def _parameters(table: t.IDSTQuan) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Each group's scale and, unless it is symmetric, its offset and the number that the table has for that."""
    early = table.type == RAW and table.aMin == 0 and abs(table.quantScale) < 1e-6
    alpha = _alpha(table) * np.float32(1 if early else table.quantScale)
    lowest, scale = alpha.reshape(-1, 2).T if table.readType or early else (None, alpha)
    return scale, None if lowest is None else lowest - min(table.aMin or -128, 0) * scale, lowest


def _buffer(table: t.IDSTQuan) -> np.ndarray:
    require(table.buffer is not None, "its compressed weights are missing")
    return np.asarray(table.buffer).view(U8)


def _alpha(table: t.IDSTQuan) -> np.ndarray:
    halves = table.alphaFp16 if table.scaleStorage == "FP16" else None
    alpha = table.alpha if halves is None else halves.view("<f2").astype(F32)
    require(alpha is not None and alpha.size, "the scales of its weights are missing")
    return np.asarray(alpha)


class _Stream:
    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.position = 0

    def take(self, count: int, dtype: str = "u1") -> np.ndarray:
        start, self.position = self.position, self.position + count * np.dtype(dtype).itemsize
        require(self.position <= self.data.size, "its compressed weights are cut short")
        return self.data[start : self.position].view(dtype)

    def number(self, dtype: str = "u1") -> int:
        return int(self.take(1, dtype)[0])

    def count(self, table: t.IDSTQuan) -> int:
        """The product of the sizes with which the buffer starts."""
        return int(math.prod(self.take(self.number(), "<u4" if table.shapeInt32 else "<u2").tolist()))

    def table(self) -> np.ndarray:
        return np.sort(self.take(self.number() or 256, "i1"))

    def fields(self, count: int, bits: int) -> np.ndarray:
        """Numbers of a few bits each, high bit first, padded to a byte at the end."""
        require(1 <= bits <= 8, f"its compressed weights have fields of {bits} bits")
        return _split_fields(self.take(-(-count * bits // 8)), count, bits)

    def values(self, count: int) -> tuple[np.ndarray, int]:
        """A table of integers, then indices into it. Gives the integers, and the width of an index."""
        table = self.table()
        bits = max((len(table) - 1).bit_length(), 1)
        indexes = self.fields(count, bits)
        if np.array_equal(table, np.arange(len(table)) + table[0]):  # a look-up is far slower than a sum
            return (indexes + table[:1].view(U8)).view(I8), bits
        return table[indexes], bits
