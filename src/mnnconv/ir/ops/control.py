"""Ops that run subgraphs. `ir.branch` and `ir.loop` build them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import limits
from mnnconv.ir.graph import Graph
from mnnconv.ir.op import Op
from mnnconv.ir.rewrite import inline
from mnnconv.ir.types import BOOL, I32, Type, require
from mnnconv.ir.value import Const, Value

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
        return None

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> Op:
        changed = If(change(self.then), change(self.otherwise))
        return self if changed == self else changed


@dataclass(frozen=True)
class Loop(Control):
    """(int32 limit, bool scalar, *carried, *invariant) gives (*carried, *stacks).

    The body takes (int32 iteration, *carried, *invariant) and gives (go on?, *carried, *entries). Each stack holds
    one entry per iteration along a new first axis.
    """

    body: Graph = field(repr=False)
    carried: int

    def infer(self, limit: Value, condition: Value, *arguments: Value) -> tuple[Type, ...]:
        require(len(self.body.inputs) == 1 + len(arguments) > self.carried < len(self.body.outputs), "a bad loop body")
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
