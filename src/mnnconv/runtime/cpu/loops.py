"""The arguments of the loops in `loops.h`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mnnconv.ir.symbolic import ceil_div, hint, if_less, maximum, minimum, roughly_less
from mnnconv.runtime.planning.view import View, merge_axes

# The elements in a patch, the unit of work: few enough for a second pass to find them in the first-level cache.
PATCH = 4096
# A transposed patch is about square, so that both sides use whole cache lines.
TRANSPOSED_COLUMNS = 64


def nest(loops: Sequence[Sequence[int]], *names: str) -> tuple[dict[str, Any], dict[str, Any], int]:
    """From the result of `merge_axes`: a C `nest`, each view's strides under its name, and the number of rounds."""
    if not loops:
        return {"rank": 0}, {}, 1
    extents, *strides = zip(*loops, strict=True)
    return {"rank": len(loops), "extent": extents}, dict(zip(names, strides, strict=True)), math.prod(extents)


def loops_of(y: View, operands: Sequence[View]) -> list[list[int]]:
    """At least two loops that visit `y` and the operands, in the order of `y`'s memory."""
    order = y.order
    loops = merge_axes([y.shape[i] for i in order], *([x.strides[i] for i in order] for x in (y, *operands)))
    return loops + [[1] * (2 + len(operands)) for _ in range(2 - len(loops))]


def walk_of(loops: list[list[int]], names: Sequence[str], rows: int | None = None) -> tuple[int, dict[str, Any]]:
    """The number of patches, and the arguments that describe them. Loop `rows` is the second axis of a transpose."""
    columns = minimum(loops[0][0], PATCH)
    if rows is not None:
        columns = minimum(columns, TRANSPOSED_COLUMNS * maximum(1, TRANSPOSED_COLUMNS // loops[rows][0]))
    elif len(loops) > 2 and roughly_less(columns * loops[1][0], TRANSPOSED_COLUMNS):
        rows = max(range(1, len(loops)), key=lambda i: hint(loops[i][0]))
    loops.insert(1, loops.pop(rows or 1))
    height = PATCH // columns
    height = if_less(16, height, height - height % 16, height)
    loop_nest, strides, rounds = nest(loops, *names)
    width, length = loops[0][0], loops[1][0]
    items = rounds // (width * length) * ceil_div(width, columns) * ceil_div(length, height)
    return items, {"shape": {"loops": loop_nest, "patch_columns": columns, "patch_rows": height}, **strides}
