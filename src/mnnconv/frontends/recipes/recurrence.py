"""A recurrent layer with any cell, as a loop: for the variants that the IR's LSTM, GRU and RNN cannot express."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mnnconv.ir import I32, Value, build, loop, ops

#: (one step of x, *states) -> the next states, of which the first is also the output
Cell = Callable[..., Sequence[Value]]


def recur(
    cell: Cell, x: Value, states: Sequence[Value], *, backward: bool = False, lengths: Value | None = None
) -> tuple[Value, ...]:
    """Runs `cell` over `x` [T,B,...] from `states` [B,...]. Gives the outputs [T,B,...], then the last states.

    Beyond its entry of `lengths` [B], a sequence keeps its states and its output is zero. Multiply `x` by the input
    weights beforehand: one large product is faster than T small ones.
    """
    steps = x.dim(0)

    def body(iteration: Value, *previous: Value) -> tuple[bool, Sequence[Value], Sequence[Value]]:
        time = steps - 1 - iteration if backward else iteration
        current = cell(ops.Gather(0, negative=False)(x, time), *previous)
        if lengths is None:
            return True, current, current[:1]
        running = ops.Binary("lt")(time, lengths.astype(I32))
        pairs = zip([current[0], *current], [build.full((), 0), *previous], strict=True)
        y, *kept = (ops.Select()(running.unsqueeze(*range(1, new.rank)), new, old) for new, old in pairs)
        return True, kept, [y]

    *finals, y = loop(steps, True, states, body)
    return y.slice(0, step=-1) if backward else y, *finals
