"""Higher-order ops. A subgraph comes as a function from its inputs to a list of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mnnconv.frontends.pytorch.ops.table import translates
from mnnconv.ir import Value, as_value, branch, loop, ops

Subgraph = Callable[..., list[Value]]
Step = tuple[Any, Sequence[Value], Sequence[Value]]


@translates("higher_order.cond")
def cond(condition: Any, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]) -> Sequence[Value]:
    return branch(as_value(condition), lambda: then(*operands), lambda: otherwise(*operands))


@translates("higher_order.while_loop")
def while_loop(test: Subgraph, body: Subgraph, initial: Sequence[Any], others: Sequence[Any]) -> Sequence[Value]:
    def step(_: Value, *carried: Value) -> Step:
        following = body(*carried, *others)
        return test(*following, *others)[0], following, []

    return loop(None, test(*initial, *others)[0], [as_value(x) for x in initial], step)


@translates("higher_order.scan")
def scan(
    body: Subgraph, initial: Sequence[Value], sequences: Sequence[Value], others: Sequence[Any]
) -> Sequence[Value]:
    def step(i: Value, *carried: Value) -> Step:
        results = body(*carried, *(ops.Gather(0, negative=False)(x, i) for x in sequences), *others)
        return True, results[: len(carried)], results[len(carried) :]

    return loop(sequences[0].dim(0), True, initial, step)


@translates("higher_order.map_impl")
def map_(body: Subgraph, sequences: Sequence[Value], others: Sequence[Any]) -> Sequence[Value]:
    return scan(body, [], sequences, others)
