"""Pinned noise: numbers that stand in for random ones, so that two runs can be compared.

A tensor of it depends on the distribution and the shape alone, and every framework's oracle can compute it. Saved
references hold results of it, so it must never change.
"""

from __future__ import annotations

from functools import cache
from statistics import NormalDist

import numpy as np

from mnnconv.ir import build, ops
from mnnconv.ir.graph import Graph
from mnnconv.ir.ops.random import Distribution
from mnnconv.ir.rewrite import rewrite
from mnnconv.ir.types import F32, I32
from mnnconv.ir.value import Node, Value

#: A prime, so that the noise does not repeat along any usual axis.
PERIOD = 1021
# Odd multiples of half this share are exact in float16, and never equal a round threshold.
_LEVELS = 1024


@cache
def table(kind: Distribution) -> np.ndarray:
    """One period: evenly spaced quantiles, shuffled. NumPy promises never to change `RandomState`."""
    levels = np.random.RandomState(int(kind == "normal")).permutation(_LEVELS)[:PERIOD]
    quantiles = ((levels + 0.5) / _LEVELS).tolist()
    return np.array(quantiles if kind == "uniform" else [NormalDist().inv_cdf(q) for q in quantiles], F32)


def pinned(kind: Distribution, shape: Value) -> Value:
    """The last element is the table's first, and so on backwards: a file skips numbers at the start of a draw."""
    shape = shape.astype(I32)
    count = build.reduce("prod", shape)
    return ops.Reshape(allow_zero=True)(ops.Gather(0)(table(kind), (count - 1 - build.arange(count)) % PERIOD), shape)


def pin(graph: Graph) -> Graph:
    """`graph` with pinned noise in place of its random numbers."""

    def replace(node: Node) -> Value | None:
        return pinned(node.op.kind, *node.inputs) if isinstance(node.op, ops.Random) else None

    return rewrite(graph, replace) if graph.draws else graph
