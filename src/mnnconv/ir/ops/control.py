"""Ops that run subgraphs. `ir.branch` and `ir.loop` build them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import limits
from mnnconv.ir.graph import Graph
from mnnconv.ir.op import Op, named
from mnnconv.ir.ops.checks import Assert
from mnnconv.ir.ops.elementwise import Unary
from mnnconv.ir.rewrite import inline
from mnnconv.ir.types import BOOL, I32, Type, require
from mnnconv.ir.value import Const, Node, Value

Runner = Callable[[Graph, Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Control(Op):
    folds = False

    def run(self, runner: Runner, *arrays: Any, **_: Any) -> Sequence[np.ndarray]:
        """The op's meaning, given a way to run a subgraph."""
        raise NotImplementedError

    def eval(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self.run(Graph.eval, *arrays))


@dataclass(frozen=True)
class If(Control):
    """(bool scalar, *arguments). Both branches take all the arguments."""

    then: Graph = field(repr=False)
    otherwise: Graph = field(repr=False)

    def infer(self, condition: Value, *arguments: Value) -> tuple[Type, ...]:
        require(condition.type == Type(BOOL, ()), "a condition must be a bool scalar")
        require(len(self.then.inputs) == len(self.otherwise.inputs) == len(arguments), "a branch lacks inputs")
        require(len(self.then.outputs) == len(self.otherwise.outputs), "the branches' numbers of results differ")
        return tuple(a.type.union(b.type) for a, b in zip(self.then.results, self.otherwise.results, strict=True))

    def run(self, runner: Runner, condition: np.ndarray, *arguments: np.ndarray) -> Sequence[np.ndarray]:
        return runner(self.then if condition else self.otherwise, arguments)

    def shortcut(self, condition: Value, *arguments: Value) -> list[Value] | None:
        if isinstance(condition, Const):
            return inline(self.then if condition.array else self.otherwise, arguments)
        then_fails, otherwise_fails = map(failing_assertion, self.subgraphs)
        failing = then_fails or otherwise_fails
        if failing is None or (then_fails and otherwise_fails):
            return None
        # Only one branch can give an answer, so the If becomes an assertion that the run takes it.
        results = inline(self.otherwise if then_fails else self.then, arguments)
        with named(failing.name):
            taken = Unary("not")(condition) if then_fails else condition
            return [failing.op(y, taken) for y in results]

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> Op:
        changed = If(change(self.then), change(self.otherwise))
        return self if changed == self else changed


def failing_assertion(graph: Graph) -> Node | None:
    return next(
        (node for node in graph.nodes if isinstance(node.op, Assert) and node.inputs[1].items == (False,)), None
    )


@dataclass(frozen=True)
class Loop(Control):
    """(int32 limit, bool scalar, *carried, *invariant) gives (*carried, *stacks).

    The body takes (int32 iteration, *carried, *invariant) and gives (condition, *carried, *entries). Each stack holds
    one entry per iteration along a new first axis.
    """

    body: Graph = field(repr=False)
    carried: int

    def infer(self, limit: Value, condition: Value, *arguments: Value) -> tuple[Type, ...]:
        require(len(self.body.inputs) == 1 + len(arguments), "a loop's body does not take its arguments")
        require(self.carried <= min(len(arguments), len(self.body.outputs) - 1), "a loop lacks a carried value")
        again, *results = self.body.results
        require(limit.type == Type(I32, ()) and condition.type == again.type == Type(BOOL, ()), "bad loop conditions")
        counted = condition.items == again.items == (True,) and isinstance(limit, Const)
        count = max(limit.items[0], 0) if counted else None
        finals = [x.type.union(y.type) for x, y in zip(arguments[: self.carried], results, strict=False)]
        return *finals, *(Type(y.dtype, (count, *y.shape)) for y in results[self.carried :])

    def run(self, runner: Runner, limit: np.ndarray, again: np.ndarray, *arguments: np.ndarray) -> list[np.ndarray]:
        carried, invariant = list(arguments[: self.carried]), arguments[self.carried :]
        entries = self.body.results[1 + self.carried :]
        rows = []
        for iteration in range(int(limit)):
            if not again:
                break
            if iteration == limits.MAX_ITERATIONS:
                raise UnsupportedError(f"a loop has not ended after {iteration:,} iterations, which is the limit")
            again, *results = runner(self.body, [np.array(iteration, I32), *carried, *invariant])
            carried = results[: self.carried]
            rows.append(results[self.carried :])
        if not rows:
            return [*carried, *(np.zeros((0, *(n or 0 for n in y.shape)), y.dtype) for y in entries)]
        require(len({tuple(a.shape for a in row) for row in rows}) == 1, "a loop stacks entries of different shapes")
        return [*carried, *map(np.stack, zip(*rows, strict=True))]

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> Op:
        body = change(self.body)
        return self if body is self.body else replace(self, body=body)
