"""Passing a kernel's numbers in a few vectors, since each argument makes a launch dearer for the host.

The driver is given kernels that take their buffers first, and then all numbers as the lanes of some `int16`s.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable
from functools import lru_cache

from mnnconv.runtime.gpu import sources

LANES = 16

_KERNEL_HEADER = re.compile(r"^((?:kernel .*)?void|\w+_KERNEL) (\w+)\(([^)]*)\)", re.MULTILINE)
# The brace after a header that has been given its own. Two headers may share it, on either side of an #else.
_SECOND_BRACE = re.compile(r"(/\*unpacked\*/(?:(?!/\*unpacked\*/)[^{])*)\{(?![^\n]*/\*unpacked\*/)")


@lru_cache(64)
def with_packed_numbers(file: str, text: str) -> str:
    """The text of a file with each kernel's header rewritten. Lines keep their numbers."""

    def header(found: re.Match[str]) -> str:
        start, name, listing = found.groups()
        return f"{start} {name}{_packed(file, name)} /*unpacked*/" + "\n" * listing.count("\n")

    return _SECOND_BRACE.sub(r"\1", _KERNEL_HEADER.sub(header, text))


def _packed(file: str, kernel: str) -> str:
    """The new parameters, and the start of a body that declares the old ones."""
    buffers, statements, used = [], [], 0
    declarations = sources.declarations(file, kernel)
    for name, kind in sources.parameters(file, kernel).items():
        if count := sources.LANES.get(kind):
            lanes = ", ".join(f"numbers{at // LANES}.s{at % LANES:x}" for at in range(used, used + count))
            statements.append(f"{kind} {name} = {'as_float' if kind == 'float' else f'({kind})'}({lanes});")
            used += count
        else:
            buffers.append(declarations[name])
    vectors = [f"int{LANES} numbers{index}" for index in range(-(-used // LANES))]
    return f"({', '.join(buffers + vectors)}) {{ {' '.join(statements)}"


def vectors(numbers: Iterable[bytes | list[int]]) -> list[bytes | list[int]]:
    """The arguments for the numbers of a call: bytes, or lanes where one waits to be bound."""
    lanes = [lane for number in numbers for lane in (array("i", number) if isinstance(number, bytes) else number)]
    lanes += [0] * (-len(lanes) % LANES)
    parts = (lanes[at : at + LANES] for at in range(0, len(lanes), LANES))
    return [array("i", part).tobytes() if all(type(lane) is int for lane in part) else part for part in parts]
