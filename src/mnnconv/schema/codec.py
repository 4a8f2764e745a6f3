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
    #: The fields that are more than a plain number, each with its place.
    others: list[tuple[str, Kind, int]]


class _Decoder:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data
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
        unpack, names, others = self.layouts.get(key) or self.layouts.setdefault(key, self._layout(*key))
        present = dict(zip(names, unpack(self.data, position), strict=True))
        for name, kind, place in others:
            if type(kind) is Scalar:
                present[name] = kind.held(present[name])
                continue
            if type(kind) is Union:
                tag = kind.tag.held(present.pop(f"{name} tag", 0))
                if tag not in Table.named:
                    present[name] = None if tag == "NONE" else Unlisted(tag=tag)
                    continue
                kind = Table.named[tag]
            present[name] = self._target(kind, position + place + present[name], depth)
        return cls(**present)

    def _layout(self, cls: type[Table], vtable: int) -> _Layout:
        if vtable < 0:
            raise ValueError(vtable)
        declared = fields(cls)
        slots = min(max(0, _short(self.data, vtable)[0] // 2 - 2), declared[-1].slot + 1 if declared else 0)
        places = dict(enumerate(struct.unpack_from(f"<{slots}H", self.data, vtable + 4)))
        stored, others = [], []
        for name, slot, kind, _ in declared:
            if place := places.get(slot):
                stored.append((place, name, kind.code if isinstance(kind, Scalar) else "I"))
                if isinstance(kind, Union) and places[slot - 1]:
                    stored.append((places[slot - 1], f"{name} tag", kind.tag.code))
                if not isinstance(kind, Scalar) or kind.names:
                    others.append((name, kind, place))
        stored.sort()
        form, end = "<", 0
        for place, _, code in stored:
            if place < end:
                raise _Damaged("the fields of a table overlap")
            form, end = f"{form}{place - end}x{code}", place + struct.calcsize(f"<{code}")
        return _Layout(struct.Struct(form).unpack_from, [name for _, name, _ in stored], others)

    def _target(self, kind: Any, position: int, depth: int) -> Any:
        """What an offset leads to."""
        if type(kind) is Array:
            return np.frombuffer(self.data, kind.dtype, self._count(position, kind.dtype.itemsize), position + 4)
        if kind is str:
            end = position + 4 + self._count(position, 1)
            if self.data[end : end + 1] != b"\0":
                raise _Damaged("a string has no end")
            return str(self.data[position + 4 : end], errors="replace")
        if type(kind) is not Vector:
            return self.table(kind, position, depth + 1)
        element, start = kind.element, position + 4
        if type(element) is Scalar:
            count = self._count(position, element.dtype.itemsize)
            numbers = struct.unpack_from(f"<{count}{element.code}", self.data, start)
            return list(map(element.held, numbers) if element.names else numbers)
        offsets = struct.unpack_from(f"<{self._count(position, 4)}I", self.data, start)
        return [self._target(element, start + 4 * i + offset, depth) for i, offset in enumerate(offsets)]

    def _count(self, position: int, itemsize: int) -> int:
        """The length of a vector that lies within the data."""
        count: int = _unsigned(self.data, position)[0]
        if position + 4 + count * itemsize > len(self.data):
            raise ValueError(count)
        self.bytes_left -= count * itemsize
        if position % 4 or self.bytes_left < 0:
            raise _Damaged("its vectors are misaligned or overlap")
        return count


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
