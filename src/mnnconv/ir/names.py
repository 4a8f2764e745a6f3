"""How a value is named when it holds a source tensor in another layout, or times a power of two."""

from __future__ import annotations

import re

import numpy as np

from mnnconv.ir.types import Perm

_TRANSPOSED = re.compile(r"(.+)@(\d{1,2}(?:,\d{1,2})+)", re.DOTALL)
_SCALED = re.compile(r"(.+)\*2\^(-?\d{1,3}(?:\.\d{1,7})?)", re.DOTALL)


def source_of(name: str) -> tuple[str, Perm | None]:
    """("t", (0, 3, 1, 2)) for "t@0,3,1,2": the value is `t.transpose(perm)`. Any other name comes with None."""
    if found := _TRANSPOSED.fullmatch(name):
        perm = tuple(map(int, found[2].split(",")))
        if sorted(perm) == list(range(len(perm))):
            return found[1], perm
    return name, None


def transposed_name(name: str, perm: Perm) -> str:
    """The name for the value called `name` after a transpose by `perm`."""
    source, earlier = source_of(name)
    if earlier is None or len(earlier) != len(perm):
        source, earlier = name, tuple(range(len(perm)))
    axes = [earlier[axis] for axis in perm]
    return source if not source or axes == sorted(axes) else f"{source}@{','.join(map(str, axes))}"


def scaled_name(name: str, exponent: float) -> str:
    """The name for the value called `name` after a division by 2^exponent: "t*2^-5" for 5."""
    return f"{name}*2^{np.format_float_positional(-exponent, 7, trim='-')}" if name and exponent else name


def scale_of(name: str) -> tuple[str, float]:
    """The inverse of `scaled_name`: ("t", 5) for "t*2^-5". Any other name comes with 0."""
    found = _SCALED.fullmatch(name)
    return (found[1], -float(found[2])) if found else (name, 0)
