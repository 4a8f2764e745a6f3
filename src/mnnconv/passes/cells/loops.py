"""Turns a counted loop around one step of a recurrent op into that op over the sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mnnconv.ir import Node, Value, build, named, ops, sizes
from mnnconv.passes.cells.steps import initial_state
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES


@rule(ops.Loop)
def loop_to_sequence(node: Node) -> list[Value] | None:
    loop, (limit, condition, *arguments) = node.op, node.inputs
    assert isinstance(loop, ops.Loop)
    next_condition, *results = loop.body.results
    if not condition.items == next_condition.items == (True,):
        return None
    if loop.draws or not any(isinstance(inner.op, ops.Recurrent) for inner in loop.body.nodes):
        return None
    body = _Body(loop, ops.Binary("max")(limit, 0), arguments)
    for inner in loop.body.nodes:
        body.add(inner)
    carried = zip(loop.body.inputs[1:], results[: loop.carried], strict=False)
    outputs = [*(body.final(*pair) for pair in carried), *map(body.stacks.get, results[loop.carried :])]
    found = [y for y in outputs if y]
    return found if body.finals and len(found) == len(outputs) else None


def _unreshaped(x: Value) -> Value:
    """The value from which `x` differs only in axes of size 1."""
    if isinstance(x.op, RESHAPES) and sizes.without_units(x.inputs[0]) == sizes.without_units(x):
        return _unreshaped(x.inputs[0])
    return x


class _Body:
    """The body's values outside the loop: the same in every iteration, or stacked over all iterations."""

    def __init__(self, loop: ops.Loop, trips: Value, arguments: Sequence[Value]) -> None:
        self.trips = trips
        self.iteration, *formals = loop.body.inputs
        self.initial = dict(zip(formals[: loop.carried], arguments, strict=False))
        self.updates = dict(zip(self.initial, loop.body.results[1:], strict=False))
        self.invariants = dict(zip(formals[loop.carried :], arguments[loop.carried :], strict=True))
        self.stacks = {self.iteration: build.arange(trips)}
        self.finals: dict[Value, Value] = {}  # for each carried state

    def add(self, node: Node) -> None:
        """Hoist the node out of the loop, if its inputs are hoisted and it has a form for all iterations at once."""
        outer = [y for x in node.inputs if (y := self._invariant(x))]
        with named(node.name):
            if len(outer) == len(node.inputs):
                self.invariants.update(zip(node.outputs, node.op.apply(*outer), strict=True))
            elif isinstance(node.op, ops.Recurrent):
                self._add_steps(node, node.op)
            elif stack := self._stacked(node):
                self.stacks[node.output] = stack

    def final(self, formal: Value, result: Value) -> Value | None:
        """A carried value after the last iteration."""
        if result is formal:
            return self.initial[formal]
        if formal in self.finals:
            return self.finals[formal]
        if result not in self.stacks or self.initial[formal].shape != result.shape:
            return None
        return build.take(build.concat([self.initial[formal].unsqueeze(0), self.stacks[result]], 0), self.trips)

    def _invariant(self, x: Value) -> Value | None:
        return x if x.fixed else self.invariants.get(x)

    def _add_steps(self, node: Node, op: ops.Recurrent) -> None:
        x, weights = node.inputs[0], node.inputs[1 : -op.states]
        formals = [_unreshaped(state) for state in node.inputs[-op.states :]]
        width = node.types[0].shape[3]
        if x not in self.stacks or node.types[0].shape[:2] != (1, 1) or not width or not all(w.fixed for w in weights):
            return
        for formal, state in zip(formals, node.outputs[1:], strict=True):
            if formal not in self.updates or _unreshaped(self.updates[formal]) is not state:
                return
            if formal.shape not in (state.shape, state.shape[1:]):
                return
        sequence = self.stacks[x].squeeze(1)
        initial = (self.initial[formal].squeeze(*range(formal.rank - 2)) for formal in formals)
        y, *finals = op.apply(sequence, *weights, *(initial_state(state, sequence, width) for state in initial))
        self.stacks.update(zip(node.outputs, [y.unsqueeze(1), y], strict=False))
        self.finals.update((f, s.squeeze(*range(3 - f.rank))) for f, s in zip(formals, finals, strict=True))

    def _stacked(self, node: Node) -> Value | None:
        op, y, (x, *rest) = node.op, node.output, node.inputs
        stacks = [self.stacks[v] for v in node.inputs if v in self.stacks]
        if isinstance(op, ops.Gather) and (source := self._invariant(x)) and stacks and rest[0].rank == 0:
            source = source.transpose((op.axis, *(axis for axis in range(x.rank) if axis != op.axis)))
            whole = rest[0] is self.iteration
            return source.slice(0, 0, self.trips) if whole else replace(op, axis=0)(source, stacks[0])
        if isinstance(op, ops.Concat) and len(stacks) == len(node.inputs):
            return ops.Concat(op.axis + 1)(*stacks)
        if op.elementwise:
            operands = [self._aligned(v, y.rank) for v in node.inputs]
            return op(*filter(None, operands)) if all(operands) else None
        if x not in self.stacks:
            return None
        if isinstance(op, ops.Dense) and all(v.fixed for v in rest):
            return op(stacks[0], *rest)
        if isinstance(op, RESHAPES) and sizes.without_units(x) == sizes.without_units(y):
            before, after = ([axis + 1 for axis, n in enumerate(v.shape) if n == 1] for v in (x, y))
            return stacks[0].squeeze(*before).unsqueeze(*after)
        return None

    def _aligned(self, x: Value, rank: int) -> Value | None:
        """An operand that broadcasts over the iterations as it did within one."""
        return self.stacks[x].unsqueeze(*range(1, 1 + rank - x.rank)) if x in self.stacks else self._invariant(x)
