"""Calls of C kernels: their argument structs, laid out from the declarations that the library carries."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.kernels import _cpu

#: The instruction sets that only add a product of bytes to another.
EXTENDS = {"avx512_vnni": "avx512", "avx_vnni": "avx2", "neon_dot": "neon", "neon_i8mm": "neon_dot"}
#: The kernels that may report a fault.
FALLIBLE = ("gather",)

_NUMBERS = {"isize": ("n", struct.calcsize("n")), "float": ("f", struct.calcsize("f"))}
_POINTER_SIZE = struct.calcsize("P")
_DECLARATOR = re.compile(r"(\*?)\s*(\w+)\s*(?:\[(\d+)\])?")


class Record:
    """A C struct. `_cpu.write_record` explains its fields."""

    def __init__(self, text: str, size: int, types: Mapping[str, Record | dict[str, int]]) -> None:
        self.size = size
        self._text, self._types = text, types

    @cached_property
    def fields(self) -> dict[str, tuple[int, str, Any]]:
        fields, offset = {}, 0
        for statement in filter(str.strip, self._text.split(";")):
            base, declarators = statement.replace("const ", "").split(None, 1)
            for star, name, length in _DECLARATOR.findall(declarators):
                kind, detail, width, alignment = _describe(base, bool(star), int(length or 0), self._types)
                offset += -offset % alignment
                fields[name] = offset, kind, detail
                offset += width
        if offset + -offset % _POINTER_SIZE != self.size:
            raise TypeError(f"the compiler laid out another struct than {self._text!r}")
        return fields


def _describe(base: str, pointer: bool, length: int, types: Mapping[str, Any]) -> tuple[str, Any, int, int]:
    """A field's kind, detail, size and alignment."""
    if pointer:
        return "P", None, _POINTER_SIZE, _POINTER_SIZE
    if base in _NUMBERS:
        kind, size = _NUMBERS[base]
        return kind, length, size * (length or 1), size
    if isinstance(record := types[base], Record):
        return "R", record.fields, record.size, _POINTER_SIZE
    return "C", types[base], _POINTER_SIZE, _POINTER_SIZE


@dataclass(frozen=True, slots=True)
class Kernel:
    kernel_set: str
    name: str
    address: int
    arguments: Record

    def encode(
        self, values: dict[str, Any], late: list[tuple[int, Any]] | None = None
    ) -> tuple[bytearray, list[tuple[int, Any]]]:
        """The struct without its pointers, and the position and the given value of each of those.

        `late` receives the same for the symbolic integers.
        """
        data = bytearray(self.arguments.size)
        return data, _cpu.write_record(self.arguments.fields, data, values, late)


class Call(NamedTuple):
    """One command; `engine/program.h` explains the fields.

    A pointer is (position, target, offset in bytes). Its target is an array, or the index of one of a run's buffers.
    """

    kernel: Kernel
    arguments: bytearray
    pointers: list[tuple[int, np.ndarray | int, int]]
    items: int
    tasks: int
    scratch_offset: int
    scratch_bytes: int
    late: Sequence[tuple[int, Any]] = ()  # the position and the symbol of each integer that is bound later


def usable_sets(family: str) -> list[tuple[str, str]]:
    """The name and the instruction set of each build of a family of kernels that runs here, the fastest first."""
    return [(name, isa) for name, isa, usable in _cpu.kernel_sets() if usable and name.startswith(f"{family}_")]


def isa_of(family: str, isa: str) -> str:
    """What a family is built for, given `isa`. One that has no use for what a set adds to another gets that other."""
    if family == "int8" or isa not in EXTENDS or (family == "blocks" and isa != "neon_i8mm"):
        return isa
    return isa_of(family, EXTENDS[isa])


def chosen_isa(family: str, isa: str | None = None) -> str:
    """A family's build for the instruction set that `isa` or else MNNCONV_ISA names, or else the fastest here."""
    usable = [name for _, name in usable_sets("int8")]
    isa = isa or os.environ.get("MNNCONV_ISA", "").strip().lower() or usable[0]
    if isa not in usable:
        raise UsageError(f"MNNCONV_ISA is {isa!r}, but this processor offers {', '.join(usable)}")
    return isa_of(family, isa)


@cache
def load(kernel_set: str) -> dict[str, Kernel]:
    """The kernels of a set, by name."""
    index = [name for name, _, _ in _cpu.kernel_sets()].index(kernel_set)
    types: dict[str, Record | dict[str, int]] = {}
    kernels = {}
    for kind, name, text, size, address in _cpu.declarations(index):
        if kind == "choices":
            types[name] = {choice: number for number, choice in enumerate(text.lower().replace(",", " ").split())}
        elif kind == "record":
            types[name] = Record(text, size, types)
        else:
            kernels[name] = Kernel(kernel_set, name, address, Record(text, size, types))
    return kernels
