"""Temporary ops that mark the edges of an int8 island. They last from `islands` until `annotate` removes them."""

from __future__ import annotations

from mnnconv.ir import Value, named
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.rules import ANY, Native

#: A float tensor enters an island.
ENTER = "Enter"
#: The result of an int8 op gets its grid.
RESULT = "Result"
#: An int8 tensor is read as floats.
LEAVE = "Leave"


def marked(kind: str, x: Value, grid: Grid) -> Value:
    with named(""):
        return Native(kind, grid.table(), (x.type,), ANY)(x)
