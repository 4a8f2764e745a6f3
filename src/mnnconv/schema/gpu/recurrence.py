"""The recurrent layers that OpenCL gets wrong and that `batched_lstm.py` cannot join into one sequence.

Stock makes loops of an LSTM or an RNN. OpenCL's are right only for a batch of one, and not for an RNN's backward
direction. With images, they also lose the last cell state. What no form here avoids is several steps on a dynamic or a
large batch, with buffers.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mnnconv.ir import F32, I32, Node, Type, Value, build, ops
from mnnconv.schema import tables as t
from mnnconv.schema.gpu.pieces import MAX_APART, joined
from mnnconv.schema.idioms import again, reversed_positions, same
from mnnconv.schema.rules import Native

#: More lines than the tallest image of any device has.
TOO_TALL = 65537
_LOOPED = (ops.LSTM, ops.RNN)
_SIGMOID, _TANH = ops.Unary("sigmoid"), ops.Unary("tanh")


def too_tall_for_an_image(r: Value) -> Value:
    """Recurrent weights in a shape that makes OpenCL with images leave the loops to the CPU, as Vulkan does.

    Those read the weights by their address alone, and Hexagon takes the state's size from the last axis.
    """
    directions, gates, size = r.type.sizes
    rows, lines = r.reshape(-1, 1, size), math.ceil(TOO_TALL / size)
    if lines <= directions * gates:
        return rows
    counts = np.array([0, lines - directions * gates, 0, 0, 0, 0], I32)
    return Native("Padding", t.PadParam(), (Type(F32, (lines, 1, size)),))(rows, counts)  # stock pads as it loads


def in_its_own_shape(r: Value, w: Value) -> Value:
    """The recurrent weights that stock reads from `r`, which has at least as many rows as `w`."""
    directions, gates, size = w.dim(0), w.dim(1), r.dim(2)
    if r.shape[:2] == w.shape[:2]:
        return r
    return r.slice(0, 0, directions * gates).reshape(directions, gates, size)


def one_step_as_cell(node: Node) -> tuple[Value, ...] | None:
    """A single step needs no loop."""
    if not isinstance(node.op, _LOOPED) or node.inputs[0].shape[0] != 1 or node.inputs[0].shape[1] == 1:
        return None
    x, *rest = node.inputs
    directions = [_cell(x.squeeze(0), *(build.take(v, d) for v in rest)) for d in range(rest[0].dim(0))]
    h, *others = (build.stack(states, 0) for states in zip(*directions, strict=True))
    return h.unsqueeze(0), h, *others


def _cell(x: Value, w: Value, r: Value, bias: Value, h: Value, c: Value | None = None) -> tuple[Value, ...]:
    rows, size = r.type.sizes
    gates = ops.Dense()(x, w, bias) + ops.Dense()(h, r, np.zeros(rows, F32))
    if c is None:
        return (_TANH(gates),)
    opened = _SIGMOID(gates.slice(1, 0, 3 * size))
    input_gate, output_gate, forget = (opened.slice(1, start, start + size) for start in range(0, 3 * size, size))
    c = forget * c + input_gate * _TANH(gates.slice(1, 3 * size))
    return output_gate * _TANH(c), c


def rnn_by_direction(node: Node) -> tuple[Value, ...] | None:
    """The backward direction is a forward one over the reversed steps."""
    if node.op != ops.RNN() or node.inputs[1].shape[0] == 1:
        return None
    x, *rest = node.inputs
    backwards = reversed_positions(x, 0)
    y, h = ops.RNN().apply(x, *(v.slice(0, 0, 1) for v in rest))
    y_back, h_back = ops.RNN().apply(build.take(x, backwards), *(v.slice(0, 1, 2) for v in rest))
    return build.concat([y, build.take(y_back, backwards)], 1), build.concat([h, h_back], 0)


def sample_by_sample(layer: Callable[..., tuple[Value, ...]], x: Value, *states: Value) -> tuple[Value, ...]:
    """`layer(x, *states)`, with a call for each sample of a small fixed batch."""
    batch = x.shape[1] or 0
    if not 1 < batch <= MAX_APART:
        return layer(x, *states)
    results = [layer(*(v.slice(1, i, i + 1) for v in (x, *states))) for i in range(batch)]
    return tuple(build.concat(parts, parts[0].rank - 2) for parts in zip(*results, strict=True))


def plain_batch(y: Value) -> Value | None:
    """One layer, for several with the same weights whose results are joined along the batch."""
    first = y.inputs[0]
    if not isinstance(first.op, _LOOPED) or y.op != ops.Concat(y.rank - 2):
        return None
    weights = first.inputs[1:4]
    for part in y.inputs:
        if (part.op, part.index) != (first.op, first.index) or not all(map(same, part.inputs[1:4], weights)):
            return None
    x, *states = (joined([part.inputs[i] for part in y.inputs], 1) for i in (0, *range(4, len(first.inputs))))
    return again(first, x, *weights, *states)
