"""Tables to FlatBuffers and back. The library checks no bounds and reads slowly, so it only writes."""

from __future__ import annotations

from typing import Any, TypeVar

import flatbuffers
import numpy as np
from flatbuffers import number_types

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.kernels import _tables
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


def decode(data: bytes | memoryview) -> Net:
    """Arrays are views of `data`."""
    return decode_table(data, Net)


def decode_table(data: bytes | memoryview, root: type[T]) -> T:
    try:
        return _tables.Reader(data, fields, MAX_TABLES, MAX_DEPTH).root(root)
    except _tables.DamagedError as error:
        raise InvalidModelError(f"not an MNN model, or a damaged one: {error}") from None
    except _tables.OutsideError:
        raise InvalidModelError("not an MNN model, or one that was cut short: it points outside itself") from None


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
        return builder.CreateString(value.encode(errors="replace"))  # given text, older releases count its characters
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
