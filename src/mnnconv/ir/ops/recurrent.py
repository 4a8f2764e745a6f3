"""Recurrent layers, in ONNX's arrangement.

T is the length, B the batch, I the input size, H the state size. D is 1, or 2 with the backward direction second.
Inputs are x [T,B,I], w [D,gates*H,I], r [D,gates*H,H], the biases [D,gates*H], and the initial states [D,B,H].
Outputs are y [T,D,B,H] and the final states.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.ops.elementwise import sigmoid
from mnnconv.ir.types import F32, Type, agree, require
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class Recurrent(Op):
    gates: ClassVar[int]
    biases: ClassVar[int] = 1
    states: ClassVar[int] = 1

    def step(self, *arrays: Any, **_: Any) -> tuple[np.ndarray, ...]:
        """The next states from (x @ w.T + the first bias, r, any other bias, the states)."""
        raise NotImplementedError

    def infer(self, x: Value, w: Value, r: Value, *rest: Value) -> tuple[Type, ...]:
        require(len(rest) == self.biases + self.states, "a recurrent layer needs its biases and initial states")
        biases, states = rest[: self.biases], rest[self.biases :]
        require(all(v.dtype == F32 and v.rank == 3 for v in (x, w, r, *states)), "bad inputs of a recurrent layer")
        directions, rows, size = r.type.sizes
        require(directions in (1, 2) and rows == self.gates * size, "bad recurrent weights {}", r.type)
        require(w.shape[:2] == (directions, rows), "weights {} and {} do not fit", w.type, r.type)
        require(all(b.shape == (directions, rows) for b in biases), "the bias does not fit the weights")
        agree("the feature counts of the input and the weights", x.shape[2], w.shape[2])
        batch = agree("the batch sizes", x.shape[1], *(s.shape[1] for s in states))
        agree("the numbers of directions", directions, *(s.shape[0] for s in states))
        agree("the state sizes", size, *(s.shape[2] for s in states))
        sequence, state = Type(F32, (x.shape[0], directions, batch, size)), Type(F32, (directions, batch, size))
        return sequence, *(state for _ in states)

    def eval(self, x: np.ndarray, w: np.ndarray, r: np.ndarray, *rest: np.ndarray) -> tuple[np.ndarray, ...]:
        (bias, *others), initial = rest[: self.biases], rest[self.biases :]
        y = np.empty((len(x), len(w), x.shape[1], r.shape[2]), F32)
        finals = []
        for d in range(len(w)):
            projected, states = x @ w[d].T + bias[d], tuple(s[d] for s in initial)
            backward = d == 1
            for t in reversed(range(len(x))) if backward else range(len(x)):
                states = self.step(projected[t], r[d], *(b[d] for b in others), *states)
                y[t, d] = states[0]
            finals.append(states)
        return y, *map(np.stack, zip(*finals, strict=True))


@dataclass(frozen=True)
class RNN(Recurrent):
    """(x, w, r, bias, h), with tanh."""

    gates = 1

    def step(self, x: np.ndarray, r: np.ndarray, h: np.ndarray) -> tuple[np.ndarray]:
        return (np.tanh(x + h @ r.T),)


@dataclass(frozen=True)
class LSTM(Recurrent):
    """(x, w, r, bias, h, c), gates in the order input, output, forget, cell."""

    gates = 4
    states = 2

    def step(self, x: np.ndarray, r: np.ndarray, h: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        input_gate, output_gate, forget, candidate = np.split(x + h @ r.T, 4, -1)
        c = sigmoid(forget) * c + sigmoid(input_gate) * np.tanh(candidate)
        return sigmoid(output_gate) * np.tanh(c), c


@dataclass(frozen=True)
class GRU(Recurrent):
    """(x, w, r, input bias, recurrent bias, h), gates in the order update, reset, candidate."""

    linear_before_reset: bool = False

    gates = 3
    biases = 2

    def step(self, x: np.ndarray, r: np.ndarray, bias: np.ndarray, h: np.ndarray) -> tuple[np.ndarray]:
        n = 2 * h.shape[1]
        update, reset = np.split(sigmoid(x[:, :n] + h @ r[:n].T + bias[:n]), 2, -1)
        past = reset * (h @ r[n:].T + bias[n:]) if self.linear_before_reset else (reset * h) @ r[n:].T + bias[n:]
        return ((1 - update) * np.tanh(x[:, n:] + past) + update * h,)
