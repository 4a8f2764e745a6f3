"""If, Loop and Scan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.forks import Fork, choose
from mnnconv.frontends.onnx.model import Body
from mnnconv.frontends.onnx.ops.elementwise import saturated
from mnnconv.frontends.onnx.ops.sequences import Growing, Stacked
from mnnconv.frontends.onnx.ops.table import translates
from mnnconv.ir import I32, I64, Const, Value, ancestors, build, inverse, loop, normal_axis, ops
from mnnconv.ir.trace import Body as Step
from mnnconv.ir.types import require

# A loop that the IR cannot hold is written out, if it has at most this many iterations.
MAX_UNROLLED = 1024


class Subgraph(Protocol):
    @property
    def body(self) -> Body: ...

    def __call__(self, *arguments: Any) -> list[Any]: ...

    def first_supported(self, first: Callable[[], Any], second: Callable[[], Any]) -> Any: ...


@translates("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(choose(condition, then_branch, else_branch))


def _iterate(body: Subgraph, *arguments: Any) -> list[Any]:
    try:
        return body(*arguments)
    except Fork as fork:
        raise UnsupportedError(fork.refusal()) from None


def _step(body: Subgraph, iteration: Value, carried: Sequence[Any]) -> list[Any]:
    """The body's results. It may declare its iteration and its condition, which holds, as vectors of one element."""
    counters = []
    for name, x in zip(body.body.inputs, (iteration.astype(I64), Const(np.array(True))), strict=False):
        declared = body.body.declared.get(name)
        counters.append(x.unsqueeze(0) if declared and declared.shape == (1,) else x)
    results = _iterate(body, *counters, *carried)
    require(len(results) > len(carried), "its body has too few outputs")
    return results


@translates("Loop")
def loop_(trips: Value | None = None, condition: Value | None = None, *initial: Any, body: Subgraph) -> tuple[Any, ...]:
    arguments = saturated(trips) if trips else None, condition or Const(np.array(True)), initial, body
    return body.first_supported(
        lambda: _traced(*arguments, strict=True), lambda: _unrolled(*arguments) or _traced(*arguments)
    )


def _traced(
    trips: Value | None, condition: Value, initial: Sequence[Any], body: Subgraph, strict: bool = False
) -> tuple[Any, ...]:
    """A sequence that the body only appends to, once an iteration, is stacked as the loop's other entries are.

    With `strict`, what it appends must be sure to keep its shape.
    """
    uniform: dict[int, bool] = {}
    tensors = [i for i, x in enumerate(initial) if isinstance(x, Value)]
    sequences = [i for i, x in enumerate(initial) if isinstance(x, list)]
    if len(tensors) + len(sequences) < len(initial):
        raise UnsupportedError("a loop that carries an optional value, or a sequence of unknown length")

    def step(iteration: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
        arguments: dict[int, Any] = dict(zip(tensors, carried, strict=True)) | {i: Growing(i) for i in sequences}
        again, *results = _step(body, iteration, [arguments[i] for i in range(len(initial))])
        appended = [_appended(results[i], i) for i in sequences]
        uniform.update(
            (i, x.type.static or not _may_vary(x, iteration)) for i, x in zip(sequences, appended, strict=True)
        )
        if strict and not all(uniform.values()):
            raise UnsupportedError("a loop that appends tensors whose shapes may differ")
        return again, [results[i] for i in tensors], [*appended, *results[len(initial) :]]

    start = [initial[i] for i in tensors]
    results = loop(trips, condition, start, step)
    outputs = iter(results)
    finals: dict[int, Any] = {i: next(outputs) for i in tensors}
    for position, i in enumerate(sequences):
        stack = next(outputs)
        joined = partial(_joined, partial(loop, trips, condition), start, step, position, stack)
        repeatable = not initial[i] and not (stack.op and stack.op.draws)
        stack = build.concat([*(x.unsqueeze(0) for x in initial[i]), stack], 0)
        finals[i] = Stacked(stack, uniform[i], joined if repeatable else None)
    return *(finals[i] for i in range(len(initial))), *outputs


def _joined(
    run: Callable[..., tuple[Value, ...]], start: Sequence[Value], step: Step, position: int, stack: Value, axis: int
) -> Value:
    """The loop again, with the entries at `position`, which make `stack`, concatenated along `axis`.

    It carries their elements, that axis first, and the shape of the whole. One element in front keeps those from
    being empty.
    """
    order = [axis, *(other for other in range(stack.rank - 1) if other != axis)]
    is_first = (np.arange(len(order)) == 0).astype(I32)

    def joining(
        iteration: Value, elements: Value, shape: Value, *carried: Value
    ) -> tuple[Any, list[Value], list[Value]]:
        again, following, entries = step(iteration, *carried)
        entry = entries[position].transpose(order)
        return (
            again,
            [build.concat([elements, entry.reshape(-1)], 0), shape * is_first + ops.Shape()(entry), *following],
            [],
        )

    elements, shape, *_ = run([Const(np.zeros(1, stack.dtype)), Const(0 * is_first), *start], joining)
    known = [stack.shape[1 + other] if i else None for i, other in enumerate(order)]
    sizes = [build.take(shape, i) if n is None else n for i, n in enumerate(known)]
    return ops.Reshape(allow_zero=True)(elements.slice(0, 1), build.vector(*sizes)).transpose(inverse(order))


def _appended(sequence: Any, slot: int) -> Value:
    if not isinstance(sequence, Growing) or sequence.slot != slot or len(sequence.appended) != 1:
        raise UnsupportedError("a loop of unknown length that does more to a sequence than append one tensor")
    return sequence.appended[0]


def _may_vary(entry: Value, iteration: Value) -> bool:
    """Whether a size on the way to `entry` is settled by the values in one iteration."""
    varying = {iteration}
    for node in ancestors([entry], stop=lambda x: x.serial < iteration.serial):
        changes = [
            x in varying or (x.node is None and not x.fixed and x.serial > iteration.serial) for x in node.inputs
        ]
        by_parameter = any(changes[1:]) and isinstance(
            node.op, ops.Slice | ops.TopK | ops.Pad | ops.Tile | ops.Broadcast
        )
        by_data = any(changes) and isinstance(node.op, ops.NonZero | ops.NonMaxSuppression | ops.Range | ops.Control)
        if (by_parameter or by_data) and not all(t.static for t in node.types):
            return True
        if node.op.draws or (any(changes) and not isinstance(node.op, ops.Shape)):
            varying.update(node.outputs)
    return False


def _unrolled(trips: Value | None, condition: Value, initial: Sequence[Any], body: Subgraph) -> tuple[Any, ...] | None:
    """The loop written out; None unless constants decide when it ends."""
    (limit,) = trips.items if trips else (MAX_UNROLLED + 1,)
    carried, rows = list(initial), []
    for iteration in itertools.count():
        if limit is None or condition.items == (None,) or iteration > MAX_UNROLLED:
            return None
        if iteration >= limit or not condition.items[0]:
            break
        condition, *results = _step(body, Const(iteration), carried)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    if not rows and len(body.body.outputs) > 1 + len(carried):
        return None
    return *carried, *(build.stack(column, 0) for column in zip(*rows, strict=True))


def _scan(body: Any, states: Sequence[Value], scanned: Sequence[Value]) -> tuple[Value, ...]:
    """Over the first axis of `scanned`."""

    def step(iteration: Value, *carried: Value) -> tuple[bool, list[Value], list[Value]]:
        results = _iterate(body, *carried, *(ops.Gather(0, negative=False)(x, iteration) for x in scanned))
        return True, results[: len(states)], results[len(states) :]

    return loop(scanned[0].dim(0), True, states, step)


@translates("Scan")
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> tuple[Value, ...]:
    require(0 < num_scan_inputs <= len(inputs), "it needs an input to scan")
    leading = 1 if opset < 9 else 0  # sequence_lens
    count = len(inputs) - leading - num_scan_inputs

    def run(*tensors: Value) -> list[Value]:
        scanned = []
        for x, axis, backward in _with_defaults(tensors[count:], scan_input_axes, scan_input_directions or directions):
            x = x.transpose([axis, *(other for other in range(x.rank) if other != axis)])
            scanned.append(x.slice(0, step=-1) if backward else x)
        results = list(_scan(body, tensors[:count], scanned))
        for i, (y, axis, backward) in enumerate(
            _with_defaults(results[count:], scan_output_axes, scan_output_directions)
        ):
            y = y.slice(0, step=-1) if backward else y
            results[count + i] = y.transpose([*range(1, axis + 1), 0, *range(axis + 1, y.rank)])
        return results

    if opset >= 9:
        return tuple(run(*inputs))
    if inputs[0] is not None:
        raise UnsupportedError("sequence_lens is not supported")
    return _scan(run, (), inputs[1:])  # in opset 8, every tensor has a batch axis in front


def _with_defaults(
    tensors: Sequence[Value], axes: Sequence[int], backward: Sequence[int]
) -> list[tuple[Value, int, int]]:
    zeros = [0] * len(tensors)
    settings = zip(tensors, axes or zeros, backward or zeros, strict=True)
    return [(x, normal_axis(axis, x.rank), flipped) for x, axis, flipped in settings]
