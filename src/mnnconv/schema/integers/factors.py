"""Finds the int64 products with a constant that everyday ids overflow. Stock would wrap them without an error."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mnnconv.errors import Problem
from mnnconv.ir import I32, I64, Const, Graph, Node, Value, ops
from mnnconv.schema.integers.modular import ID_BITS
from mnnconv.schema.integers.ranges import INT32, Interval, hull, interval_of, result_interval

_IDS = Interval(0, 2**ID_BITS - 1)
# Stands for sizes, positions, flags and cast floats. The model's tensors bound those, so they are not refused.
_SMALL = Interval(0, 1)

_MOVES = (ops.Select, ops.Cast, ops.Pad, ops.GatherElements, ops.GatherND)
# Ops whose inputs after the first are indices or sizes, as are the parameters of those that copy.
_INDEXED = (ops.GatherElements, ops.GatherND, ops.Resize, ops.TopK)
_SUMS_AND_PRODUCTS = (ops.Binary("add"), ops.Binary("sub"), ops.Binary("mul"))


def large_factors(graph: Graph, arguments: Sequence[Interval] | None = None) -> Iterator[Problem]:
    """The integer inputs of a model count as ids. Those of a subgraph have the intervals in `arguments`."""
    if arguments is None:
        arguments = [_IDS if x.dtype in (I32, I64) else _SMALL for x in graph.inputs]
    typical = dict(zip(graph.inputs, arguments, strict=True))
    numbers = _used_as_numbers(graph)

    def interval(x: Value) -> Interval:
        return interval_of(x.array) if isinstance(x, Const) and x.dtype in (I32, I64) else typical.get(x, _SMALL)

    for node in graph.nodes:
        for subgraph in node.op.subgraphs:
            counter = [_SMALL] if isinstance(node.op, ops.Loop) else []
            yield from large_factors(subgraph, [*counter, *map(interval, node.inputs[1 + len(counter) :])])
        if len(node.types) != 1 or node.types[0].dtype not in (I32, I64):
            continue
        operands = list(map(interval, node.inputs))
        result = _typical_result(node, operands)
        if not result.within(INT32):
            if node.output.dtype == I64 and node.output in numbers and (factor := _constant_factor(node, operands)):
                yield Problem(_refusal(factor), node.name)
            result = _SMALL
        typical[node.output] = result


def _typical_result(node: Node, operands: list[Interval]) -> Interval:
    match node.op:
        case ops.Binary("mul") if not any(isinstance(x, Const) for x in node.inputs):
            return hull(operands)
        case ops.Reduce() | ops.CumSum():  # mostly a count of the ones in a mask
            return operands[0]
        case op if op.copies or isinstance(op, (ops.Binary, ops.Unary, *_MOVES)):
            return result_interval(node, 0, operands)
    return _SMALL


def _constant_factor(node: Node, operands: list[Interval]) -> int | None:
    """The largest element of a product's constant operand."""
    if node.op != ops.Binary("mul"):
        return None
    factors = (
        max(interval, key=abs) for x, interval in zip(node.inputs, operands, strict=True) if isinstance(x, Const)
    )
    return next(factors, None)


def _refusal(factor: int) -> str:
    return (
        f"multiplying int64 by {factor} overflows for inputs below 2^{ID_BITS}, as MNN computes in 32 bits; "
        "reduce the product by a modulus, or clip the input first"
    )


def _used_as_numbers(graph: Graph) -> set[Value]:
    """The values that do more than add up to an index or a size. Those of a valid run fit in int32."""
    numbers = set(graph.results)
    for node in reversed(graph.nodes):
        op = node.op
        integer_cast = isinstance(op, ops.Cast) and op.dtype in (I32, I64)
        if op.copies or integer_cast or op in _SUMS_AND_PRODUCTS or isinstance(op, ops.Select):
            numbers.update(node.inputs[op.data] if node.output in numbers else ())
        elif isinstance(op, ops.ScatterElements | ops.ScatterND | ops.Pad):
            numbers.update((node.inputs[0], node.inputs[2]))
        elif isinstance(op, _INDEXED):
            numbers.add(node.inputs[0])
        elif not isinstance(op, ops.Range):
            numbers.update(node.inputs)
    return numbers
