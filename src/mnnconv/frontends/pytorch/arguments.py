"""The serialised forms of arguments and of tensors' descriptions. A union is an object with one key, its kind."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.program import Meta, Size, Symbolic, TorchName

Json = Mapping[str, Any]

_STRIDED = 7
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_ENUMS = {
    "as_scalar_type": _DTYPES,
    "as_layout": {_STRIDED: "strided"},
    "as_memory_format": {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"},
}
# Infinities and NaN are written as text, which `float` reads.
_PLAIN: dict[str, Any] = {"as_int": operator.index, "as_float": float, "as_bool": bool, "as_string": str}
_UNIONS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
_NUMBERS = {"sym_int_values": "int64", "sym_float_values": "float32", "sym_bool_values": "bool"}


def only(union: Json) -> tuple[str, Any]:
    (entry,) = union.items()
    return entry


def decoded(argument: Json, scope: Mapping[str, Any]) -> Any:
    """A Python value, in which `scope` has replaced each name. Every device is the CPU."""
    kind, content = only(argument)
    if kind in _PLAIN:
        return _PLAIN[kind](content)
    if kind in _UNIONS:
        return decoded(content, scope)
    if kind in _ENUMS:
        return TorchName(_enum(kind, content))
    if kind in ("as_tensor", "as_name"):
        return scope[content["name"] if kind == "as_tensor" else content]
    if kind.removesuffix("s") in (*_PLAIN, *_UNIONS, "as_tensor"):
        return [decoded({kind[:-1]: member}, scope) for member in content]
    if kind == "as_complex":
        return complex(float(content["real"]), float(content["imag"]))
    if kind in ("as_none", "as_device"):
        return None if kind == "as_none" else "cpu"
    return Unreadable(kind)


class Unreadable(str):
    """The kind of an argument that only ops which we refuse take, such as a script object."""


def names_of(argument: Json) -> list[str]:
    """The names that an input or an output of a node defines."""
    kind, content = only(argument)
    if kind in _UNIONS:
        return names_of(content)
    if kind == "as_tensors":
        return [member["name"] for member in content]
    return [content["name"]] if kind == "as_tensor" else [content] if kind == "as_name" else []


def meta_of(graph: Json, name: str) -> Meta:
    for table, dtype in _NUMBERS.items():
        if name in graph.get(table, ()):
            return Meta(dtype, number=_size(graph[table][name]) if dtype == "int64" else Symbolic(name, None))
    return tensor_meta(graph["tensor_values"][name])


def tensor_meta(meta: Json) -> Meta:
    _enum("as_layout", meta["layout"])
    sizes, strides = (tuple(map(_size, meta[key])) for key in ("sizes", "strides"))
    dtype, offset = _enum("as_scalar_type", meta["dtype"]), _size(meta["storage_offset"])
    return Meta(dtype, sizes, strides, offset, str(meta["device"]))


def _size(size: Json) -> Size:
    kind, content = only(size)
    if kind == "as_int":
        return operator.index(content)
    return Symbolic(str(content["expr_str"]), content["hint"] and operator.index(content["hint"]["as_int"]))


def _enum(kind: str, code: int) -> str:
    if code not in _ENUMS[kind]:
        what = "sparse tensors are" if kind == "as_layout" else f"the {kind[3:].replace('_', ' ')} {code} is"
        raise UnsupportedError(f"{what} not supported")
    return _ENUMS[kind][code]
