"""How a table of the format is declared: a class whose annotated attributes are its fields, in slot order.

`int` is i32 and `float` is f32. An enum is held as the name of its value. A `Sequence` is read into a list, and the
array types, which are for bulk data, as a view of the file. An empty vector is never written: stock tests for presence.

`kernels/_tables.pyx` reads a file by these declarations, and tells the kinds of field apart by their `form`.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, dataclass_transform

import numpy as np


class Scalar:
    """A number of a NumPy type. `names` makes it an enum: they count up from 0, or from a `NAME=value`."""

    form = "scalar"

    def __init__(self, dtype: str, names: str = "") -> None:
        self.dtype = np.dtype(dtype)
        self.size = self.dtype.itemsize
        # As the `struct` module knows it. NumPy's "l" is int64 on Linux, and int32 on Windows.
        self.code = {"<i4": "i", "<u4": "I", "<i8": "q"}.get(self.dtype.str, self.dtype.char)
        self.names: dict[int, str] = {}
        number = -1
        for entry in names.split():
            name, _, given = entry.partition("=")
            number = int(given) if given else number + 1
            self.names[number] = name
        self.numbers = {name: number for number, name in self.names.items()}

    def held(self, number: Any) -> Any:
        """A stored number as a table holds it. An enum value of a later release is named by its digits."""
        return self.names.get(number) or str(number) if self.names else number

    def stored(self, value: Any) -> Any:
        if not self.names:
            return value
        return self.numbers[value] if value in self.numbers else int(value)


@dataclass(frozen=True)
class Array:
    form = "array"
    dtype: np.dtype


@dataclass(frozen=True)
class Vector:
    form = "vector"
    element: Kind


@dataclass(frozen=True)
class Union:
    """Takes two slots: the tag, which names a table, and that table."""

    form = "union"
    tag: Scalar

    def member(self, tag: str) -> type[Table] | Unlisted | None:
        """The class of table that a tag names. Where there is none to read, the field's value."""
        return Table.named.get(tag) or (None if tag == "NONE" else Unlisted(tag=tag))


class Field(NamedTuple):
    name: str
    slot: int
    kind: Kind
    default: Any


@dataclass_transform(kw_only_default=True)
class Table:
    """`vars(table)` holds the fields that are present; the others read as the class's defaults."""

    named: ClassVar[dict[str, type[Table]]] = {}

    def __init_subclass__(cls) -> None:
        Table.named[cls.__name__] = cls

    def __init__(self, **present: Any) -> None:
        self.__dict__ = present

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Unlisted(Table):
    """Stands for a parameter table whose fields we do not know."""

    tag: str = ""


Kind: typing.TypeAlias = "Scalar | Array | Vector | Union | type[str] | type[Table]"

I8 = Annotated[int, Scalar("i1")]
U32 = Annotated[int, Scalar("<u4")]
I64 = Annotated[int, Scalar("<i8")]
Floats = Annotated[np.ndarray | None, Array(np.dtype("<f4"))]
Int8s = Annotated[np.ndarray | None, Array(np.dtype("i1"))]
Int32s = Annotated[np.ndarray | None, Array(np.dtype("<i4"))]
Int64s = Annotated[np.ndarray | None, Array(np.dtype("<i8"))]
Uint8s = Annotated[np.ndarray | None, Array(np.dtype("u1"))]
Uint16s = Annotated[np.ndarray | None, Array(np.dtype("<u2"))]
Uint32s = Annotated[np.ndarray | None, Array(np.dtype("<u4"))]

_PLAIN: dict[str, Kind] = {"int": Scalar("<i4"), "float": Scalar("<f4"), "bool": Scalar("?"), "str": str}


def _fields(table: type[Table]) -> tuple[Field, ...]:
    found: list[Field] = []
    slot = -1
    for name, annotation in table.__annotations__.items():
        kind = _kind(annotation, sys.modules[table.__module__])
        slot += 2 if isinstance(kind, Union) else 1
        found.append(Field(name, slot, kind, getattr(table, name)))
    return tuple(found)


fields = typing.cast("Callable[[type[Table]], tuple[Field, ...]]", functools.cache(_fields))


@functools.cache
def _kind(annotation: str, module: types.ModuleType) -> Kind:
    """Read from its text, as `typing.get_type_hints` would take a tenth of the time in which a small model loads."""
    annotation = annotation.removesuffix(" | None")
    if annotation.startswith("Sequence["):
        return Vector(_kind(annotation.removeprefix("Sequence[").removesuffix("]"), module))
    known = _PLAIN.get(annotation) or Table.named.get(annotation)
    return known or operator.attrgetter(annotation)(module).__metadata__[0]


def is_absent(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, list | tuple) and not value)
