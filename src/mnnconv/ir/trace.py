"""Build If and Loop from Python functions. Outer values that the functions use become explicit inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mnnconv.errors import UnsupportedError
from mnnconv.ir import ops
from mnnconv.ir.graph import Graph, ancestors
from mnnconv.ir.rewrite import replay
from mnnconv.ir.types import BOOL, I32, INT_MAX, Type
from mnnconv.ir.value import Const, Operand, Value, as_value, serials

#: (iteration, *carried) -> (go on?, carried values, values to stack)
Body = Callable[..., tuple[Operand, Sequence[Value], Sequence[Value]]]


def branch(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> tuple[Value, ...]:
    """The results of one of two functions. A constant condition calls only that one."""
    condition = _scalar(condition).astype(BOOL)
    if isinstance(condition, Const):
        return tuple(then() if condition.array else otherwise())
    start = next(serials)
    results = [list(then()), list(otherwise())]
    if [y.rank for y in results[0]] != [y.rank for y in results[1]]:
        raise UnsupportedError("a conditional whose branches give results of different ranks")
    outer = _captured([*results[0], *results[1]], start)
    graphs = [_close((), outer, outputs, start) for outputs in results]
    return ops.If(*graphs).apply(condition, *outer)


def loop(trips: Operand | None, condition: Operand, initial: Sequence[Value], body: Body) -> tuple[Value, ...]:
    """Run `body` at most `trips` times, while the condition holds: the last carried values, then the stacks.

    `body` is traced again, with fewer known sizes, for as long as it changes the shape of a carried value.
    """
    types = [x.type for x in initial]
    while True:
        start = next(serials)
        formals = [Value(t) for t in (Type(I32, ()), *types)]
        again, carried, stacked = body(*formals)
        if [y.rank for y in carried] != [x.rank for x in initial]:
            raise UnsupportedError("a loop that changes the rank of a value from one iteration to the next")
        relaxed = [t.union(y.type) for t, y in zip(types, carried, strict=True)]
        if relaxed == types:
            break
        types = relaxed
    outputs = [_scalar(again).astype(BOOL), *carried, *stacked]
    outer = _captured(outputs, start)
    limit = ops.Binary("min")(_scalar(INT_MAX if trips is None else trips), INT_MAX).astype(I32)
    op = ops.Loop(_close(formals, outer, outputs, start), len(initial))
    return op.apply(limit, _scalar(condition).astype(BOOL), *initial, *outer)


def _scalar(operand: Operand) -> Value:
    return as_value(operand).reshape()


def _captured(outputs: Sequence[Value], start: int) -> list[Value]:
    """The values made before `start` that `outputs` read. Constants are shared instead."""
    inner = ancestors(outputs, stop=lambda x: x.serial < start)
    read = [*(x for node in inner for x in node.inputs), *outputs]
    return list(dict.fromkeys(x for x in read if x.serial < start and not x.fixed))


def _close(formals: Sequence[Value], outer: Sequence[Value], outputs: Sequence[Value], start: int) -> Graph:
    mapping = {x: Value(x.type) for x in outer}
    for x, stand_in in mapping.items():
        stand_in.partial = x.partial
    inputs = [*formals, *mapping.values()]
    replay(list(ancestors(outputs, stop=lambda x: x.serial < start)), mapping)
    return Graph.positional(inputs, [mapping.get(y, y) for y in outputs])
