"""TFLite's recurrent cells: one step of each in plain ops, and the IR's own op where that gives the same numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mnnconv.frontends.tflite.integer_lstm import IntegerLstm
from mnnconv.frontends.tflite.storage import folded
from mnnconv.frontends.tflite.table import TANH, activate, linear
from mnnconv.ir import Dim, Value, build, constant, ops

# The order in which a file lists the gates.
_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)


class Native(NamedTuple):
    """The IR's op for a cell, with the weights of one direction."""

    op: ops.Recurrent
    weights: tuple[Value, Value, Value]


class Recurrence(NamedTuple):
    """What a recurrent op gives: its outputs, the last value of each state [B,H], and the length of its sequence."""

    outputs: list[Value]
    states: list[Value]
    steps: Dim


def activate_cell(x: Value, activation: int) -> Value:
    return ops.Unary("tanh")(x) if activation == TANH else activate(x, activation)


def _clip(x: Value, bound: float) -> Value:
    return ops.Clip(-bound, bound)(x) if bound > 0 else x


@dataclass(frozen=True)
class Gate:
    """`r` is a matrix, or only its diagonal. With `norm`, the bias is added after the normalisation."""

    w: Value
    r: Value
    bias: Value
    peephole: Value | None = None
    norm: Value | None = None

    @property
    def plain(self) -> bool:
        fixed = self.w.fixed and self.r.fixed and self.bias.fixed
        return fixed and self.r.rank == 2 and self.peephole is None and self.norm is None


def _joined(gates: Sequence[Gate]) -> tuple[Value, Value, Value]:
    w, r, bias = zip(*((g.w, g.r, folded(g.bias)) for g in gates), strict=True)
    return build.concat(w, 0), build.concat(r, 0), build.concat(bias, 0)


@dataclass(frozen=True)
class RnnCell:
    gate: Gate
    states: tuple[Value, ...]
    activation: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """The width of each state."""
        return (self.gate.w.dim(0),)

    def native(self, steps: int | None) -> Native | None:
        return Native(ops.RNN(), _joined([self.gate])) if self.activation == TANH and self.gate.plain else None

    def project(self, x: Value) -> Value:
        """The part of the work that does not depend on the state, for all steps at once."""
        return linear(x, self.gate.w, self.gate.bias)

    def step(self, projected: Value, h: Value) -> list[Value]:
        return [activate_cell(projected + linear(h, self.gate.r), self.activation)]


@dataclass(frozen=True)
class LstmCell:
    """Without an input gate, the gates are coupled: the input gate is 1 minus the forget gate."""

    input_gate: Gate | None
    forget: Gate
    candidate: Gate
    output_gate: Gate
    projection: Value | None
    projection_bias: Value | None
    states: tuple[Value, ...]
    activation: int
    cell_clip: float
    projection_clip: float
    integer: IntegerLstm | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.forget.r.dim(-1), self.forget.w.dim(0)

    @property
    def gates(self) -> list[Gate]:
        return [self.forget, self.candidate, self.output_gate, *([self.input_gate] if self.input_gate else [])]

    def native(self, steps: int | None) -> Native | None:
        plain = self.activation == TANH and self.projection is None and all(gate.plain for gate in self.gates)
        if not plain or self.integer or self._may_clip(steps):
            return None
        # 1 - sigmoid(x) = sigmoid(-x)
        input_gate = self.input_gate or Gate(*(-x for x in _joined([self.forget])))
        return Native(ops.LSTM(), _joined([input_gate, self.output_gate, self.forget, self.candidate]))

    def _may_clip(self, steps: int | None) -> bool:
        """A step adds less than 1 to the size of the cell state. With coupled gates it cannot take it past 1."""
        if self.cell_clip <= 0:
            return False
        start = _largest(self.states[1])
        if self.input_gate is None:
            return max(start, 1) > self.cell_clip
        return steps is None or start + steps > self.cell_clip

    def project(self, x: Value) -> Value:
        w = build.concat([gate.w for gate in self.gates], 0)
        biases = [folded(gate.bias) if gate.norm is None else build.full(gate.bias.dims(), 0) for gate in self.gates]
        return self._saturated(linear(x, w, build.concat(biases, 0)))

    def _saturated(self, sums: Value) -> Value:
        gates = [_FORGET, _CANDIDATE, _OUTPUT, *([_INPUT] if self.input_gate else [])]
        return self.integer.saturated_sums(sums, gates) if self.integer else sums

    def step(self, projected: Value, h: Value, c: Value) -> list[Value]:
        gates, sigmoid = self.gates, ops.Unary("sigmoid")
        r = self._recurrent_weights
        past = linear(h, r) if r.rank == 2 else ops.Tile()(h, [1, len(gates)]) * r
        sums = build.split(self._saturated(projected + past), 1, [self.forget.w.dim(0)] * len(gates))
        forget = sigmoid(_finish(self.forget, sums[0], c))
        input_gate = sigmoid(_finish(self.input_gate, sums[3], c)) if self.input_gate else 1.0 - forget
        candidate = activate_cell(_finish(self.candidate, sums[1], c), self.activation)
        c = _clip(forget * c + input_gate * candidate, self.cell_clip)
        if self.integer and not 0 < self.cell_clip <= self.integer.cell_limit:
            c = _clip(c, self.integer.cell_limit)
        hidden = sigmoid(_finish(self.output_gate, sums[2], c)) * activate_cell(c, self.activation)
        return [self._output(hidden), c]

    def _output(self, hidden: Value) -> Value:
        if self.projection is None:
            return self.integer.unprojected(hidden) if self.integer else hidden
        if self.integer is None:
            return _clip(linear(hidden, self.projection, self.projection_bias), self.projection_clip)
        projected = linear(self.integer.before_projection(hidden), self.projection, self.projection_bias)
        return self.integer.after_projection(projected, self.projection_clip)

    @cached_property
    def _recurrent_weights(self) -> Value:
        return build.concat([gate.r for gate in self.gates], 0)


Cell = RnnCell | LstmCell


def _finish(gate: Gate, total: Value, c: Value) -> Value:
    if gate.peephole is not None:
        total = total + c * folded(gate.peephole)
    return total if gate.norm is None else ops.LayerNorm(1, 1e-8)(total, folded(gate.norm), folded(gate.bias))


def _largest(state: Value) -> float:
    """A bound on the size of a state's elements."""
    array = constant(state.inputs[0] if isinstance(state.op, ops.Broadcast) else state)
    return np.inf if array is None else float(np.abs(array).max(initial=0))
