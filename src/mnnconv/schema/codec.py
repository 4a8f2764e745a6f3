"""Tables to FlatBuffers and back. The library checks no bounds, so every read is checked here."""

from __future__ import annotations

import struct
from typing import Any, TypeVar, cast

import flatbuffers
import numpy as np
from flatbuffers import number_types

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.schema.tables import Net
from mnnconv.schema.tables.base import Array, Field, Kind, Scalar, Table, Union, Unlisted, Vector, fields, is_absent

T = TypeVar("T", bound=Table)

# The limits of stock's verifier.
MAX_BYTES = 2**31 - 1
MAX_TABLES = 1_000_000
MAX_DEPTH = 64

_FLAGS = {
    np.dtype(flags.packer_type.format): flags
    for flags in (
        number_types.BoolFlags,
        number_types.Int8Flags,
        number_types.Uint8Flags,
        number_types.Int32Flags,
        number_types.Uint32Flags,
        number_types.Int64Flags,
        number_types.Float32Flags,
    )
}
_unsigned = flatbuffers.packer.uoffset.unpack_from


class _Damaged(ValueError):
    pass


def decode(data: bytes | memoryview) -> Net:
    """Arrays are views of `data`."""
    return decode_table(data, Net)


def decode_table(data: bytes | memoryview, root: type[T]) -> T:
    decoder = _Decoder(data)
    try:
        return cast("T", decoder.table(root, flatbuffers.table.Table(data, 0).Indirect(0), 0))
    except _Damaged as error:
        raise InvalidModelError(f"not an MNN model, or a damaged one: {error}") from None
    except (struct.error, TypeError, ValueError):
        raise InvalidModelError("not an MNN model, or one that was cut short: it points outside itself") from None


class _Decoder:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data
        self.layouts: dict[tuple[type[Table], int], list[tuple[Field, int, int]]] = {}
        # Offsets may share a target, which would let a small file describe an enormous net.
        self.bytes_left = 2 * len(data)
        self.tables_left = MAX_TABLES

    def table(self, cls: type[Table], position: int, depth: int) -> Table:
        self.tables_left -= 1
        self.bytes_left -= 4
        if depth > MAX_DEPTH or self.tables_left < 0:
            raise _Damaged("its tables are too many or nested too deeply")
        present = {}
        for field, offset, tag_offset in self._layout(cls, position):
            kind = field.kind
            if isinstance(kind, Union):
                tag = self.value(kind.tag, position + tag_offset, depth) if tag_offset else "NONE"
                if tag not in Table.named:
                    present[field.name] = None if tag == "NONE" else Unlisted(tag=tag)
                    continue
                kind = Table.named[tag]
            present[field.name] = self.value(kind, position + offset, depth)
        return cls(**present)

    def _layout(self, cls: type[Table], position: int) -> list[tuple[Field, int, int]]:
        """The present fields, each with its offset and that of the slot before it. Tables share these."""
        vtable = position - flatbuffers.packer.soffset.unpack_from(self.data, position)[0]
        if (cls, vtable) not in self.layouts:
            offset = flatbuffers.table.Table(self.data, position).Offset
            self.layouts[cls, vtable] = [
                (field, at, offset(2 + 2 * field.slot)) for field in fields(cls) if (at := offset(4 + 2 * field.slot))
            ]
        return self.layouts[cls, vtable]

    def value(self, kind: Kind, position: int, depth: int) -> Any:
        if isinstance(kind, Scalar):
            return kind.held(_FLAGS[kind.dtype].packer_type.unpack_from(self.data, position)[0])
        position += _unsigned(self.data, position)[0]
        if isinstance(kind, Array):
            return self._array(kind.dtype, position)
        if isinstance(kind, Vector):
            element = kind.element
            if isinstance(element, Scalar):
                return list(map(element.held, self._array(element.dtype, position).tolist()))
            count = len(self._array(np.dtype("<u4"), position))
            return [self.value(element, position + 4 * i, depth) for i in range(1, count + 1)]
        if kind is str:
            text = self._array(np.dtype("u1"), position).tobytes()
            end = position + 4 + len(text)
            if self.data[end : end + 1] != b"\0":
                raise _Damaged("a string has no end")
            return text.decode(errors="replace")
        return self.table(cast("type[Table]", kind), position, depth + 1)

    def _array(self, dtype: np.dtype, position: int) -> np.ndarray:
        count = _unsigned(self.data, position)[0]
        array = np.frombuffer(self.data, dtype, count, position + 4)
        self.bytes_left -= array.nbytes
        if position % 4 or self.bytes_left < 0:
            raise _Damaged("its vectors are misaligned or overlap")
        return array


def encode(root: Table) -> memoryview:
    """Arrays may have any shape and strides; each is copied once, straight into the result."""
    size, count = measure(root)
    if size > MAX_BYTES or count > MAX_TABLES:
        raise UnsupportedError(f"an MNN file holds at most 2 GiB and {MAX_TABLES:,} tables")
    builder = flatbuffers.Builder(size + 16)
    builder.Finish(_write_table(builder, root))
    return memoryview(builder.Bytes)[builder.Head() :]


def measure(value: Any) -> tuple[int, int]:
    """An upper bound of the bytes that a table takes, and its count of tables."""
    size = count = 0
    pending = [value]
    while pending:
        value = pending.pop()
        size += 16
        if isinstance(value, Table):
            count += 1
            size += 40
            pending += vars(value).values()
        elif isinstance(value, np.ndarray):
            size += value.nbytes
        elif isinstance(value, str):
            size += len(value.encode(errors="replace"))
        elif isinstance(value, list | tuple):
            pending += value
    return size, count


def _write_table(builder: flatbuffers.Builder, table: Table) -> int:
    if isinstance(table, Unlisted):
        raise UnsupportedError(f"the parameter table {table.tag}")
    declared, given = fields(type(table)), vars(table)
    present = [(field, given[field.name]) for field in declared if not is_absent(given.get(field.name))]
    offsets = {f.slot: _write(builder, f.kind, value) for f, value in present if not isinstance(f.kind, Scalar)}
    builder.StartObject(declared[-1].slot + 1 if declared else 0)
    for field, value in present:
        kind = field.kind
        if isinstance(kind, Scalar):
            flags = _FLAGS[kind.dtype]
            number = _single(value) if kind.dtype.kind == "f" else flags.py_type(kind.stored(value))
            builder.PrependSlot(flags, field.slot, number, kind.stored(field.default))
            continue
        builder.PrependUOffsetTRelativeSlot(field.slot, offsets[field.slot], 0)
        if isinstance(kind, Union):
            builder.PrependUint8Slot(field.slot - 1, kind.tag.stored(type(value).__name__), 0)
    return builder.EndObject()


def _single(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _write(builder: flatbuffers.Builder, kind: Kind, value: Any) -> int:
    if kind is str:
        return builder.CreateString(value, errors="replace")
    if isinstance(kind, Array):
        return _write_array(builder, np.asarray(value), kind.dtype)
    if not isinstance(kind, Vector):
        return _write_table(builder, value)
    if isinstance(element := kind.element, Scalar):
        return _write_array(builder, np.array(list(map(element.stored, value)), element.dtype), element.dtype)
    offsets = [_write(builder, element, item) for item in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _write_array(builder: flatbuffers.Builder, array: np.ndarray, dtype: np.dtype) -> int:
    """`CreateNumpyVector` without its two temporary copies."""
    builder.StartVector(dtype.itemsize, array.size, dtype.itemsize)
    builder.head -= array.size * dtype.itemsize
    np.ndarray(array.shape, dtype, builder.Bytes, builder.head)[...] = array
    return builder.EndVector()
