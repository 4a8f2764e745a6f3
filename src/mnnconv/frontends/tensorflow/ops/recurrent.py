"""The fused cells of `tf.contrib.rnn`. Their weights have the rows for the input first, then those for the state."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mnnconv.frontends.recipes import lookups
from mnnconv.frontends.tensorflow.reachability import Step
from mnnconv.frontends.tensorflow.table import translates
from mnnconv.ir import I32, Value, build, loop, ops

_sigmoid, _tanh = ops.Unary("sigmoid"), ops.Unary("tanh")
# The positions of the two states among an LSTM's seven outputs.
_CELL, _HIDDEN = 1, 6


def _gates(x: Value, count: int) -> list[Value]:
    return build.split(x, -1, [x.dim(-1) // count] * count)


@dataclass(frozen=True)
class _Cell:
    """`order` names the gates as the weights have them: input, candidate, forget, output."""

    order: str
    w: Value
    bias: Value
    peepholes: Sequence[Value] | None
    forget_bias: float
    clip: float

    def step(self, x: Value, c: Value, h: Value) -> list[Value]:
        gates = dict(zip(self.order, _gates(ops.MatMul()(build.concat([x, h], 1), self.w) + self.bias, 4), strict=True))

        def gate(name: str, cell: Value) -> Value:
            total = gates[name] + self.forget_bias if name == "f" and self.forget_bias else gates[name]
            return _sigmoid(total + cell * self.peepholes["ifo".index(name)] if self.peepholes else total)

        input_gate, forget, candidate = gate("i", c), gate("f", c), _tanh(gates["c"])
        c = forget * c + input_gate * candidate
        c = ops.Clip(-self.clip, self.clip)(c) if self.clip > 0 else c
        output_gate, squashed = gate("o", c), _tanh(c)
        return [input_gate, c, forget, output_gate, candidate, squashed, output_gate * squashed]

    def native(self, x: Value, c: Value, h: Value) -> Value:
        """Every hidden state of a sequence, by the IR's own op."""
        columns, biases = (dict(zip(self.order, _gates(v, 4), strict=True)) for v in (self.w, self.bias))
        biases["f"] += self.forget_bias
        rows = build.concat([columns[name] for name in "iofc"], 1).transpose((1, 0)).unsqueeze(0)
        size = rows.dim(1) // 4
        bias = build.concat([biases[name] for name in "iofc"], 0).unsqueeze(0)
        y, *_ = ops.LSTM().apply(x, rows.slice(2, 0, -size), rows.slice(2, -size), bias, h.unsqueeze(0), c.unsqueeze(0))
        return y.squeeze(1)


@translates("LSTMBlockCell")
def lstm_cell(
    x: Value,
    c: Value,
    h: Value,
    w: Value,
    *vectors: Value,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
) -> list[Value]:
    *peepholes, bias = vectors
    return _Cell("icfo", w, bias, peepholes if use_peephole else None, forget_bias, cell_clip).step(x, c, h)


def block_lstm(
    order: str,
    length: Value,
    x: Value,
    c: Value,
    h: Value,
    w: Value,
    *vectors: Value,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool = False,
    step: Step,
) -> dict[int, Value]:
    """A cell over the first `length` steps of x [T,B,I]. The results are zero from there on.

    The IR's op has no peepholes or clipping, and gives only the hidden state at each step. Anything more takes a loop.
    """
    *peepholes, bias = vectors
    cell = _Cell(order, w, bias, peepholes if use_peephole else None, forget_bias, cell_clip)
    length, wanted = length.astype(I32).reshape(), sorted(step.wanted)

    def iterate(t: Value, c: Value, h: Value) -> tuple[bool, list[Value], list[Value]]:
        results = cell.step(lookups.gather(x, t), c, h)
        return True, [results[_CELL], results[_HIDDEN]], [results[i] for i in wanted]

    if wanted == [_HIDDEN] and not use_peephole and cell_clip <= 0 and w.fixed and bias.fixed:
        sequences = [cell.native(x.slice(0, 0, length), c, h)]
    else:
        sequences = list(loop(length, True, [c, h], iterate)[2:])
    return {i: build.pad(y, [(0, x.dim(0) - length)]) for i, y in zip(wanted, sequences, strict=True)}


translates("BlockLSTM")(functools.partial(block_lstm, "icfo", forget_bias=1, cell_clip=3))
translates("BlockLSTMV2")(functools.partial(block_lstm, "ifco", forget_bias=0, cell_clip=0))


@translates("GRUBlockCell")
def gru_cell(x: Value, h: Value, w_gates: Value, w: Value, bias_gates: Value, bias: Value) -> list[Value]:
    reset, update = _gates(_sigmoid(ops.MatMul()(build.concat([x, h], 1), w_gates) + bias_gates), 2)
    candidate = _tanh(ops.MatMul()(build.concat([x, reset * h], 1), w) + bias)
    return [reset, update, candidate, update * h + (1 - update) * candidate]
