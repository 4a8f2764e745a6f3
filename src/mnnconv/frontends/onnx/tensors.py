"""ONNX's element types, and its stored tensors as constants."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import reading
from mnnconv.ir import BOOL, F32, I8, I32, I64, U8, Const

#: Floats that are computed in float32 although the model asks for another precision.
OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)

_DTYPES: dict[int, np.dtype] = {
    **dict.fromkeys((TensorProto.FLOAT, *OTHER_FLOATS), F32),
    TensorProto.INT64: I64,
    TensorProto.INT32: I32,
    TensorProto.INT8: I8,
    TensorProto.UINT8: U8,
    TensorProto.BOOL: BOOL,
}

#: Integer types that the IR lacks: the dtype that holds them, and their lowest and highest values.
NARROW: dict[str, tuple[np.dtype, int, int]] = {
    "int2": (I8, -2, 1),
    "uint2": (U8, 0, 3),
    "int4": (I8, -8, 7),
    "uint4": (U8, 0, 15),
    "int16": (I32, -(2**15), 2**15 - 1),
    "uint16": (I32, 0, 2**16 - 1),
    "uint32": (I64, 0, 2**32 - 1),
}


class Widened(Const):
    """A constant of one of the `NARROW` types. As a zero point, `source` says where quantization saturates."""

    __slots__ = ("source",)

    def __init__(self, array: np.ndarray, source: str) -> None:
        super().__init__(array.astype(NARROW[source][0]))
        self.source = source


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"type {code}"


def dtype_of(code: int) -> np.dtype:
    if code not in _DTYPES:
        raise UnsupportedError(f"tensors of {type_name(code)} are not supported")
    return _DTYPES[code]


def code_of(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def read_tensor(tensor: TensorProto, model: Path) -> Const:
    kind = type_name(tensor.data_type)
    if tensor.data_type == TensorProto.UNDEFINED or min(tensor.dims, default=0) < 0:
        raise InvalidModelError(f"tensor {tensor.name!r} has no type, or a negative size")
    dtype = NARROW[kind][0] if kind in NARROW else dtype_of(tensor.data_type)
    try:
        array = _decode(tensor, model)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidModelError(f"tensor {tensor.name!r} is damaged: {error}") from None
    if kind in NARROW:
        return Widened(array, kind)
    if array.dtype == np.float64:
        # A finite mask value must stay finite, or multiplying it by zero gives NaN.
        array = np.where(np.isinf(array), array, np.clip(array, np.finfo(F32).min, np.finfo(F32).max))
    return Const(array.astype(dtype, copy=False))


def read_sparse(sparse: SparseTensorProto, model: Path) -> Const:
    values, indices = read_tensor(sparse.values, model).array, read_tensor(sparse.indices, model).array
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    except (ValueError, TypeError, IndexError) as error:
        raise InvalidModelError(f"sparse tensor {sparse.values.name!r} is damaged: {error}") from None
    return Const(dense)


def _decode(tensor: TensorProto, model: Path) -> np.ndarray:
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    data = _external_bytes(tensor, model)
    return numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data))


def _external_bytes(tensor: TensorProto, model: Path) -> bytes:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    path = Path(os.path.realpath(model.parent / location))
    # In a cache, the model and its data are both links into one store, which then is the model's folder too.
    if not any(path.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise InvalidModelError(f"tensor {tensor.name!r} is stored in {location!r}, outside the model's folder")
    if not os.path.isfile(path):  # noqa: PTH113, as Path.is_file raises for a name that is too long
        raise InvalidModelError(f"tensor {tensor.name!r} is stored in {location!r}, which is not beside the model")
    bits = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}.get(type_name(tensor.data_type))
    bits = bits or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    offset, length = int(fields.get("offset", 0)), -(-math.prod(tensor.dims) * bits // 8)
    if int(fields.get("length", 0)) not in (0, length):
        raise ValueError(f"its shape needs {length} bytes, not {fields['length']}")
    if offset < 0 or offset + length > path.stat().st_size:
        raise InvalidModelError(f"{location!r} is cut short: it ends before tensor {tensor.name!r} does")
    with reading(path) as file:
        file.seek(offset)
        return file.read(length)
