"""Arrays as `Blob` tables, and the types that stock computes in."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, F32, I8, I32, I64, U8, ShapeError, ops
from mnnconv.ir.packed import MIN_PACKED_SIZE, fits_float16
from mnnconv.schema import tables as t
from mnnconv.schema.rules import choose, flipped

MAX_RANK = 9

DATA_TYPES = {F32: "DT_FLOAT", I64: "DT_INT64", I32: "DT_INT32", I8: "DT_INT8", U8: "DT_UINT8", BOOL: "DT_BOOL"}
_DTYPES = flipped(DATA_TYPES) | {"DT_DOUBLE": F32, "DT_HALF": F32, "DT_QINT8": I8, "DT_QUINT8": U8, "DT_QINT32": I32}

#: The field that holds a blob's elements, and their type.
PAYLOADS = {
    "DT_FLOAT": ("float32s", F32),
    "DT_INT32": ("int32s", I32),
    "DT_QINT32": ("int32s", I32),
    "DT_INT8": ("int8s", I8),
    "DT_UINT8": ("uint8s", U8),
    "DT_QUINT8": ("uint8s", U8),
    "DT_HALF": ("uint8s", np.dtype("<f2")),
    "DT_BFLOAT16": ("uint8s", np.dtype("<u2")),
}


def declared_dtype(name: str) -> np.dtype:
    return choose(_DTYPES, name, "the data type")


def computed_dtype(dtype: np.dtype) -> np.dtype:
    return I32 if dtype in (I64, BOOL) else dtype


def to_blob(array: np.ndarray) -> t.Blob:
    """Large floats that float16 holds exactly are stored so."""
    if array.size >= MIN_PACKED_SIZE and fits_float16(array):
        return t.Blob(dims=list(array.shape), dataType="DT_HALF", uint8s=array.astype("<f2").reshape(-1).view(U8))
    if array.dtype not in DATA_TYPES:
        raise UnsupportedError(f"a constant of type {array.dtype}")
    if array.dtype in (I64, BOOL):
        array = ops.Cast(I32).eval(array)
    kind = DATA_TYPES[array.dtype]
    payload: dict[str, Any] = {PAYLOADS[kind][0]: array}
    return t.Blob(dims=list(array.shape), dataType=kind, **payload)


def from_blob(blob: t.Blob | None) -> np.ndarray:
    if blob is None:
        raise ShapeError("a constant is missing")
    name, dtype = choose(PAYLOADS, blob.dataType, "a constant of type")
    payload, dims = getattr(blob, name), list(blob.dims)
    if len(dims) > MAX_RANK or min(dims, default=0) < 0:
        raise ShapeError(f"a constant has the dims {dims[: MAX_RANK + 1]}")
    data = np.zeros(0, dtype) if payload is None else payload.reshape(-1).view(dtype)
    if blob.dataType == "DT_BFLOAT16":
        data = (data.astype(np.uint32) << 16).view(F32)
    elif blob.dataType == "DT_HALF":
        data = data.astype(F32)
    if blob.dataFormat == "NC4HW4" and len(dims) > 1:
        blocks = -(-dims[1] // 4)
        packed = sized(data, blocks, dims[0], math.prod(dims[2:]), 4)
        return packed.transpose(1, 0, 3, 2).reshape(dims[0], blocks * 4, *dims[2:])[:, : dims[1]]
    return sized(data, *dims)


def sized(data: np.ndarray | None, *dims: int) -> np.ndarray:
    """A vector of the file as an array of these dims, which it must fill."""
    count = math.prod(dims)
    if data is None or data.size < count or min(dims, default=0) < 0:
        raise ShapeError(f"{0 if data is None else data.size} numbers are stored for a tensor of dims {list(dims)}")
    return data if data.shape == dims else data.reshape(-1)[:count].reshape(dims)
