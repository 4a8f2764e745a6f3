"""Recognises one step of an LSTM or a GRU by its algebra.

A first step whose zero state was folded away has no `h`. It is still a cell, whose recurrent weights do not matter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import Const, Value, ops
from mnnconv.passes.cells.linear import Linear, identity, linear
from mnnconv.passes.operands import is_zero
from mnnconv.passes.polynomials import arithmetic_sources, equals, expand, monomial

ADD, MUL, SIGMOID, TANH = ops.Binary("add"), ops.Binary("mul"), ops.Unary("sigmoid"), ops.Unary("tanh")


@dataclass(frozen=True)
class Cell:
    op: ops.Recurrent
    gates: Sequence[Linear]  # in the op's order, each a function of the sources and `h`
    h: Value | None
    results: tuple[Value, ...]  # the new states
    c: Value | None = None
    recurrent_bias: np.ndarray | None = None  # of a GRU's candidate
    negate_first: bool = False  # a GRU whose update gate weighs the candidate: 1 - sigmoid(t) == sigmoid(-t)

    @property
    def sources(self) -> list[Value]:
        return [x for x in _sources(self.gates) if x is not self.h]


def match_cell(y: Value) -> Cell | None:
    """The cell whose new `h` is `y`."""
    if not isinstance(y.op, ops.Binary) or y.rank != 2 or not y.shape[1]:
        return None
    cells = itertools.chain(_lstms(y, y.shape[1]), _grus(y, y.shape[1]))
    return next(filter(_fits, cells), None)


def _fits(cell: Cell) -> bool:
    """The native op broadcasts nothing, so the inputs need the result's batch. States can be expanded to it."""
    batch, width = cell.results[0].shape
    states = [x for x in (cell.h, cell.c) if x and not isinstance(x, Const)]
    full = bool(cell.sources) and all(x.shape[0] == batch for x in cell.sources)
    return full and all(x.shape[1:] == (width,) for x in states) and len({y.shape for y in cell.results}) == 1


def _sources(gates: Sequence[Linear]) -> list[Value]:
    return list(dict.fromkeys(x for gate in gates for x in gate.terms))


def _is_gate(y: Value) -> bool:
    """A sigmoid, or a part of one that serves several gates."""
    return (y.inputs[0] if isinstance(y.op, ops.Slice) else y).op == SIGMOID


def _gated(y: Value) -> Iterator[tuple[Value, Value]]:
    """(gate, other) for each way to read `y` as sigmoid(...) * other."""
    if y.op == MUL:
        yield from ((a, b) for a, b in (y.inputs, y.inputs[::-1]) if _is_gate(a))


def _arguments(width: int, *gates: Value) -> list[Linear]:
    """What each gate is the sigmoid or the tanh of; nothing unless all are linear."""
    found = [argument for gate in gates if (argument := linear(_preactivation(gate), width))]
    return found if len(found) == len(gates) else []


def _preactivation(gate: Value) -> Value:
    """For a slice of a sigmoid, the same slice of the sigmoid's input."""
    source, *bounds = gate.inputs
    return gate.op(source.inputs[0], *bounds) if isinstance(gate.op, ops.Slice) else source


def _lstms(y: Value, width: int) -> Iterator[Cell]:
    """c' = forget_gate * c + input_gate * tanh(...), h' = output_gate * tanh(c')"""
    for output_gate, tanh_c in _gated(y):
        if tanh_c.op != TANH or (new := tanh_c.inputs[0]).op != ADD:
            continue
        for kept, added in (new.inputs, new.inputs[::-1]):
            for (forget_gate, c), (input_gate, candidate) in itertools.product(_gated(kept), _gated(added)):
                gates = (
                    _arguments(width, input_gate, output_gate, forget_gate, candidate) if candidate.op == TANH else []
                )
                sources = _sources([*gates[:1], *gates[2:]])
                if gates and set(gates[1].terms) <= set(sources):
                    h = _likely_state(sources, c, width)
                    if h or isinstance(c, Const) or is_zero(c):
                        yield Cell(ops.LSTM(), gates, h, (y, new), c)


def _likely_state(sources: Sequence[Value], c: Value, width: int) -> Value | None:
    """Any source of the right width gives the right numbers as `h`, but only the true one lets steps be joined."""

    def likeness(x: Value) -> tuple[bool, bool]:
        follows = any(other.op == TANH and other.inputs[0] is c for _, other in _gated(x))
        return follows, x.op == c.op

    fitting = [x for x in reversed(sources) if x.shape[1] == width]
    return max(fitting, key=likeness) if fitting and len(sources) > 1 else None


def _grus(y: Value, width: int) -> Iterator[Cell]:
    """h' = update * h + (1 - update) * tanh(...), or with the two weights exchanged."""
    near = arithmetic_sources(y, 3)[1:]
    for z, n in itertools.product(filter(_is_gate, near), (v for v in near if v.op == TANH)):
        for h in (*(v for v in near if v not in (z, n)), None):
            blend = expand(y, z, n, *([h] if h else []))
            plain = {monomial(n): 1, monomial(z, n): -1} | ({monomial(z, h): 1} if h else {})
            exchanged = {monomial(z, n): 1} | ({monomial(h): 1, monomial(z, h): -1} if h else {})
            if (flipped := equals(blend, exchanged)) or equals(blend, plain):
                yield from _with_reset(y, h, _arguments(width, z, n), flipped)


def _with_reset(y: Value, h: Value | None, gates: Sequence[Linear], flipped: bool) -> Iterator[Cell]:
    """The candidate must see `h` only as (reset * h) @ r, or only as reset * (h @ r + bias)."""
    if not gates or h in gates[1].terms:
        return
    update, candidate = gates
    width = len(candidate.bias)
    for product, w in candidate.terms.items():
        for reset, other in _gated(product):
            # Whether the reset gate applies after the product with r, which is ONNX's linear_before_reset.
            after = (other is not h) if h else (not is_zero(other) or w is identity(width))
            past = linear(other, width) if after else Linear({h: w} if h else {}, np.zeros(width))
            if past is None or set(past.terms) - {h} or (after and w is not identity(width)):
                continue
            rest = candidate.without(product) + Linear(past.terms, np.zeros(()))
            for argument in _arguments(width, reset):
                yield Cell(ops.GRU(after), [update, argument, rest], h, (y,), None, past.bias, flipped)
