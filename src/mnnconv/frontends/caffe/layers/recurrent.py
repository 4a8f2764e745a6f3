"""LSTM and RNN.

The bottoms are x [T,N,...], the markers `cont` [T,N], perhaps a static input [N,...], and with `expose_hidden` the
initial states [1,N,H]. Each step first multiplies the states by its marker, so a 0 starts a new sequence. The IR's
ops cannot restart midway; a loop stands beside the op for such markers, unless they are known at conversion.

Without `expose_hidden`, Caffe keeps the last states for the next call. A layer that takes one step a call depends on
that, so its states become inputs and outputs of the model.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from mnnconv.frontends.caffe.layers.elementwise import sigmoid, tanh
from mnnconv.frontends.caffe.layers.shapes import flatten
from mnnconv.frontends.caffe.layers.table import layer
from mnnconv.frontends.caffe.weights import Blobs
from mnnconv.ir import F32, Const, Type, Value, branch, build, loop, ops
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import agree, require

#: (the gates' inputs, the states after h) -> the next states
Cell = Callable[..., Sequence[Value]]
#: A new input for each state that outlives a call, with the value to feed it next.
Carried = list[tuple[Value, Value]]

log = logging.getLogger(__name__)


@layer("LSTM", reads=["recurrent"], ignores=["debug_info"])
def lstm(
    x: Value, cont: Value, *rest: Value, blobs: Blobs, carried: Carried, num_output: int, expose_hidden: bool = False
) -> list[Value]:
    def cell(gates: Value, c: Value) -> tuple[Value, Value]:
        input_gate, output_gate, forget, candidate = build.split(gates, -1, [num_output] * 4)
        return _lstm_step(input_gate, forget, output_gate, candidate, c)

    check_folded(4 * num_output)
    rows = np.arange(4 * num_output).reshape(4, -1)[[0, 2, 1, 3]].ravel()  # Caffe has forget ahead of output
    y, *states = _recur(ops.LSTM(), cell, rows, x, cont, rest, blobs, expose_hidden, carried)
    return [y, *states] if expose_hidden else [y]


@layer("RNN", reads=["recurrent"], ignores=["debug_info"])
def rnn(
    x: Value, cont: Value, *rest: Value, blobs: Blobs, carried: Carried, num_output: int, expose_hidden: bool = False
) -> list[Value]:
    """Its top is a further tanh layer over the states."""
    check_folded(num_output)
    h, last = _recur(
        ops.RNN(), lambda gates: [tanh(gates)], np.arange(num_output), x, cont, rest, blobs, expose_hidden, carried
    )
    y = tanh(ops.Dense()(h, blobs.take(num_output, num_output), blobs.take(num_output)))
    return [y, last] if expose_hidden else [y]


@layer("LSTMUnit")
def lstm_unit(c: Value, gates: Value, cont: Value) -> list[Value]:
    require(c.rank == gates.rank == 3 and cont.rank == 2, "its bottoms must be [1,N,H], [1,N,4H] and [1,N]")
    input_gate, forget, output_gate, candidate = build.split(gates, 2, [c.dim(2)] * 4)
    h, c = _lstm_step(input_gate, forget, output_gate, candidate, c * cont.unsqueeze(2))
    return [c, h]


def _lstm_step(input_gate: Value, forget: Value, output_gate: Value, candidate: Value, c: Value) -> tuple[Value, Value]:
    c = sigmoid(forget) * c + sigmoid(input_gate) * tanh(candidate)
    return sigmoid(output_gate) * tanh(c), c


def _recur(
    op: ops.Recurrent,
    cell: Cell,
    rows: np.ndarray,
    x: Value,
    cont: Value,
    rest: Sequence[Value],
    blobs: Blobs,
    exposed: bool,
    carried: Carried,
) -> tuple[Value, ...]:
    """Every h, then the last states. `rows` puts Caffe's weights in the op's order."""
    size, statics = len(rows) // op.gates, len(rest) - (op.states if exposed else 0)
    require(size > 0, "num_output must be positive")
    require(x.rank >= 2 and cont.rank == 2 and statics in (0, 1), "its bottoms do not fit a recurrent layer")
    for axis in (0, 1):
        agree("the sizes of the input and of the markers", x.shape[axis], cont.shape[axis])
    x = x.reshape(0, 0, -1)
    w, bias = blobs.take(len(rows), x.shape[2])[rows], blobs.take(len(rows))[rows]
    if statics:  # the same at every step, so it joins the input
        static = flatten(rest[0])
        w = np.concatenate([w, blobs.take(len(rows), static.shape[1])[rows]], axis=1)
        x = build.concat([x, ops.Broadcast()(static, build.vector(x.dim(0), 1, 1))], 2)
    r = blobs.take(len(rows), size)[rows]
    markers = cont.unsqueeze(2)
    first_markers = markers.slice(0, 0, 1)
    may_continue = not exposed and not (isinstance(first_markers, Const) and not first_markers.array.any())
    streams = may_continue and x.shape[0] == 1
    if streams:
        initial: Sequence[Value] = [Value(Type(F32, (1, x.shape[1], size))) for _ in range(op.states)]
    else:
        initial = rest[statics:] or [build.full((1, x.dim(1), size), 0)] * op.states
    if may_continue and not streams:
        log.warning("each run starts its sequences from zero states; to continue them, set expose_hidden")

    def whole() -> list[Value]:
        starts = [state * first_markers for state in initial] if exposed or streams else initial
        y, *states = op.apply(x, w[None], r[None], bias[None], *starts)
        return [y.squeeze(1), *states]

    def stepwise() -> list[Value]:
        projected = ops.Dense()(x, w, bias)

        def step(t: Value, *states: Value) -> tuple[bool, Sequence[Value], list[Value]]:
            h, *others = (state * build.take(markers, t) for state in states)
            following = cell(ops.Dense()(h, r, np.zeros(len(r), F32)) + build.take(projected, t), *others)
            return True, following, [following[0].squeeze(0)]

        *states, y = loop(x.dim(0), True, initial, step)
        return [y.reshape(x.dim(0), x.dim(1), size), *states]

    if x.shape[0] == 1:
        y, *states = whole()
        if streams:
            carried += zip(initial, states, strict=True)
        return y, *states
    later = ops.Binary("min")(build.arange(cont.dim(0), F32), 1.0).unsqueeze(1)
    restarts = build.reduce("max", ops.Unary("abs")(cont - 1.0) * later)
    return branch(ops.Binary("eq")(restarts, 0.0), whole, stepwise)
