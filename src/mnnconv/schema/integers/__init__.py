"""int64 in a format that has only int32.

An int64 op whose result may not fit is marked in the file, in a type field that stock ignores. Our reader makes it a
checked op, which gives the exact value or an error. Stock cannot check, so `prepare` first rewrites what can be
computed exactly in 32 bits, and refuses products that everyday inputs would overflow.
"""

from __future__ import annotations

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Graph, rewrite
from mnnconv.schema.integers.factors import large_factors
from mnnconv.schema.integers.ranges import Ranges
from mnnconv.schema.integers.rewrites import Int64Rule

__all__ = ["Ranges", "prepare"]


def prepare(graph: Graph) -> Graph:
    graph = rewrite(graph, Int64Rule())
    if problems := list(large_factors(graph)):
        raise UnsupportedError(problems)
    return graph
