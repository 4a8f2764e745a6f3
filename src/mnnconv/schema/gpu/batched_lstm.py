"""An LSTM on a batch. OpenCL transposes its recurrent product, which is harmless only for a batch of one.

So the sequences are joined into one, with a step between each two that resets the state. That step alone has a 1 in a
further input feature, whose weights shut the input, output and forget gates. It needs initial states of zero, and it
loses each sequence's last cell state.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from mnnconv.ir import F32, Const, Node, Value, build, constant, named, ops
from mnnconv.schema.idioms import same, size_of, source_through, unreshaped, wanted_sizes, with_shape

# Far below any sum of weights, and within float16's range.
_SHUT = -(2.0**14)
_NO_PAD = (0, 0)


def _is_zeros(state: Value) -> bool:
    for _ in range(2):  # a state is often a slice of the zeros for all layers
        state = unreshaped(state)[-1]
        if isinstance(state.op, ops.Broadcast | ops.Slice | ops.Tile | ops.Gather):
            state = state.inputs[0]
    state = unreshaped(state)[-1]
    return isinstance(state, Const) and not state.array.any()


def _reset_weights(r: Value) -> np.ndarray:
    """A column for the input weights, whose gates are in the order input, output, forget, cell."""
    directions, _, size = r.type.sizes
    column = np.repeat(np.array([_SHUT, _SHUT, _SHUT, 0], F32), size)
    return np.tile(column[:, None], (directions, 1, 1))


def _with_resets(x: Value) -> Value:
    """[T, B, I] as [B * (T + 1), 1, I + 1], with a reset after each sequence."""
    marked = build.pad(x, [_NO_PAD, _NO_PAD, (0, 1)])
    return build.pad(marked, [(0, 1)], fill=1).transpose((1, 0, 2)).reshape(-1, 1, marked.dim(2))


def _drops_last(y: Value, axis: int) -> bool:
    """Whether a slice takes all but the last entry along `axis`. A file counts a known size from the start."""
    whole = y.inputs[0]
    size = whole.shape[axis]
    return same(y, whole.slice(axis, 0, -1 if size is None else size - 1))


def _parted(y: Value, x: Value) -> Value:
    """The result for the joined sequences of `x`, as [B, T, directions, H]."""
    _, directions, _, size = y.dims()
    return with_shape(build.pad(y, [(0, 1)]), x.dim(1), x.dim(0) + 1, directions, size).slice(1, 0, -1)


def _is_parted(parted: Value, y: Value, x: Value) -> bool:
    """Whether it is `_parted(y, x)`. A file does not keep the way in which the shape was computed."""
    by_sequence = parted.inputs[0]
    if not same(by_sequence.inputs[0], build.pad(y, [(0, 1)])) or by_sequence.rank != 4:
        return False
    batch, _, *rest = wanted_sizes(by_sequence)
    return [batch, *rest] == [size_of(x, 1), y.shape[1], y.shape[3]] and _drops_last(parted, 1)


def as_one_sequence(node: Node, uses: Counter[Value]) -> tuple[Value, ...] | None:
    if node.op != ops.LSTM():
        return None
    x, w, r, bias, *states = node.inputs
    last_cell = node.outputs[2]
    if x.shape[1] == 1 or x.shape[2] is None or uses[last_cell] or not all(map(_is_zeros, states)):
        return None
    directions, _, size = r.type.sizes
    zeros = np.zeros((directions, 1, size), F32)
    weights = build.concat([w, Const(_reset_weights(r))], 2)
    joined = ops.LSTM().apply(_with_resets(x).slice(0, 0, -1), weights, r, bias, zeros, zeros)[0]
    y = _parted(joined, x).transpose((1, 2, 0, 3))
    forward, backward = build.take(y, -1).slice(0, 0, 1), build.take(y, 0).slice(0, 1, 2)
    return y, build.concat([forward, backward], 0) if directions == 2 else forward, last_cell


def plain_sequences(y: Value) -> Value | None:
    joined = source_through(y, ops.Slice, ops.Reshape, ops.Pad)
    if joined is None or joined.node is None or joined.op != ops.LSTM() or joined.index:
        return None
    steps, w, r, bias, *states = joined.inputs
    x = source_through(steps, ops.Slice, ops.Reshape, ops.Transpose, ops.Pad, ops.Pad)
    if x is None or x.rank != 3 or not all(map(_is_zeros, states)):
        return None
    last_column = w.inputs[-1] if isinstance(w.op, ops.Concat) else w.slice(2, -1)
    if not np.array_equal(constant(last_column), _reset_weights(r)):  # type: ignore[arg-type]
        return None
    if not (same(steps.inputs[0], _with_resets(x)) and _drops_last(steps, 0) and _is_parted(y, joined, x)):
        return None
    with named(joined.node.name):
        zeros = build.full([r.dim(0), x.dim(1), r.dim(2)], 0)
        return ops.LSTM().apply(x, w.slice(2, 0, -1), r, bias, zeros, zeros)[0].transpose((2, 0, 1, 3))
