"""The types of OpenCL C, and their names in WGSL."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


class UntranslatableError(Exception):
    """The source is outside the part of OpenCL C that the translator knows."""


# WGSL has no small integers, so they are held in 32 bits.
_SCALARS = {
    "bool": ("bool", "bool"),
    "char": ("int8", "i32"),
    "uchar": ("uint8", "i32"),
    "short": ("int16", "i32"),
    "ushort": ("uint16", "i32"),
    "int": ("int32", "i32"),
    "uint": ("uint32", "u32"),
    "half": ("float16", "f16"),
    "float": ("float32", "f32"),
}


@dataclass(frozen=True)
class Number:
    """A scalar or a vector. One of more than four lanes is an array of vectors, whose lanes can only be read."""

    scalar: str
    lanes: int = 1

    def __str__(self) -> str:
        name = _SCALARS[self.scalar][1]
        if self.lanes > 4:
            return f"array<vec4<{name}>, {self.lanes // 4}>"
        return name if self.lanes == 1 else f"vec{self.lanes}<{name}>"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_SCALARS[self.scalar][0])

    @property
    def size(self) -> int:
        """In bytes, which is also the alignment. Three lanes take the room of four."""
        return self.dtype.itemsize * (4 if self.lanes == 3 else self.lanes)

    @property
    def floating(self) -> bool:
        return self.scalar in ("half", "float")

    @property
    def small(self) -> bool:
        """Whether C computes with it as an int."""
        return not self.floating and self.dtype.itemsize < 4

    def of(self, scalar: str) -> Number:
        return Number(scalar, self.lanes)


@dataclass(frozen=True)
class Struct:
    name: str
    members: tuple[tuple[str, Type], ...]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Array:
    """Nested arrays are one flat array in WGSL."""

    element: Type
    count: int

    def __str__(self) -> str:
        return f"array<{leaf(self)}, {leaves(self)}>"


@dataclass(frozen=True)
class PointerTo:
    target: Type


Type = Number | Struct | Array | PointerTo

BOOL, INT, UINT, HALF, FLOAT = (Number(scalar) for scalar in ("bool", "int", "uint", "half", "float"))
VOID = Struct("void", ())
NAMED = {
    f"{scalar}{lanes if lanes > 1 else ''}": Number(scalar, lanes)
    for scalar in _SCALARS
    for lanes in ((1,) if scalar == "bool" else (1, 2, 3, 4, 8, 16))
}


def leaf(t: Type) -> Type:
    """The innermost element of nested arrays."""
    return leaf(t.element) if isinstance(t, Array) else t


def leaves(t: Type) -> int:
    return t.count * leaves(t.element) if isinstance(t, Array) else 1


def size_of(t: Type) -> int:
    """The bytes that a variable takes; for a struct, no fewer."""
    element = leaf(t)
    return leaves(t) * (16 * len(element.members) if isinstance(element, Struct) else number(element).size)


def number(t: Type) -> Number:
    if not isinstance(t, Number):
        raise UntranslatableError(f"expected a number, not {t}")
    return t


def common(*types: Number) -> Number:
    """C's usual arithmetic conversions. A scalar takes the type of a vector beside it."""
    lanes = max(t.lanes for t in types)
    if lanes > 4:
        raise UntranslatableError(f"no arithmetic on {lanes} lanes")
    scalars = {t.scalar for t in types if t.lanes == lanes}
    return Number(next((scalar for scalar in ("float", "half", "uint") if scalar in scalars), "int"), lanes)
