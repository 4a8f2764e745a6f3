"""Which of the kernels' C files a plan needs. They are read from the installed package."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mnnconv.kernels import calls
from mnnconv.runtime.standalone.target import FEATURES, Feature

ROOT = Path(calls.__file__).parent / "cpu"

ENGINE = ("engine/program.c", "engine/system.c", "engine/threads.c")
_ALWAYS = (*ENGINE, "engine/encoded.h", "engine/system.cmake", "kernels.cmake")
_HALF_PRODUCT, _HALVES = "half/product.h", ("half/narrow.c", "half/product.c")

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_KERNEL = re.compile(r"^KERNEL\((\w+),", re.MULTILINE)
_FUNCTION = re.compile(r"^(?!static |typedef |INLINE )\w[\w ]*[ *](\w+)\(", re.MULTILINE)


@dataclass(frozen=True)
class KernelSet:
    """The files of one family that are compiled for one instruction set."""

    family: str
    isa: str
    files: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.family}_{self.isa}"

    @property
    def feature(self) -> Feature | None:
        return FEATURES.get(self.name) or FEATURES.get(self.isa)


@cache
def read(path: str) -> str:
    return (ROOT / path).read_text("utf-8")


def kernel_sets(kernels: Iterable[calls.Kernel], half: bool) -> list[KernelSet]:
    wanted: dict[str, list[str]] = {}
    for kernel in kernels:
        wanted.setdefault(kernel.kernel_set, []).append(_homes()[kernel.name])
    sets = []
    for name, homes in sorted(wanted.items()):
        family, isa = name.split("_", 1)
        reached = _reached(homes)
        sets.append(KernelSet(family, isa, [path for path in reached if path.endswith(".c")]))
        if half and _HALF_PRODUCT in reached:
            sets.append(KernelSet("half", isa, _HALVES))
    return sets


def files_of(sets: Iterable[KernelSet]) -> list[str]:
    """All that a project with these sets copies."""
    return _reached([*_ALWAYS, *(path for each in sets for path in each.files)])


def engine_functions() -> list[str]:
    return [name for path in ENGINE for name in _FUNCTION.findall(read(path.removesuffix("c") + "h"))]


@cache
def _homes() -> dict[str, str]:
    """The file of each kernel."""
    paths = (file.relative_to(ROOT).as_posix() for file in ROOT.glob("*/*.c"))
    return {name: path for path in paths for name in _KERNEL.findall(read(path))}


def _reached(paths: Iterable[str]) -> list[str]:
    """With what they include. A header that declares a function brings the C file of its name, which defines it."""
    found, pending = set(), list(paths)
    while pending:
        if (path := pending.pop()) in found:
            continue
        found.add(path)
        folder = posixpath.dirname(path)
        pending += [posixpath.normpath(posixpath.join(folder, name)) for name in _INCLUDE.findall(read(path))]
        if path.endswith(".h") and path != _HALF_PRODUCT and _FUNCTION.search(read(path)):
            pending.append(path.removesuffix("h") + "c")
    return sorted(found)
