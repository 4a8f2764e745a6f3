"""ONNX's element types, and its stored tensors as constants."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import beside, reading
from mnnconv.ir import BOOL, F32, I8, I32, I64, U8, Const
from mnnconv.ir.limits import check_folded

#: By their codes in a file.
_NAMES = (
    "undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16",
    "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz",
    "float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2",
)  # fmt: skip

#: Floats that are computed in float32 although the model asks for another precision.
OTHER_FLOATS = ("float16", "bfloat16", "float64")

#: Integers that any tensor may have, though the IR lacks them. `narrow.py` says how.
HELD_AS_INT32 = ("int16", "uint16", "uint32")

_DTYPES = dict.fromkeys(OTHER_FLOATS, F32) | {dtype.name: dtype for dtype in (F32, I64, I32, I8, U8, BOOL)}
_DTYPES |= dict.fromkeys(HELD_AS_INT32, I32)

#: Integer types that the IR lacks: the dtype that holds them, and their lowest and highest values.
NARROW: dict[str, tuple[np.dtype, int, int]] = {
    "int2": (I8, -2, 1),
    "uint2": (U8, 0, 3),
    "int4": (I8, -8, 7),
    "uint4": (U8, 0, 15),
    "int16": (I32, -(2**15), 2**15 - 1),
    "uint16": (I32, 0, 2**16 - 1),
    "uint32": (I32, 0, 2**32 - 1),
}
PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}
#: Where a tensor's numbers are if they are not raw bytes. Those of every other type are in `int32_data`.
_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data", "uint32": "uint64_data"}
_EXTERNAL = 1


class Widened(Const):
    """A constant of one of the `NARROW` types. As a zero point, `source` says where quantization saturates."""

    __slots__ = ("source",)

    def __init__(self, array: np.ndarray, source: str) -> None:
        super().__init__(array.astype(NARROW[source][0]))
        self.source = source


def type_name(code: int) -> str:
    return _NAMES[code] if 0 <= code < len(_NAMES) else f"type {code}"


def dtype_of(code: int) -> np.dtype:
    if type_name(code) not in _DTYPES:
        raise UnsupportedError(f"tensors of {type_name(code)} are not supported")
    return _DTYPES[type_name(code)]


def code_of(dtype: np.dtype) -> int:
    return _NAMES.index(dtype.name)


def read_tensor(tensor: Any, model: Path) -> Const:
    kind, shape = type_name(tensor.data_type), tuple(tensor.dims)
    if not tensor.data_type or min(shape, default=0) < 0:
        raise InvalidModelError(f"tensor {tensor.name!r} has no type, or a negative size")
    dtype = NARROW[kind][0] if kind in NARROW else dtype_of(tensor.data_type)
    try:
        array = _decoded(_stored(tensor, kind, model), kind, math.prod(shape)).reshape(shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidModelError(f"tensor {tensor.name!r} is damaged: {error}") from None
    return Widened(array, kind) if kind in NARROW else Const(array.astype(dtype, copy=False))


def read_sparse(sparse: Any, model: Path) -> Const:
    values, indices = read_tensor(sparse.values, model).array, read_tensor(sparse.indices, model).array
    check_folded(math.prod(sparse.dims), 1000 * values.size)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        raise InvalidModelError(f"sparse tensor {sparse.values.name!r} is damaged: {error}") from None
    return Const(dense)


def _stored(tensor: Any, kind: str, model: Path) -> np.ndarray:
    """The tensor's raw elements: its numbers, or unsigned integers that hold their bits."""
    word = U8 if kind in (*PACKED_BITS, "bool") else np.dtype("<u2" if kind in ("float16", "bfloat16") else kind)
    if tensor.data_location == _EXTERNAL:
        bits = math.prod(tensor.dims) * PACKED_BITS.get(kind, 8 * word.itemsize)
        return np.frombuffer(_external_bytes(tensor, -(-bits // 8), model), word)
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, word)
    numbers = getattr(tensor, _FIELDS.get(kind, "int32_data"))
    return np.fromiter(numbers, word if kind in _FIELDS else I32, len(numbers)).astype(word, copy=False)


def _decoded(words: np.ndarray, kind: str, count: int) -> np.ndarray:
    if bits := PACKED_BITS.get(kind):
        # The first of a byte's numbers is in its low bits. Each is moved to the top, so that its sign extends.
        at_top = words[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.int8).view(U8)
        return (at_top.view(NARROW[kind][0]) >> (8 - bits)).ravel()[:count]
    if kind == "float64":
        # A finite mask value must stay finite, or multiplying it by zero gives NaN.
        return np.where(np.isinf(words), words, np.clip(words, np.finfo(F32).min, np.finfo(F32).max))
    if kind == "bfloat16":
        return (words.astype(np.uint32) << 16).view(F32)
    return words.view(np.float16) if kind == "float16" else words


def _external_bytes(tensor: Any, length: int, model: Path) -> bytes:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = fields.get("location", ""), int(fields.get("offset", 0))
    path = beside(model, location)
    if int(fields.get("length", 0)) not in (0, length):
        raise ValueError(f"its shape needs {length} bytes, not {fields['length']}")
    if offset < 0 or offset + length > path.stat().st_size:
        raise InvalidModelError(f"{location!r} is cut short: it ends before tensor {tensor.name!r} does")
    with reading(path) as file:
        file.seek(offset)
        return file.read(length)
