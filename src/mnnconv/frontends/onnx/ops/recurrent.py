"""LSTM, GRU and RNN: the IR's op for the usual cell, and a loop for the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mnnconv.frontends.onnx.ops import activations as functions
from mnnconv.frontends.onnx.ops.table import known_size, option, translates
from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.recipes.recurrence import recur
from mnnconv.ir import I32, Const, Value, build, constant, ops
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
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats, clip: float | None) -> list[Activation]:
    """Alphas and betas go, in order, to the functions that take them."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}

    def bound(name: str) -> Activation:
        function, defaults = option("activation", name.lower(), _ACTIVATIONS)
        keywords = {key: next(given[key], default) for key, default in zip(given, defaults, strict=False)}
        return lambda x: function(x if clip is None else ops.Clip(-clip, clip)(x), **keywords)

    return list(map(bound, names))


@dataclass(frozen=True)
class Layer:
    """A layer's tensors in the IR's arrangement, with both biases [D, gates * H]."""

    op: ops.Recurrent
    backward: tuple[bool, ...]
    x: Value
    w: Value
    r: Value
    biases: tuple[Value, Value]
    states: tuple[Value, ...]
    lengths: Value | None

    def native(self) -> tuple[Value, ...]:
        biases = self.biases if self.op.biases == 2 else (self.biases[0] + self.biases[1],)
        if self.backward != (True,) and self.lengths is None:
            return self.op.apply(self.x, self.w, self.r, *biases, *self.states)
        runs = []
        for d, backward in enumerate(self.backward):
            parameters = (v.slice(0, d, d + 1) for v in (self.w, self.r, *biases, *self.states))
            y, *finals = self.op.apply(self._reversed(self.x) if backward else self.x, *parameters)
            y = y.squeeze(1)
            if self.lengths is not None:
                running = Binary("lt")(build.arange(y.dim(0)).unsqueeze(1), self.lengths)
                y = Select()(running.unsqueeze(2), y, 0)
                last = lookups.gather(y.transpose((1, 0, 2)), Binary("max")(self.lengths - 1, 0), 1, 1)
                finals = [last.unsqueeze(0)]
            runs.append([self._reversed(y) if backward else y, *(final.squeeze(0) for final in finals)])
        return _joined(runs)

    def looped(self, cell: Callable[..., Sequence[Value]]) -> tuple[Value, ...]:
        """`cell` takes the direction, its recurrent weights and bias, then what `recur` gives a cell."""
        runs = []
        for d, backward in enumerate(self.backward):
            w, r, bias, recurrent_bias, *states = (
                build.take(v, d) for v in (self.w, self.r, *self.biases, *self.states)
            )
            step = functools.partial(cell, d, r, recurrent_bias)
            y, *finals = recur(step, _dense(self.x, w, bias), states, backward=backward, lengths=self.lengths)
            if self.lengths is not None:
                finals = [Select()(Binary("gt")(self.lengths, 0).unsqueeze(1), final, 0) for final in finals]
            runs.append([y, *finals])
        return _joined(runs)

    def _reversed(self, x: Value) -> Value:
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
    tensors: tuple[Value, Value, Value, Value | None, Value | None],
    states: Sequence[Value | None],
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> Layer:
    x, w, r, bias, lengths = tensors
    backward = option("direction", direction, _DIRECTIONS)
    require(x.rank == w.rank == r.rank == 3, f"it needs a sequence [T,B,I] and weights of rank 3, not {x.type}")
    size = known_size(r, 2, "the size of the state")
    require(hidden_size in (None, size) and r.shape[0] == len(backward), "its attributes do not fit its weights")
    if option("layout", layout, {0: False, 1: True}):
        x, states = x.transpose((1, 0, 2)), [s and s.transpose((1, 0, 2)) for s in states]
    initial = tuple(s or build.full([len(backward), x.dim(1), size], 0) for s in states)
    first, second = build.split(bias or build.full([len(backward), 2 * op.gates * size], 0), 1, [op.gates * size] * 2)
    whole = lengths is None or (isinstance(lengths, Const) and set(lengths.items) == {x.shape[0]})
    return Layer(op, backward, x, w, r, (first, second), initial, None if whole or not lengths else lengths.astype(I32))


def _laid_out(results: Sequence[Value], layout: int) -> tuple[Value, ...]:
    y, *finals = results
    return (y.transpose((2, 0, 1, 3)), *(s.transpose((1, 0, 2)) for s in finals)) if layout else tuple(results)


def _names(names: Sequence[str], usual: Sequence[str], layer: Layer) -> tuple[Sequence[str], bool]:
    """The activations of every direction, and whether they are the usual ones."""
    usual = [*usual] * len(layer.backward)
    require(not names or len(names) >= len(usual), f"it needs {len(usual)} activations")
    names = [name.lower() for name in names[: len(usual)]] or usual
    return names, names == usual


@translates("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    layer = _layer(ops.RNN(), (x, w, r, bias, lengths), [h], direction, hidden_size, layout)
    names, usual = _names(activations, ["tanh"], layer)
    acts = _activations(names, activation_alpha, activation_beta, clip)

    def cell(d: int, r: Value, bias: Value, x: Value, h: Value) -> list[Value]:
        return [acts[d](x + _dense(h, r, bias))]

    return _laid_out(layer.native() if usual and clip is None else layer.looped(cell), layout)


@translates("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    layer = _layer(ops.GRU(bool(linear_before_reset)), (x, w, r, bias, lengths), [h], direction, hidden_size, layout)
    names, usual = _names(activations, ["sigmoid", "tanh"], layer)
    acts, size = _activations(names, activation_alpha, activation_beta, clip), r.dim(2)

    def cell(d: int, r: Value, bias: Value, x: Value, h: Value) -> list[Value]:
        gate, squash = acts[2 * d : 2 * d + 2]
        (x, new_x), (r, new_r), (bias, new_bias) = (
            build.split(v, a, [2 * size, size]) for v, a in ((x, 1), (r, 0), (bias, 0))
        )
        update, reset = build.split(gate(x + _dense(h, r, bias)), 1, [size] * 2)
        past = reset * _dense(h, new_r, new_bias) if linear_before_reset else _dense(reset * h, new_r, new_bias)
        return [(1 - update) * squash(new_x + past) + update * h]

    return _laid_out(layer.native() if usual and clip is None else layer.looped(cell), layout)


@translates("LSTM")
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
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    layer = _layer(ops.LSTM(), (x, w, r, bias, lengths), [h, c], direction, hidden_size, layout)
    names, usual = _names(activations, ["sigmoid", "tanh", "tanh"], layer)
    acts, size = _activations(names, activation_alpha, activation_beta, clip), r.dim(2)
    unclipped = _activations(names, activation_alpha, activation_beta, None)
    weights: Any = peepholes and constant(peepholes)
    peepholes = None if weights is not None and not weights.any() else peepholes

    def cell(d: int, r: Value, bias: Value, x: Value, h: Value, c: Value) -> list[Value]:
        def gate(z: Value, position: int, state: Value) -> Value:
            peephole = peepholes and build.take(peepholes, d).slice(0, position * size, (position + 1) * size)
            return acts[3 * d](z + peephole * state if peephole else z)

        admit, emit, forget, candidate = build.split(x + _dense(h, r, bias), 1, [size] * 4)
        admit = gate(admit, 0, c)
        c = (1 - admit if input_forget else gate(forget, 2, c)) * c + admit * acts[3 * d + 1](candidate)
        return [gate(emit, 1, c) * unclipped[3 * d + 2](c), c]

    if not usual or clip is not None or input_forget or peepholes:
        return _laid_out(layer.looped(cell), layout)
    results = layer.native()
    # Of sequences that end early, only a loop can give the last cell state. It is dropped unless that is read.
    return _laid_out(results if layer.lengths is None else (*results, layer.looped(cell)[2]), layout)
