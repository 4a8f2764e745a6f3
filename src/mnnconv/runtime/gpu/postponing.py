"""Element-wise work waits until its result is read, so that the reader can compute it on the way.

A chain of ops and copies thus becomes one launch, whatever transposes, reshapes and slices lie between them. This is
right because no element of a tensor changes once it has been read.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from mnnconv.ir import Value
from mnnconv.ir.symbolic import same
from mnnconv.runtime.gpu.commands import Places
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.formula import Formula
from mnnconv.runtime.gpu.script import MAX_LOOPS, Script
from mnnconv.runtime.planning.compiler import Span
from mnnconv.runtime.planning.view import Buffer, View, merge_axes


class _Pending(NamedTuple):
    """`y` fills the buffer of `value`. The formula's views are all computed. Its last `own` names are of that step."""

    formula: Formula
    y: View
    value: Value
    names: list[str]
    own: int


class PostponingScript(Script):
    def __init__(self, context: DeviceContext, places: Places) -> None:
        super().__init__(context, places)
        self._untouched: dict[Buffer, Value] = {}
        self._pending: dict[Buffer, _Pending] = {}
        self._names: list[str] = []  # of the work that the next launch takes over
        self._taken_over: dict[int, list[str]] = {}  # by the position of a launch
        self._late: dict[int, Value] = {}

    def may_postpone(self, value: Value, y: View) -> None:
        """`y` is a new, dense tensor for `value`."""
        self._untouched[y.buffer] = value

    def launch(
        self, kernel: str, items: Sequence[int], group: int, defines: Sequence[str] = (), /, **arguments: Any
    ) -> None:
        for x in arguments.values():
            if isinstance(x, View):
                self.settle(x)
        if self._names:
            self._taken_over[len(self.launches)], self._names = self._names, []
        super().launch(kernel, items, group, defines, **arguments)

    def settle(self, x: View) -> None:
        """Compute `x` now, if it is waiting."""
        self._untouched.pop(x.buffer, None)
        if pending := self._pending.pop(x.buffer, None):
            waiting, self._names = self._names, pending.names[: -pending.own]
            self._late[len(self.launches)] = pending.value
            super().evaluate(pending.formula, pending.y)
            self._names = waiting

    def evaluate(self, formula: Formula, y: View) -> None:
        if not formula.joins_others(y):
            super().evaluate(formula, y)
            return
        own, names = formula.names, list[str]()
        while x := next((x for x in formula.views() if x.buffer in self._pending), None):
            pending = self._pending[x.buffer]
            if joined := _joined(formula, y, x, pending):
                (formula, y), names = joined, names + pending.names
            else:
                self.settle(x)
        value = self._untouched.pop(y.buffer, None)
        if value and same(y.size * y.itemsize, y.buffer.size):
            self._pending[y.buffer] = _Pending(formula, y, value, names + own, len(own))
        else:
            self._names += names
            super().evaluate(formula, y)

    def formula_of(self, x: View) -> tuple[Formula, View] | None:
        pending = self._pending.get(x.buffer)
        return _joined(Formula("keep", (x,)), x, x, pending) if pending else None

    def take_over(self, x: View, stores: bool) -> None:
        self._names += self._pending[x.buffer].names
        if stores:
            del self._pending[x.buffer]

    def attributed(self, spans: Sequence[Span]) -> list[Span]:
        """The spans for a profile, from those of all steps. A late launch goes to its own step."""
        makers = {node: i for i, span in enumerate(spans) for node in span.nodes}
        owners = [i for i, span in enumerate(spans) for _ in range(span.start, span.end)]
        for position, value in self._late.items():
            assert value.node is not None
            owners[position] = makers[value.node]
        result = []
        for owner, run in groupby(range(len(owners)), owners.__getitem__):
            positions, (nodes, description, _, _) = list(run), spans[owner]
            if names := [name for position in positions for name in self._taken_over.get(position, ())]:
                description += f", after {' + '.join(names)}"
            result.append(Span(nodes, description, positions[0], positions[-1] + 1))
        return result


def _joined(formula: Formula, y: View, x: View, pending: _Pending) -> tuple[Formula, View] | None:
    """`formula` with that of `pending` in place of its view `x`. Axes may be split, in `y` as well."""
    order, views = pending.y.order, list(pending.formula.views())
    strides = ([view.strides[axis] for axis in order] for view in (pending.y, *views))
    loops = merge_axes([pending.y.shape[axis] for axis in order], *strides) or [[1] * (len(views) + 2)]
    while split := _needed_split(x, loops):
        formula, y, x = _split(formula, *split), y.split(*split), x.split(*split)
    moves = _moves(x, loops)
    if moves is None or sum(size > 1 for size in x.shape) > MAX_LOOPS:
        return None
    columns = iter(range(2, len(views) + 2))

    def as_read(view: View) -> View:
        column = next(columns)
        shift = sum(x.offset // loop[1] % loop[0] * loop[column] for loop in loops)
        return view.view(x.shape, [step * loops[index][column] for index, step in moves], shift)

    inner = pending.formula.mapped(as_read)
    result = formula.mapped(lambda view: inner if view == x else view)
    return (result, y) if result.fits else None


def _split(formula: Formula, axis: int, outer: int, inner: int) -> Formula:
    return formula.mapped(lambda view: view.split(axis, outer, inner))


def _loop_of(stride: int, loops: Sequence[Sequence[int]]) -> int:
    """The loop over a dense tensor that a step of `stride` moves along."""
    return max(index for index, loop in enumerate(loops) if loop[1] <= stride)


def _needed_split(x: View, loops: Sequence[Sequence[int]]) -> tuple[int, int, int] | None:
    """An axis of `x` that runs through several of the loops over its buffer, and the two sizes that part it."""
    for axis, (size, stride) in enumerate(zip(x.shape, x.strides, strict=True)):
        if size > 1 and stride > 0:
            extent, step, *_ = loops[_loop_of(stride, loops)]
            inner = extent * step // stride
            if 1 < inner < size and inner * stride == extent * step and size % inner == 0:
                return axis, size // inner, inner
    return None


def _moves(x: View, loops: Sequence[Sequence[int]]) -> list[tuple[int, int]] | None:
    """For each axis of `x`, the loop that it moves along and by how many turns. None if it would leave that loop."""
    reach = [x.offset // step % extent for extent, step, *_ in loops]
    moves = []
    for size, stride in zip(x.shape, x.strides, strict=True):
        if size == 1 or stride == 0:
            moves.append((0, 0))
            continue
        if stride < 0 or stride % loops[index := _loop_of(stride, loops)][1]:
            return None
        moves.append((index, stride // loops[index][1]))
        reach[index] += moves[-1][1] * (size - 1)
    return moves if all(last < loop[0] for last, loop in zip(reach, loops, strict=True)) else None
