"""While loops.

TensorFlow carries everything from one iteration to the next. The IR's loop is told more, which lets a recurrent cell
be recognised, and spares a copy of each list in each iteration:

- a variable that the body returns unchanged is read from outside;
- one that grows by 1 is the iteration plus its start, and "counter < limit" in the condition is a trip count;
- a list that is only written, once per iteration, is stacked from its items.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.tensorflow.nodes import Function, Ref
from mnnconv.frontends.tensorflow.ops.control import from_tensor, shaped_like, to_tensor, truth
from mnnconv.frontends.tensorflow.ops.lists import TensorList, same
from mnnconv.frontends.tensorflow.reachability import Step, parameters_read
from mnnconv.frontends.tensorflow.scope import Blocked, Scope, failure_among, raise_if_failed
from mnnconv.frontends.tensorflow.table import plain, translates
from mnnconv.ir import Const, Value, ancestors, as_value, build, loop, ops, replay

# The positions of the list, the index and the item among the inputs of a write.
_WRITES = {"TensorListSetItem": (0, 1, 2), "TensorListPushBack": (0, None, 1), "TensorArrayWriteV3": (3, 1, 2)}


@translates("While", "StatelessWhile", ignores=["output_shapes", "parallel_iterations"])
def while_loop(*arguments: Any, cond: Function, body: Function, scope: Scope, step: Step) -> dict[int, Any]:
    try:
        raise_if_failed(arguments)
        return _Loop(cond, body, list(arguments), scope, step).translate()
    except Blocked as blocked:  # gather the problems of both functions
        results = [*scope.call(cond, arguments, [0]).values(), *scope.call(body, arguments, step.reads).values()]
        return dict.fromkeys(step.wanted, failure_among([blocked.failure, *results]))


@dataclass(frozen=True)
class _Write:
    item: Ref
    overwrites: bool = False  # the list has one item, which each iteration replaces


class _Loop:
    """Variables go by their position among the arguments."""

    def __init__(self, cond: Function, body: Function, initial: list[Any], scope: Scope, step: Step) -> None:
        self._cond, self._body, self._initial, self._scope = cond, body, initial, scope
        self._moving = [i for i in sorted(step.reads) if not body.keeps(i)]
        self._counters = [i for i in self._moving if self._counts(i)]
        self._writes = self._find_writes()
        self._body = self._returning_items(self._writes)
        self._joined = [i for i in self._writes if i in step.joined and not self._writes[i].overwrites]
        self._stacked = [i for i in self._writes if i not in self._joined]
        implied = {*self._writes, *(i for i in self._counters if i not in step.wanted)}
        self._carried = [i for i in self._moving if i not in implied]

    def _constant(self, ref: Ref) -> Any:
        """The Python number that a scalar of the body always equals, if it is that simple."""
        body, origin = self._body, self._body.origin(ref)
        if origin in body.parameters:
            position = body.parameters.index(origin)
            x = self._initial[position]
            array = x.array if isinstance(x, Const) and position not in self._moving else None
        else:
            node = body.nodes[origin.node]
            array = node.attributes.get("value") if node.op == "Const" else None
        return array.item() if isinstance(array, np.ndarray) and array.ndim == 0 else None

    def _counts(self, i: int) -> bool:
        body, start = self._body, self._initial[i]
        node = body.nodes.get(body.origin(body.results[i]).node)
        if not (isinstance(start, Value) and start.rank == 0 and start.dtype.kind == "i"):
            return False
        if node is None or node.op not in ("Add", "AddV2") or len(node.inputs) != 2:
            return False
        pairs = node.inputs, node.inputs[::-1]
        return any(body.origin(a) == body.parameters[i] and self._constant(b) == 1 for a, b in pairs)

    def _find_writes(self) -> dict[int, _Write]:
        writes = {i: write for i in self._moving if (write := self._write_of(i))}
        read = parameters_read(self._returning_items(writes), self._moving) | parameters_read(self._cond, [0])
        return {i: write for i, write in writes.items() if i not in read}

    def _write_of(self, i: int) -> _Write | None:
        body, start = self._body, self._initial[i]
        node = body.nodes.get(body.origin(body.results[i]).node)
        if not (isinstance(start, TensorList) and start.blank and node and node.op in _WRITES):
            return None
        target, index, item = _WRITES[node.op]
        if body.origin(node.inputs[target]) != body.parameters[i]:
            return None
        if index is None:
            return _Write(node.inputs[item]) if start.length.items == (0,) else None
        from_zero = [body.parameters[c] for c in self._counters if self._initial[c].items == (0,)]
        if body.origin(node.inputs[index]) in from_zero:
            return _Write(node.inputs[item])
        overwrites = start.length.items == (1,) and self._constant(node.inputs[index]) == 0
        return _Write(node.inputs[item], overwrites=True) if overwrites else None

    def _returning_items(self, writes: dict[int, _Write]) -> Function:
        results = [writes[i].item if i in writes else ref for i, ref in enumerate(self._body.results)]
        return replace(self._body, results=results)

    def translate(self) -> dict[int, Any]:
        accumulators = self._prepare_lists()
        starts = {i: to_tensor(self._initial[i]) for i in self._moving if i not in self._writes}
        condition = self._condition(starts)

        def iterate(iteration: Value, *formals: Value) -> tuple[Value, list[Value], list[Value]]:
            state = dict(zip(self._carried, formals, strict=False))
            state |= {i: _advanced(starts[i], iteration) for i in self._counters}
            results = self._scope.call_or_raise(self._body, self._arguments(state), self._moving)
            following = {i: to_tensor(x) for i, x in results.items()}
            so_far = zip(self._joined, formals[len(self._carried) :], strict=True)
            carried = [*(following[i] for i in self._carried), *(build.concat([x, following[i]], 0) for i, x in so_far)]
            return condition.rest(following), carried, [following[i] for i in self._stacked]

        initial = [*(starts[i] for i in self._carried), *accumulators]
        results = dict(enumerate(self._initial))
        if initial or self._stacked:
            outputs = loop(condition.trips, condition.rest(starts), initial, iterate)
            for i, y in zip([*self._carried, *self._joined, *self._stacked], outputs, strict=True):
                results[i] = self._final(i, y, condition.trips if condition.counted else None)
        return results

    def _arguments(self, state: dict[int, Value]) -> list[Any]:
        return [from_tensor(state[i], x) if i in state else x for i, x in enumerate(self._initial)]

    def _prepare_lists(self) -> list[Value]:
        """Shape the blank lists that are carried, and make empty tensors to join others to.

        The shapes are those of the first iteration, which is translated once more for that and then dropped.
        """
        blank = [i for i in self._carried if isinstance(self._initial[i], TensorList) and self._initial[i].blank]
        if not blank and not self._joined:
            return []
        first = self._scope.call_or_raise(self._body, self._initial, self._moving)
        for i in blank:
            self._initial[i] = shaped_like(self._initial[i], first[i])
        return [build.full([0, *plain(first[i]).dims()[1:]], 0, first[i].dtype) for i in self._joined]

    def _condition(self, starts: dict[int, Value]) -> _Condition:
        # A carried value may change its shape, so the condition must not fold the one that it starts with.
        formals = {i: Value(replace(x.type, shape=(None,) * x.rank)) for i, x in starts.items()}
        test = self._scope.call_or_raise(self._cond, self._arguments(formals), [0])[0]
        return _Condition(truth(plain(test)), formals, {formals[i]: starts[i] for i in self._counters})

    def _final(self, i: int, y: Value, trips: Value | None) -> Any:
        start = self._initial[i]
        if i in self._joined:
            return replace(start, joined=y)
        if i not in self._stacked:
            return from_tensor(y, start)
        if self._writes[i].overwrites:
            last = y.slice(0, -1)
            return start.starting_with(last, as_value(last.dim(0)))
        return start.starting_with(y, trips if trips and same(trips, start.length) else as_value(y.dim(0)))


def _advanced(start: Value, iteration: Value) -> Value:
    return iteration.astype(start.dtype) if start.items == (0,) else start + iteration


class _Condition:
    """A conjunction over stand-ins for the variables, split into a number of trips and the rest."""

    def __init__(self, test: Value, formals: dict[int, Value], counters: dict[Value, Value]) -> None:
        self._formals = formals
        self._first = min((x.serial for x in formals.values()), default=test.serial)
        self._terms: list[Value] = []
        limits: list[Value] = []
        for term in build.conjuncts(test):
            if term.op == ops.Binary("lt") and term.inputs[0] in counters and self._invariant(term.inputs[1]):
                limit, start = term.inputs[1], counters[term.inputs[0]]
                limit = limit if start.items == (0,) else limit - start
                limits += [] if any(same(limit, other) for other in limits) else [limit]
            elif term.items != (True,):
                self._terms.append(term)
        if not limits and not self._terms:
            raise UnsupportedError("a loop that never ends")
        self.trips = functools.reduce(ops.Binary("min"), limits) if limits else None
        self.counted = not self._terms

    def _nodes(self, values: Sequence[Value]) -> list[Any]:
        return list(ancestors(values, stop=lambda x: x.serial < self._first))

    def _invariant(self, x: Value) -> bool:
        read = {x, *(source for node in self._nodes([x]) for source in node.inputs)}
        return read.isdisjoint(self._formals.values())

    def rest(self, state: dict[int, Value]) -> Value:
        """Whether the condition holds in that state, apart from its trip count."""
        mapping = {formal: state[i] for i, formal in self._formals.items()}
        replay(self._nodes(self._terms), mapping)
        terms = [mapping.get(term, term) for term in self._terms]
        return functools.reduce(ops.Binary("and"), terms) if terms else Const(True)
