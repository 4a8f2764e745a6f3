"""The kernels' source files, and what Python needs to know from them: parameters and enumerations."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources

from mnnconv.runtime.gpu.cache import digest
from mnnconv.runtime.gpu.driver import Variant

#: The 32-bit lanes of each type of number that a kernel may take.
LANES = {"float": 1, "int": 1, "int2": 2, "int4": 4, "int8": 8}

_KERNELS = resources.files("mnnconv.kernels")
_FOLDER = _KERNELS / "opencl"
#: The files whose division and square root must round correctly, as quantizing rounds a quotient.
EXACT = ("elementwise",)


@cache
def text(file: str) -> str:
    """All that is compiled for a file."""
    return expanded("common.cl") + expanded(f"{file}.cl")


def macros(variant: Variant) -> str:
    return "".join(f"#define {define.replace('=', ' ', 1)}\n" for define in variant.defines)


def expanded(name: str) -> str:
    """A file with those that it includes, since a driver would look for them on the disk."""
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate((_FOLDER / name).read_text("utf-8").splitlines(), 1):
        included = re.fullmatch(r'#include "(.*)"', line)
        lines.append(f'{expanded(included[1])}#line {number + 1} "{name}"' if included else line)
    return "\n".join(lines) + "\n"


@cache
def version() -> str:
    """A digest of all sources."""
    folders = [folder for folder in _KERNELS.iterdir() if folder.name in ("opencl", "wgsl")]
    return digest(*sorted(file.read_text("utf-8") for folder in folders for file in folder.iterdir()))


@cache
def declarations(file: str, kernel: str) -> dict[str, str]:
    """The text that declares each parameter, in order."""
    source = text(file).replace("\\\n", " ")
    groups = dict(re.findall(r"#define (\w+_PARAMETERS) (.*)", source))
    (listing,) = re.findall(rf"(?:void|_KERNEL)\s+{kernel}\(([^)]*)\)", source)
    while group := re.search(r"\w+_PARAMETERS", listing):
        listing = listing.replace(group[0], groups[group[0]], 1)
    return {re.findall(r"\w+", part)[-1]: " ".join(part.split()) for part in listing.split(",")}


@cache
def parameters(file: str, kernel: str) -> dict[str, str]:
    """The type of each, in order: "pointer", "VEC4_SOURCE", or a number's, such as "int2"."""
    return {name: "pointer" if "*" in part else part.split()[0] for name, part in declarations(file, kernel).items()}


@cache
def constants(file: str) -> dict[str, int]:
    """The members of the enumerations, in lower case."""
    values: dict[str, int] = {}
    for members in re.findall(r"enum \{([^}]*)\}", text(file)):
        number = 0
        for member in members.lower().split(","):
            name, _, earlier = map(str.strip, member.partition("="))
            values[name] = values[earlier] if earlier else number
            number = values[name] + 1
    return values
