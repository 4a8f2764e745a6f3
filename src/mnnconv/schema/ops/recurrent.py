"""Recurrent layers."""

from __future__ import annotations

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, Const, Value, build, ops
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import from_blob
from mnnconv.schema.gpu.recurrence import in_its_own_shape, sample_by_sample, too_tall_for_an_image
from mnnconv.schema.idioms import same
from mnnconv.schema.rules import Native, Rules, Site, Target

rules = Rules()


def _zero_state(x: Value, r: Value) -> Value:
    return build.full([r.dim(0), x.dim(1), r.dim(2)], 0)


@rules.lowers(ops.LSTM, ops.RNN)
def lower_lstm(
    op: ops.LSTM | ops.RNN, out: Target, x: Value, w: Value, r: Value, bias: Value, *states: Value
) -> tuple[Value, ...]:
    """Stock's Vulkan buffer build adds the bias's first element to every gate.

    So the bias is zero, and the real one is a last column of `w`, which meets a column of ones in `x`. Stock joins
    that column as it loads the file, so that both constants are stored as they were.
    """
    table, has_bias = t.LSTM(outputCount=r.dim(2)), not _is_zero(bias)
    weights = [w, r if x.shape[0] == 1 else too_tall_for_an_image(r), bias]
    if has_bias:
        column = bias.unsqueeze(2)
        weights[0] = Native("Concat", t.Axis(axis=2), (ops.Concat(2).infer(w, column),))(w, column)
        weights[2] = Const(np.zeros(bias.type.sizes, F32))

    def layer(x: Value, *states: Value) -> tuple[Value, ...]:
        native = Native(type(op).__name__, table, op.infer(x, w, r, bias, *states))
        return native.apply(_with_ones(x) if has_bias else x, *weights, *states)

    return sample_by_sample(layer, x, *states)


def _is_zero(bias: Value) -> bool:
    return isinstance(bias, Const) and not bias.array.any()


def _with_ones(x: Value) -> Value:
    return build.pad(x, [(0, 0), (0, 0), (0, 1)], fill=1)


@rules.raises("LSTM", "RNN")
def raise_lstm(site: Site, x: Value, *rest: Value) -> Value | tuple[Value, ...]:
    if len(rest) < 3:
        return _caffe_lstm(site.table(t.LSTM), x, *rest)
    op = ops.LSTM() if site.op.type == "LSTM" else ops.RNN()
    w, r, bias, *states = rest
    r = in_its_own_shape(r, w)
    if _is_zero(bias) and isinstance(x.op, ops.Pad) and same(x, _with_ones(x.inputs[0])):
        x, w, bias = x.inputs[0], w.slice(2, 0, -1), build.take(w, -1, axis=2)
    return op.apply(x, w, r, bias.reshape(r.dim(0), -1), *(states or [_zero_state(x, r)] * op.states))


def _caffe_lstm(table: t.LSTM, x: Value, *resets: Value) -> Value:
    """[B,T,1,I] to [B,T,1,H], with the weights in the table."""
    if resets:
        raise UnsupportedError("Caffe's LSTM with sequence markers")
    size, features = table.outputCount, x.type.sizes[-1]
    stored = from_blob(table.weightI).reshape(-1)
    if table.weightH is not None:  # gates i, f, o, c
        order, w, r, bias = [0, 2, 1, 3], stored, from_blob(table.weightH), from_blob(table.bias)
    else:  # gates i, f, c, o; one blob holds both matrices and two biases
        order, w, rest = [0, 3, 1, 2], stored[: 4 * size * features], stored[4 * size * features :]
        r, bias = rest[: 4 * size * size], rest[4 * size * size :].reshape(2, -1).sum(0)
    kernel, recurrent, biases = (Const(v.reshape(4, size, -1)[order].reshape(1, 4 * size, -1)) for v in (w, r, bias))
    steps = x.squeeze(2).transpose((1, 0, 2))
    state = _zero_state(steps, recurrent)
    return ops.LSTM().apply(steps, kernel, recurrent, biases.squeeze(2), state, state)[0].transpose((2, 0, 1, 3))


@rules.lowers(ops.GRU)
def lower_gru(
    op: ops.GRU, out: Target, x: Value, w: Value, r: Value, bias: Value, other: Value, h: Value
) -> tuple[Value, ...]:
    """Each direction has five inputs: the weights and the bias of the gates, those of the candidate, and `other`."""
    directions, _, size = r.type.sizes
    if size == 1 and op.linear_before_reset:
        return _with_an_idle_unit(op, x, w, r, bias, other, h)
    parameters = []
    for d in range(directions):
        kernel = build.concat([build.take(w, d), build.take(r, d)], 1).transpose((1, 0))
        first = bias.slice(0, d, d + 1)
        for start, end in ((0, 2 * size), (2 * size, 3 * size)):
            parameters += [kernel.slice(1, start, end), first.slice(1, start, end)]
        parameters.append(_recurrent_bias(op, other.slice(0, d, d + 1), size))
    table = t.RNNParam(
        numUnits=size, isBidirectionalRNN=directions == 2, linearBeforeReset=op.linear_before_reset, keepAllOutputs=True
    )
    y, last = out.all("RNNSequenceGRU", table, x, *parameters, h)
    if directions == 2:  # stock's last backward state is garbage
        last = build.concat([build.take(y, -1).slice(0, 0, 1), build.take(y, 0).slice(0, 1, 2)], 0)
    return y, last


def _with_an_idle_unit(op: ops.GRU, x: Value, w: Value, r: Value, *rest: Value) -> tuple[Value, ...]:
    """A GRU of one unit as one of two. On Arm, a product with one column adds its bias once for each vector lane."""

    def with_zero_rows(parameter: Value) -> Value:
        directions, gates, *columns = parameter.type.sizes
        padded = build.pad(parameter.unsqueeze(2), [(0, 0), (0, 0), (0, 1)])
        return padded.reshape(directions, 2 * gates, *columns)

    def with_zero_column(matrix: Value) -> Value:
        return build.pad(matrix, [(0, 0), (0, 0), (0, 1)])

    *biases, h = rest
    parameters = map(with_zero_rows, (w, with_zero_column(r), *biases))
    return tuple(y.slice(-1, 0, 1) for y in op.apply(x, *parameters, with_zero_column(h)))


def _recurrent_bias(op: ops.GRU, bias: Value, size: int) -> Value:
    """Without `linear_before_reset`, MNN up to 3.2.1 reads the third part at the place of a ninth."""
    return bias if op.linear_before_reset else ops.Tile()(bias, [1, 3])


@rules.raises("RNNSequenceGRU")
def raise_gru(site: Site, x: Value, *rest: Value) -> tuple[Value, ...]:
    table = site.table(t.RNNParam)
    count, size = 10 if table.isBidirectionalRNN else 5, table.numUnits
    if len(rest) < count:
        raise UnsupportedError("a GRU with its weights in the table")
    directions = [rest[i : i + 5] for i in range(0, count, 5)]
    kernel = build.stack([build.concat([d[0], d[2]], 1).transpose((1, 0)) for d in directions], 0)
    bias = build.concat([build.concat([d[1].reshape(1, -1), d[3].reshape(1, -1)], 1) for d in directions], 0)
    other = build.concat([d[4].reshape(1, -1).slice(1, 0, 3 * size) for d in directions], 0)
    w, r = kernel.slice(2, 0, -size), kernel.slice(2, -size)
    h = rest[count] if len(rest) > count else _zero_state(x, r)
    y, last = ops.GRU(table.linearBeforeReset).apply(x, w, r, bias, other, h)
    return (y, last) if table.keepAllOutputs else (last,)
