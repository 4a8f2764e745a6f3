"""Rules that bring a plain while loop, as TFLite writes one, to the counted form that `loops` looks for."""

from __future__ import annotations

import functools

from mnnconv.ir import I32, INT_MAX, Const, Graph, Node, Type, Value, build, inline, loop, ops
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES, uniform, with_constant


@rule(ops.Loop)
def count_trips(node: Node) -> list[Value] | None:
    """A loop that goes on while counters are below fixed limits has a known number of trips, and needs no counters."""
    op, (limit, condition, *arguments) = node.op, node.inputs
    assert isinstance(op, ops.Loop)
    (_, *formals), (next_condition, *results) = op.body.inputs, op.body.results
    counters = [i for i in range(op.carried) if _is_counter(formals[i], results[i])]
    outside = dict(zip(formals[op.carried :], arguments[op.carried :], strict=True))
    starts = {results[i]: arguments[i] for i in counters}
    counts = []
    for term in build.conjuncts(next_condition):
        if term.op != ops.Binary("lt"):
            return None
        counter, end = term.inputs
        if counter not in starts or not (end.fixed or end in outside):
            return None
        counts.append(ops.Binary("max")(outside.get(end, end) - starts[counter], 1))
    trips = ops.Select()(condition, functools.reduce(ops.Binary("min"), counts, ops.Binary("max")(limit, 0)), 0)
    kept = [i for i in range(op.carried) if i not in counters]
    if not kept and len(results) == op.carried:
        return [arguments[i] + trips for i in counters]

    def body(iteration: Value, *carried: Value) -> tuple[bool, list[Value], list[Value]]:
        state = dict(zip(kept, carried, strict=True)) | {i: iteration + arguments[i] for i in counters}
        _, *values = inline(op.body, [iteration, *(state.get(i, x) for i, x in enumerate(arguments))])
        return True, [values[i] for i in kept], values[op.carried :]

    outputs = iter(loop(trips, True, [arguments[i] for i in kept], body))
    return [arguments[i] + trips if i in counters else next(outputs) for i in range(len(results))]


@rule(ops.Loop)
def stack_writes(node: Node) -> list[Value] | None:
    """A list that is rebuilt as list[:i] + [item] + list[i + 1:] and never read is the stack of its items."""
    op, (limit, condition, *arguments) = node.op, node.inputs
    assert isinstance(op, ops.Loop)
    (iteration, *formals), (next_condition, *results) = op.body.inputs, op.body.results
    if not condition.items == next_condition.items == (True,):
        return None
    uses = op.body.use_counts()
    for i in range(op.carried):
        item = _written(formals[i], results[i], iteration)
        if item and uses[formals[i]] == 2 and all(uses[y] == 1 for y in (results[i], *results[i].inputs[::2])):
            break
    else:
        return None
    whole = Graph.positional(op.body.inputs, [item, *results[:i], *results[i + 1 :]])
    others = [*arguments[:i], *arguments[i + 1 : op.carried]]

    def body(iteration: Value, *carried: Value) -> tuple[bool, list[Value], list[Value]]:
        entry, *values = inline(whole, [iteration, *carried[:i], arguments[i], *carried[i:], *arguments[op.carried :]])
        return True, values[: len(others)], [*values[len(others) :], entry.squeeze(0)]

    *outputs, stack = loop(limit, True, others, body)
    return [*outputs[:i], build.concat([stack, arguments[i].slice(0, stack.dim(0))], 0), *outputs[i:]]


def _is_counter(before: Value, after: Value) -> bool:
    step = with_constant(after) if after.op == ops.Binary("add") and after.type == Type(I32, ()) else None
    return step is not None and step[0] is before and step[1] == 1


def _written(before: Value, after: Value, iteration: Value) -> Value | None:
    """The entry that `after` has in place of `before`'s at the iteration's position."""
    if after.op != ops.Concat(0) or len(after.inputs) != 3:
        return None
    head, item, tail = after.inputs
    if item.shape[0] != 1 or not all(x.op == ops.Slice((0,), (1,)) and x.inputs[0] is before for x in (head, tail)):
        return None
    around = _offset(head.inputs[2], iteration) == 0 and _offset(tail.inputs[1], iteration) == 1
    return item if around and uniform(head.inputs[1]) == 0 and uniform(tail.inputs[2]) == INT_MAX else None


def _offset(y: Value, origin: Value, depth: int = 12) -> int | None:
    """k, where `y` is the one number origin + k, and neither is negative."""
    if y is origin:
        return 0
    if not depth or any(n != 1 for n in y.shape):
        return None
    match y.op, y.inputs:
        case ops.Binary("add"), [x, Const(step)] | [Const(step), x] if step.item() > 0:
            offset = _offset(x, origin, depth - 1)
            return None if offset is None else offset + step.item()
        case ops.Gather(0), [Value(op=ops.Concat(0), inputs=[x, *_]), Const(index)] if index.item() == 0:
            return _offset(x, origin, depth - 1)
        case ops.Select(), [Value(op=ops.Binary("lt"), inputs=[x, Const(zero)]), _, other] if other is x and not zero:
            return _offset(x, origin, depth - 1)
        case op, [x, *_] if isinstance(op, RESHAPES):
            return _offset(x, origin, depth - 1)
    return None
