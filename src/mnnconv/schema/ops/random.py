"""Random numbers.

Stock starts its generator afresh whenever an op runs, from one of two states whatever the seed. So all random ops, and
all iterations of a loop, would get the same numbers. `space_draws` makes each skip another stretch of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mnnconv.errors import Problem, UnsupportedError
from mnnconv.ir import F32, I32, INT_MAX, Graph, Node, Type, Value, build, named, ops, replay
from mnnconv.ir.ops.random import Distribution
from mnnconv.ir.types import require
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import computed_dtype, declared_dtype
from mnnconv.schema.rules import Rules, Site, Target, flipped

rules = Rules()

DISTRIBUTIONS: dict[str, Distribution] = {"RandomUniform": "uniform", "RandomNormal": "normal"}
# Skipped numbers take time too. So a draw moves the next one on by at most this many, and larger ones overlap.
_MAX_LAG = 1021


@rules.lowers(ops.Random)
def lower_random(op: ops.Random, out: Target, shape: Value) -> Value:
    """Any seed but 0 selects the Mersenne Twister in place of a weak generator that differs between systems."""
    return out(flipped(DISTRIBUTIONS)[op.kind], t.RandomUniform(seed=1), shape)


@rules.raises(*DISTRIBUTIONS)
def raise_random(site: Site, shape: Value, *unread: Value) -> Value:
    site.gives = "NCHW"
    return from_standard(site.op, ops.Random(DISTRIBUTIONS[site.op.type])(shape.reshape(-1)))


def from_standard(op: t.Op, noise: Value) -> Value:
    """What a random op of a file makes of standard `noise`. A normal one has `low` as mean and `high` as deviation."""
    table = op.main if isinstance(op.main, t.RandomUniform) else t.RandomUniform()
    dtype, is_normal = computed_dtype(declared_dtype(table.type)), op.type == "RandomNormal"
    require(is_normal or table.low < table.high, "its range is empty")
    if is_normal and dtype != F32:
        raise UnsupportedError(f"normal random numbers of type {dtype}")
    scale = table.high if is_normal else table.high - table.low
    y = noise if scale == 1 else noise * scale
    return (y + table.low if table.low else y).astype(dtype)


def space_draws(graph: Graph) -> Graph:
    """`graph` with each draw taken from its own place in the one sequence of numbers that stock has."""
    return _Spacing(graph).spaced(graph, None) if graph.draws else graph


def _lag(node: Node) -> int:
    return min(node.types[0].size or _MAX_LAG, _MAX_LAG)


class _Spacing:
    """A draw starts after the lags of the ops before it. Each iteration of a loop adds the lags of all ops."""

    def __init__(self, graph: Graph) -> None:
        self._total = sum(_lag(node) for node in graph.all_nodes() if isinstance(node.op, ops.Random))
        self._start = 0

    def spaced(self, graph: Graph, iteration: Value | None) -> Graph:
        """Inside a loop, `iteration` is a number that differs each time that `graph` runs."""
        mapping: dict[Value, Value] = {}
        for node in graph.nodes:
            if not node.op.draws:
                replay([node], mapping)
                continue
            with named(node.name):
                results = self._results(node, [mapping.get(x, x) for x in node.inputs], iteration)
            for old, new in zip(node.outputs, results, strict=True):
                mapping[old], new.name = new, old.name
        return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})

    def _results(self, node: Node, inputs: list[Value], iteration: Value | None) -> Sequence[Value]:
        op, passed = node.op, [iteration] if iteration else []
        if isinstance(op, ops.If):
            branches = (self.spaced(*_with_input(graph, iteration)) for graph in op.subgraphs)
            return ops.If(*branches).apply(*inputs, *passed)
        if isinstance(op, ops.Loop):
            body, outer = _with_input(op.body, iteration)
            inner = body.inputs[0] + outer * _trips(node) if outer else body.inputs[0]
            return replace(op, body=self.spaced(body, inner)).apply(*inputs, *passed)
        skipped = iteration * self._total + self._start if iteration else self._start
        self._start += _lag(node)
        shape = inputs[0].astype(I32)
        if not skipped and node.types[0].shape:
            return [op(shape)]
        numbers = op(build.vector(build.reduce("prod", shape) + skipped)).slice(0, skipped)
        return [ops.Reshape(allow_zero=True)(numbers, shape)]


def _with_input(graph: Graph, iteration: Value | None) -> tuple[Graph, Value | None]:
    """A subgraph that also takes the outer `iteration`, if there is one, and that new input."""
    if iteration is None:
        return graph, None
    formal = Value(Type(I32, ()))
    return Graph([*graph.inputs, formal], graph.outputs), formal


def _trips(loop: Node) -> int:
    (limit,) = loop.inputs[0].items
    if limit in (None, INT_MAX):
        reason = "random numbers in a loop that lies within another and has no constant limit on its iterations"
        raise UnsupportedError([Problem(reason, loop.name)])
    return int(limit)
