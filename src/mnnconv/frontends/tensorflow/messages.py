"""The fields of a GraphDef that we read, and its tensors as arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.frontends.protos import Messages
from mnnconv.ir import BOOL, F32, I8, I32, I64, INT_MAX, U8, Dims
from mnnconv.ir.limits import check_folded

# In the order of their numbers. The type of a reference to a variable is 100 higher.
_TYPE_NAMES = (
    "invalid", "float", "double", "int32", "uint8", "int16", "int8", "string", "complex64", "int64", "bool", "qint8",
    "quint8", "qint32", "bfloat16", "qint16", "quint16", "uint16", "complex128", "half", "resource", "variant",
    "uint32", "uint64", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz",
    "int4", "uint4", "int2", "uint2",
)  # fmt: skip
_LABELS = "".join(f"DT_{name.upper()} = {i}; DT_{name.upper()}_REF = {i + 100};" for i, name in enumerate(_TYPE_NAMES))

MESSAGES = Messages(
    f"enum DataType {{ {_LABELS} }}"
    """
    message GraphDef { repeated NodeDef node = 1; Library library = 2; Versions versions = 4; }
    message Versions { int32 producer = 1; }
    message NodeDef { string name = 1; string op = 2; repeated string input = 3; map<string, AttrValue> attr = 5; }
    message AttrValue {
      oneof value {
        List list = 1; bytes s = 2; int64 i = 3; float f = 4; bool b = 5; DataType type = 6; Shape shape = 7;
        Tensor tensor = 8; string placeholder = 9; Callee func = 10;
      }
    }
    message List {
      repeated bytes s = 2; repeated int64 i = 3; repeated float f = 4; repeated bool b = 5;
      repeated DataType type = 6; repeated Shape shape = 7; repeated Tensor tensor = 8; repeated Callee func = 9;
    }
    message Callee { string name = 1; }
    message Shape { repeated Dim dim = 2; bool unknown_rank = 3; }
    message Dim { int64 size = 1; }
    message Tensor {
      DataType dtype = 1; Shape tensor_shape = 2; bytes tensor_content = 4;
      repeated float float_val = 5; repeated double double_val = 6; repeated int32 int_val = 7;
      repeated int64 int64_val = 10; repeated bool bool_val = 11; repeated int32 half_val = 13;
      repeated uint32 uint32_val = 16; repeated uint64 uint64_val = 17;
    }
    message Library { repeated FunctionDef function = 1; }
    message FunctionDef { Signature signature = 1; repeated NodeDef node_def = 3; map<string, string> ret = 4; }
    message Signature { string name = 1; repeated Argument input_arg = 2; repeated Argument output_arg = 3; }
    message Argument { string name = 1; }
    """,
    proto3=True,
)

_DTYPES = {
    **dict.fromkeys(("float", "double", "half", "bfloat16"), F32),
    **dict.fromkeys(("int32", "qint32"), I32),
    **dict.fromkeys(("int8", "qint8"), I8),
    **dict.fromkeys(("uint8", "quint8"), U8),
    "int64": I64,
    "bool": BOOL,
}

# How the elements are stored, and the field that holds them when `tensor_content` does not.
_STORAGE = {
    "float": ("<f4", "float_val"),
    "double": ("<f8", "double_val"),
    "half": ("<u2", "half_val"),
    "bfloat16": ("<u2", "half_val"),
    "bool": ("u1", "bool_val"),
    "int64": ("<i8", "int64_val"),
    "uint32": ("<u4", "uint32_val"),
    **dict.fromkeys(("int32", "qint32"), ("<i4", "int_val")),
    **dict.fromkeys(("int16", "qint16"), ("<i2", "int_val")),
    **dict.fromkeys(("uint16", "quint16"), ("<u2", "int_val")),
    **dict.fromkeys(("int8", "qint8"), ("i1", "int_val")),
    **dict.fromkeys(("uint8", "quint8"), ("u1", "int_val")),
}


def type_name(number: int) -> str:
    return _TYPE_NAMES[number % 100] if number >= 0 and number % 100 < len(_TYPE_NAMES) else f"type {number}"


def dtype_of(name: str) -> np.dtype:
    """The IR's dtype for one of TensorFlow's types."""
    if name not in _DTYPES:
        raise UnsupportedError(f"{name} tensors are not supported")
    return _DTYPES[name]


def shape_of(shape: Any) -> Dims | None:
    """None if the rank is unknown."""
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


def array_of(tensor: Any) -> np.ndarray:
    """Integers of a width that the IR lacks are widened."""
    name, shape = type_name(tensor.dtype), [dim.size for dim in tensor.tensor_shape.dim]
    if name not in _STORAGE:
        raise UnsupportedError(f"{name} tensors are not supported")
    if not all(0 <= size <= INT_MAX for size in (*shape, math.prod(shape))):
        raise InvalidModelError(f"a tensor cannot have the shape {shape}")
    stored = _elements(tensor, *_STORAGE[name], count=math.prod(shape)).reshape(shape)
    if name == "half":
        stored = stored.view("<f2")
    elif name == "bfloat16":
        stored = np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
    with np.errstate(over="ignore"):
        return stored.astype(_DTYPES.get(name, I64 if name == "uint32" else I32), copy=False)


def _elements(tensor: Any, storage: str, field: str, *, count: int) -> np.ndarray:
    """A list that is too short stands for one in which its last element repeats; an empty one, for zeros."""
    if content := tensor.tensor_content:
        if len(content) != count * np.dtype(storage).itemsize:
            raise InvalidModelError(f"a tensor of {count} elements holds {len(content)} bytes")
        return np.frombuffer(content, storage)
    check_folded(count, len(getattr(tensor, field)))
    listed = np.array(getattr(tensor, field)[:count]).astype(storage)
    if len(listed) <= 1:
        return np.full(count, listed[0] if len(listed) else 0, storage)
    return np.pad(listed, (0, count - len(listed)), "edge")
