"""LSTM, GRU and RNN: the IR's op for the usual cell, and a loop for the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mnnconv.frontends.onnx.ops import activations as functions
from mnnconv.frontends.onnx.ops.table import forwarding, option, translates
from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.frontends.recipes.recurrence import recur
from mnnconv.ir import F32, I32, Const, Value, build, ops
from mnnconv.ir.ops import Binary, Select, Unary
from mnnconv.ir.types import require

Activation = Callable[[Value], Value]
Floats = Sequence[float]

#: Each function, and the defaults of those among alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.RELU, ()),
    "tanh": (Unary("tanh"), ()),
    "sigmoid": (Unary("sigmoid"), ()),
    "softsign": (functions.softsign, ()),
    "softplus": (Unary("softplus"), ()),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
    "elu": (functions.elu, (1.0,)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "affine": (functions.affine, (1.0, 0.0)),
    "scaledtanh": (functions.scaled_tanh, (1.0, 1.0)),
}
_LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    """Alphas and betas go, in order, to the functions that take them."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}

    def bound(name: str) -> Activation:
        function, defaults = option("activation", name, _ACTIVATIONS)
        keywords = {key: next(given[key], default) for key, default in zip(given, defaults, strict=False)}
        return functools.partial(function, **keywords)

    return list(map(bound, names))


@dataclass(frozen=True)
class Cell:
    """The activations of every direction. It is `usual` if they are those of the IR's op, with no clipping."""

    activations: Sequence[Activation]
    clip: float | None
    usual: bool

    def activate(self, index: int, x: Value) -> Value:
        return self.activations[index](x if self.clip is None else ops.Clip(-self.clip, self.clip)(x))


@dataclass(frozen=True)
class RecurrentWeights:
    """A layer's tensors in the IR's arrangement, with both biases [D, gates * H]."""

    op: ops.Recurrent
    cell: Cell
    backward: tuple[bool, ...]
    batch_first: bool
    x: Value
    w: Value
    r: Value
    biases: Sequence[Value]
    states: tuple[Value, ...]
    lengths: Value | None

    def native(self) -> tuple[Value, ...]:
        biases = self.biases if self.op.biases == 2 else [self.biases[0] + self.biases[1]]
        if self.backward != (True,) and self.lengths is None:
            return self.op.apply(self.x, self.w, self.r, *biases, *self.states)
        runs = []
        for d, backward in enumerate(self.backward):
            parameters = (v.slice(0, d, d + 1) for v in (self.w, self.r, *biases, *self.states))
            y, *finals = self.op.apply(self.reversed(self.x) if backward else self.x, *parameters)
            y = y.squeeze(1)
            if self.lengths is not None:
                running = Binary("lt")(build.arange(y.dim(0)).unsqueeze(1), self.lengths)
                y = Select()(running.unsqueeze(2), y, 0)
                last = lookups.gather(y.transpose((1, 0, 2)), Binary("max")(self.lengths - 1, 0), 1, 1)
                finals = [last.unsqueeze(0)]
            runs.append([self.reversed(y) if backward else y, *(final.squeeze(0) for final in finals)])
        return _joined(runs)

    def looped(self, step: Callable[..., Sequence[Value]]) -> tuple[Value, ...]:
        """`step` takes the direction, its recurrent weights and bias, then what `recur` gives a cell."""
        runs = []
        for d, backward in enumerate(self.backward):
            w, r, bias, recurrent_bias, *states = (
                build.take(v, d) for v in (self.w, self.r, *self.biases, *self.states)
            )
            cell = functools.partial(step, d, r, recurrent_bias)
            y, *finals = recur(cell, _dense(self.x, w, bias), states, backward=backward, lengths=self.lengths)
            runs.append([y, *map(self.zero_if_empty, finals)])
        return _joined(runs)

    def zero_if_empty(self, final: Value) -> Value:
        """The last state of a sequence of no steps is zero, not its initial one."""
        return final if self.lengths is None else Select()(Binary("gt")(self.lengths, 0).unsqueeze(1), final, 0)

    def laid_out(self, results: Sequence[Value]) -> tuple[Value, ...]:
        y, *finals = results
        if self.batch_first:
            return y.transpose((2, 0, 1, 3)), *(state.transpose((1, 0, 2)) for state in finals)
        return y, *finals

    def reversed(self, x: Value) -> Value:
        if self.lengths is None:
            return x.slice(0, step=-1)
        return lookups.reverse_sequence(x, self.lengths, seq_axis=0, batch_axis=1)


def _joined(runs: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
    y, *finals = zip(*runs, strict=True)
    return build.stack(y, 1), *(build.stack(final, 0) for final in finals)


def _dense(x: Value, w: Value, bias: Value) -> Value:
    return ops.MatMul(transpose_b=True)(x, w) + bias


def _layer(
    op: ops.Recurrent,
    usual: Sequence[str],
    tensors: tuple[Value, Value, Value, Value | None, Value | None],
    states: Sequence[Value | None],
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> RecurrentWeights:
    """`usual` names the activations of one direction of the IR's op."""
    backward, batch_first = option("direction", direction, _DIRECTIONS), option("layout", layout, {0: False, 1: True})
    usual = [*usual] * len(backward)
    names = [name.lower() for name in activations[: len(usual)]] or usual
    require(len(names) == len(usual), f"it needs {len(usual)} activations")
    cell = Cell(_activations(names, activation_alpha, activation_beta), clip, names == usual and clip is None)
    x, w, r, bias, lengths = tensors
    require(x.rank == w.rank == r.rank == 3, f"it needs a sequence [T,B,I] and weights of rank 3, not {x.type}")
    size = known_size(r, 2, "the size of the state")
    require(hidden_size in (None, size) and r.shape[0] == len(backward), "its attributes do not fit its weights")
    if batch_first:
        x, states = x.transpose((1, 0, 2)), [s.transpose((1, 0, 2)) if s else None for s in states]
    initial = tuple(s or build.full([len(backward), x.dim(1), size], 0) for s in states)
    biases = build.split(bias or build.full([len(backward), 2 * op.gates * size], 0), 1, [op.gates * size] * 2)
    if isinstance(lengths, Const) and set(lengths.items) == {x.shape[0]}:
        lengths = None
    lengths = lengths.astype(I32) if lengths else None
    return RecurrentWeights(op, cell, backward, batch_first, x, w, r, biases, initial, lengths)


@translates("RNN")
@forwarding(_layer)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    layer = _layer(ops.RNN(), ["tanh"], (x, w, r, bias, lengths), [h], **attributes)

    def step(d: int, r: Value, bias: Value, x: Value, h: Value) -> list[Value]:
        return [layer.cell.activate(d, x + _dense(h, r, bias))]

    return layer.laid_out(layer.native() if layer.cell.usual else layer.looped(step))


@translates("GRU")
@forwarding(_layer)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    op = ops.GRU(bool(linear_before_reset))
    layer = _layer(op, ["sigmoid", "tanh"], (x, w, r, bias, lengths), [h], **attributes)
    activate, size = layer.cell.activate, r.dim(2)

    def step(d: int, r: Value, bias: Value, x: Value, h: Value) -> list[Value]:
        x, new_x = build.split(x, 1, [2 * size, size])
        (r, new_r), (bias, new_bias) = (build.split(v, 0, [2 * size, size]) for v in (r, bias))
        update, reset = build.split(activate(2 * d, x + _dense(h, r, bias)), 1, [size] * 2)
        past = reset * _dense(h, new_r, new_bias) if linear_before_reset else _dense(reset * h, new_r, new_bias)
        return [(1 - update) * activate(2 * d + 1, new_x + past) + update * h]

    return layer.laid_out(layer.native() if layer.cell.usual else layer.looped(step))


def _lstm_step(
    cell: Cell, peepholes: Value | None, coupled: bool, d: int, r: Value, bias: Value, x: Value, h: Value, c: Value
) -> list[Value]:
    size = r.dim(1)

    def gate(z: Value, position: int, state: Value) -> Value:
        if peepholes:
            z = z + build.take(peepholes, d).slice(0, position * size, (position + 1) * size) * state
        return cell.activate(3 * d, z)

    input_gate, output_gate, forget, candidate = build.split(x + _dense(h, r, bias), 1, [size] * 4)
    input_gate = gate(input_gate, 0, c)
    c = (1 - input_gate if coupled else gate(forget, 2, c)) * c + input_gate * cell.activate(3 * d + 1, candidate)
    return [gate(output_gate, 1, c) * cell.activations[3 * d + 2](c), c]  # the cell state is not clipped


@translates("LSTM")
@forwarding(_layer)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    layer = _layer(ops.LSTM(), _LSTM_ACTIVATIONS, (x, w, r, bias, lengths), [h, c], **attributes)
    if isinstance(peepholes, Const) and not peepholes.array.any():
        peepholes = None
    step = functools.partial(_lstm_step, layer.cell, peepholes, bool(input_forget))
    if not layer.cell.usual or input_forget or peepholes:
        return layer.laid_out(layer.looped(step))
    results = layer.native()
    # Of sequences that end early, only a loop can give the last cell state. It is dropped unless that is read.
    return layer.laid_out(results if layer.lengths is None else (*results, layer.looped(step)[2]))


def rounding_lstm(
    rounded: Activation,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    """An LSTM whose products read `rounded` of the whole input, and of each step's hidden states.

    Rounding spans the batch, so this lines the sequences up as onnxruntime does: a backward one is reversed within its
    length, and the hidden state of one that has ended counts as zero.
    """
    layer = _layer(ops.LSTM(), _LSTM_ACTIVATIONS, (x, w, r, bias, lengths), [h, c], **attributes)
    x, lengths = layer.x, layer.lengths
    times = build.arange(x.dim(0)).unsqueeze(1)
    if lengths is not None:
        x = Select()(Binary("lt")(times, build.reduce("max", lengths)).unsqueeze(2), x, 0)
    x = rounded(x)

    def step(d: int, r: Value, bias: Value, projected: Value, h: Value, c: Value) -> list[Value]:
        if lengths is not None:
            projected, h = projected.slice(1, 1), h * projected.slice(1, 0, 1)
        return _lstm_step(layer.cell, peepholes, bool(input_forget), d, r, bias, projected, rounded(h), c)

    runs = []
    for d, backward in enumerate(layer.backward):
        w, r, bias, recurrent_bias, *states = (
            build.take(v, d) for v in (layer.w, layer.r, *layer.biases, *layer.states)
        )
        projected = _dense(layer.reversed(x) if backward else x, w, bias)
        if lengths is not None:  # a first column tells each step whether the one before it ran
            projected = build.concat([Binary("le")(times, lengths).astype(F32).unsqueeze(2), projected], 2)
        y, *finals = recur(functools.partial(step, d, r, recurrent_bias), projected, states, lengths=lengths)
        runs.append([layer.reversed(y) if backward else y, *map(layer.zero_if_empty, finals)])
    return layer.laid_out(_joined(runs))
