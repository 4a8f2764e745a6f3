"""How a value is named when it holds a source tensor in another layout."""

from __future__ import annotations

import re

from mnnconv.ir import Perm

_TRANSPOSED = re.compile(r"(.+)@(\d{1,2}(?:,\d{1,2})+)", re.DOTALL)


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
