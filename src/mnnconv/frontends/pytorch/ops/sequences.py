"""Attention and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from mnnconv.frontends.pytorch.ops.table import aten, cast, refuse_training
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.frontends.recipes.recurrence import recur
from mnnconv.ir import BOOL, F32, Const, Value, build, ops
from mnnconv.ir.ops import Binary, Select, Unary

#: The parameters of one direction: input weights, recurrent weights, their two biases, and perhaps a projection.
Parameters = Sequence[Value]
#: (x [T,B,I], the parameters of each direction, the states [D,B,H]) -> (y [T,B,D*H], *states)
Layer = Callable[[Value, Sequence[Parameters], Sequence[Value]], Sequence[Value]]


@aten("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", ignores=("enable_gqa",))
def attention(
    query: Value,
    *,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    """In the form that the runtime recognises. Whether heads are grouped shows in their counts."""
    if dropout_p:
        refuse_training("dropout is random")
    factor = Unary("rsqrt")(cast(query.dim(-1), F32)) if scale is None else cast(scale, F32)
    masks, seeing = [], None
    if attn_mask is not None:
        mask, seeing = _additive(attn_mask)
        masks.append(mask)
    if is_causal:  # unlike the IR's, this mask starts at the first key
        visible = Binary("le")(build.arange(key.dim(-2)), build.arange(query.dim(-2)).unsqueeze(1))
        masks.append(Select()(visible, 0.0, -math.inf))
    grouped = min(query.rank, key.rank) > 2 and key.shape[-3] not in (None, 1) and query.shape[-3] not in (None, 1)
    group = known_size(query, -3, "the number of heads") // key.dim(-3) if grouped else 1
    y = ops.Attention(group=group).expand(query * factor, key, value, *masks)
    return y if seeing is None else y * seeing


def _additive(mask: Value) -> tuple[Value, Value | None]:
    """The mask to add, and a factor for each query: 0 if it sees no key, as PyTorch then gives zeros.

    Such a query is shown every key instead, which costs less than replacing its NaN weights.
    """
    peak = build.reduce("max", mask, [-1], keepdims=True)
    sees = peak if mask.dtype == BOOL else Binary("gt")(peak, -math.inf)
    added = Select()(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask
    if isinstance(sees, Const) and sees.array.all():
        return added, None
    return Select()(sees, added, 0.0), sees.astype(F32)


def _stacked(directions: Sequence[Parameters], position: int, gates: Sequence[int]) -> Value:
    """One parameter of every direction, with PyTorch's gates in the given order."""
    parts = [build.split(p[position], 0, [p[position].dim(0) // len(gates)] * len(gates)) for p in directions]
    return build.stack([build.concat([part[gate] for gate in gates], 0) for part in parts], 0)


def _native(
    op: ops.Recurrent, gates: Sequence[int], x: Value, directions: Sequence[Parameters], states: Sequence[Value]
) -> Sequence[Value]:
    w, r, *biases = (_stacked(directions, position, gates) for position in range(4))
    y, *finals = op.apply(x, w, r, *(biases if op.biases == 2 else [biases[0] + biases[1]]), *states)
    return y.transpose((0, 2, 1, 3)).reshape(0, 0, -1), *finals


def _looped(
    cell: Callable[..., Sequence[Value]], x: Value, directions: Sequence[Parameters], states: Sequence[Value]
) -> Sequence[Value]:
    """`cell` gets the sum of both products, any projection, and the states after the first."""
    times = ops.MatMul(transpose_b=True)

    def step(r: Value, projection: Parameters, given: Value, h: Value, *others: Value) -> Sequence[Value]:
        return cell(given + times(h, r), *projection, *others)

    results = [
        recur(partial(step, r, rest), times(x, w) + (a + b), [build.take(s, i) for s in states], backward=i == 1)
        for i, (w, r, a, b, *rest) in enumerate(directions)
    ]
    outputs, *finals = zip(*results, strict=True)
    return build.concat(outputs, 2), *(build.stack(final, 0) for final in finals)


def _projecting_cell(gates: Value, projection: Value, c: Value) -> Sequence[Value]:
    entering, forget, candidate, output = build.split(gates, 1, [c.dim(1)] * 4)
    sigmoid, tanh = Unary("sigmoid"), Unary("tanh")
    c = sigmoid(forget) * c + sigmoid(entering) * tanh(candidate)
    return ops.MatMul(transpose_b=True)(sigmoid(output) * tanh(c), projection), c


def _lstm(x: Value, directions: Sequence[Parameters], states: Sequence[Value]) -> Sequence[Value]:
    if len(directions[0]) > 4:
        return _looped(_projecting_cell, x, directions, states)
    return _native(ops.LSTM(), (0, 3, 1, 2), x, directions, states)


def _recurrent(
    layer: Layer,
    x: Value,
    /,
    *,
    hx: Value | Sequence[Value],
    params: Parameters,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    if train and dropout and num_layers > 1:
        refuse_training("dropout is random")
    count = 1 + bidirectional
    each = len(params) // (num_layers * count)
    groups = [list(params[start : start + each]) for start in range(0, len(params), each)]
    if not has_biases:
        groups = [[w, r, *[build.full([w.dim(0)], 0)] * 2, *rest] for w, r, *rest in groups]
    order = (1, 0, 2) if batch_first else (0, 1, 2)
    y, finals = x.transpose(order), []
    for start in range(0, len(groups), count):
        states = [s.slice(0, start, start + count) for s in ([hx] if isinstance(hx, Value) else hx)]
        y, *states = layer(y, groups[start : start + count], states)
        finals.append(states)
    return y.transpose(order), *(build.concat(states, 0) for states in zip(*finals, strict=True))


_LAYERS: dict[str, Layer] = {
    "lstm": _lstm,
    "gru": partial(_native, ops.GRU(linear_before_reset=True), (1, 0, 2)),
    "rnn_tanh": partial(_native, ops.RNN(), (0,)),
    "rnn_relu": partial(_looped, lambda total: [ops.RELU(total)]),
}
for _name, _layer in _LAYERS.items():
    aten(f"{_name}.input")(partial(_recurrent, _layer))
