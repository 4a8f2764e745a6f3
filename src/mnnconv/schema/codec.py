"""Tables to FlatBuffers and back. The library checks no bounds, so every read is checked here."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import flatbuffers
import numpy as np
from flatbuffers import number_types

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.schema.tables import Net
from mnnconv.schema.tables.base import Array, Kind, Scalar, Table, Union, Unlisted, Vector, fields, is_absent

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
_unsigned, _signed = flatbuffers.packer.uoffset.unpack_from, flatbuffers.packer.soffset.unpack_from
_short = flatbuffers.packer.voffset.unpack_from


class _Damaged(ValueError):
    pass


def decode(data: bytes | memoryview) -> Net:
    """Arrays are views of `data`."""
    return decode_table(data, Net)


def decode_table(data: bytes | memoryview, root: type[T]) -> T:
    decoder = _Decoder(data)
    try:
        return cast("T", decoder.table(root, _unsigned(data, 0)[0], 0))
    except _Damaged as error:
        raise InvalidModelError(f"not an MNN model, or a damaged one: {error}") from None
    except (struct.error, TypeError, ValueError):
        raise InvalidModelError("not an MNN model, or one that was cut short: it points outside itself") from None


class _Layout(NamedTuple):
    """What the tables with one vtable share. `unpack` gives all their numbers and offsets at once, as `names`."""

    unpack: Callable[[bytes | memoryview, int], tuple[Any, ...]]
    names: list[str]
    enums: list[tuple[str, Scalar]]
    #: The fields that hold an offset, each with its place, its kind, and the decoder's method for that kind.
    offsets: list[tuple[str, int, Any, Callable[[_Decoder, Any, int, int], Any]]]


class _Decoder:
    """Each kind of object has a method that takes the kind, a position, and how many tables enclose it."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data, self.size = data, len(data)
        self.layouts: dict[tuple[type[Table], int], _Layout] = {}
        # Offsets may share a target, which would let a small file describe an enormous net.
        self.bytes_left = 2 * len(data)
        self.tables_left = MAX_TABLES

    def table(self, cls: type[Table], position: int, depth: int) -> Table:
        self.tables_left -= 1
        self.bytes_left -= 4
        if depth > MAX_DEPTH or self.tables_left < 0:
            raise _Damaged("its tables are too many or nested too deeply")
        key = cls, position - _signed(self.data, position)[0]
        unpack, names, enums, offsets = self.layouts.get(key) or self.layouts.setdefault(key, self._layout(*key))
        table = cls.__new__(cls)
        table.__dict__ = present = dict(zip(names, unpack(self.data, position), strict=True))
        for name, scalar in enums:
            present[name] = scalar.names.get(present[name]) or scalar.held(present[name])
        for name, place, kind, read in offsets:
            if type(kind) is Union:
                kind = present.pop(f"{name} tag", "NONE")
            present[name] = read(self, kind, position + place + present[name], depth + 1)
        return table

    def member(self, tag: str, position: int, depth: int) -> Table | None:
        """The table that a union holds."""
        if tag in Table.named:
            return self.table(Table.named[tag], position, depth)
        return None if tag == "NONE" else Unlisted(tag=tag)

    def array(self, kind: Array, position: int, depth: int) -> np.ndarray:
        return np.frombuffer(self.data, kind.dtype, self._count(position, kind.dtype.itemsize), position + 4)

    def string(self, kind: type[str], position: int, depth: int) -> str:
        end = position + 4 + self._count(position, 1)
        if end == self.size or self.data[end]:
            raise _Damaged("a string has no end")
        return str(self.data[position + 4 : end], "utf-8", "replace")

    def numbers(self, kind: Vector, position: int, depth: int) -> list[Any]:
        scalar = cast("Scalar", kind.element)
        count = self._count(position, scalar.dtype.itemsize)
        numbers = struct.unpack_from(f"<{count}{scalar.code}", self.data, position + 4)
        return list(map(scalar.held, numbers) if scalar.names else numbers)

    def objects(self, kind: Vector, position: int, depth: int) -> list[Any]:
        element, read, start = kind.element, _method_for(kind.element), position + 4
        offsets = struct.unpack_from(f"<{self._count(position, 4)}I", self.data, start)
        return [read(self, element, start + 4 * i + offset, depth) for i, offset in enumerate(offsets)]

    def _layout(self, cls: type[Table], vtable: int) -> _Layout:
        if vtable < 0:
            raise ValueError(vtable)
        declared = fields(cls)
        slots = min(max(0, _short(self.data, vtable)[0] // 2 - 2), declared[-1].slot + 1 if declared else 0)
        places = dict(enumerate(struct.unpack_from(f"<{slots}H", self.data, vtable + 4)))
        stored, enums, offsets = [], [], []
        for name, slot, kind, _ in declared:
            if not (place := places.get(slot)):
                continue
            if isinstance(kind, Scalar):
                stored.append((place, name, kind.code))
                if kind.names:
                    enums.append((name, kind))
                continue
            stored.append((place, name, "I"))
            offsets.append((name, place, kind, _method_for(kind)))
            if isinstance(kind, Union) and places[slot - 1]:
                stored.append((places[slot - 1], f"{name} tag", kind.tag.code))
                enums.append((f"{name} tag", kind.tag))
        stored.sort()
        form, end = "<", 0
        for place, _, code in stored:
            if place < end:
                raise _Damaged("the fields of a table overlap")
            form, end = f"{form}{place - end}x{code}", place + struct.calcsize(f"<{code}")
        return _Layout(struct.Struct(form).unpack_from, [name for _, name, _ in stored], enums, offsets)

    def _count(self, position: int, itemsize: int) -> int:
        """The length of a vector that lies within the data."""
        count: int = _unsigned(self.data, position)[0]
        if position + 4 + count * itemsize > self.size:
            raise ValueError(count)
        self.bytes_left -= count * itemsize
        if position % 4 or self.bytes_left < 0:
            raise _Damaged("its vectors are misaligned or overlap")
        return count


def _method_for(kind: Kind) -> Callable[[_Decoder, Any, int, int], Any]:
    if isinstance(kind, Vector):
        return _Decoder.numbers if isinstance(kind.element, Scalar) else _Decoder.objects
    if isinstance(kind, Array):
        return _Decoder.array
    if isinstance(kind, Union):
        return _Decoder.member
    return _Decoder.string if kind is str else _Decoder.table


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
            number = _single(value) if kind.dtype.kind == "f" else flags.py_type(_stored(kind, value))
            builder.PrependSlot(flags, field.slot, number, kind.stored(field.default))
            continue
        builder.PrependUOffsetTRelativeSlot(field.slot, offsets[field.slot], 0)
        if isinstance(kind, Union):
            builder.PrependUint8Slot(field.slot - 1, kind.tag.stored(type(value).__name__), 0)
    return builder.EndObject()


def _stored(kind: Scalar, value: Any) -> Any:
    number, flags = kind.stored(value), _FLAGS[kind.dtype]
    if kind.dtype.kind in "iu" and not flags.min_val <= number <= flags.max_val:
        raise UnsupportedError(f"a parameter of {number}, which does not fit in the file's {kind.dtype}")
    return number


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
        return _write_array(builder, np.array([_stored(element, item) for item in value], element.dtype), element.dtype)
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
