"""Rules that recognise spelled-out activations."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, Node, Value, ops
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import uniform, varying_axes
from mnnconv.passes.polynomials import ONE, Polynomial, arithmetic_sources, equals, expand, monomial, multiple, scaled

_GATES = (ops.Unary("sigmoid"), ops.Unary("erf"), ops.Unary("tanh"))
#: ReLU and its relatives, which are linear on both sides of zero.
_RECTIFIERS = (ops.RELU, ops.Clip(high=0.0), ops.Unary("abs"))
_TANH_SLOPE = math.sqrt(2 / math.pi)


@rule(ops.Binary)
def find_gated_activation(node: Node) -> Value | None:
    """SiLU, hard-swish and both GELUs are each x times a gate of x."""
    y = node.output
    near = arithmetic_sources(y, 4)
    for gate in near:
        if gate.uses == 1 and (isinstance(gate.op, ops.Clip) or gate.op in _GATES):
            for x in arithmetic_sources(gate.inputs[0], 5):
                if x in near and (found := _gated(x, gate, expand(gate.inputs[0], x))):
                    kind, gated_factor, plain_factor = found
                    pattern = {monomial(x, gate): gated_factor, monomial(x): plain_factor}
                    if fit := multiple(expand(y, x, gate), pattern):
                        return scaled(ops.Unary(kind)(x), *fit, like=y)
    return None


def _gated(x: Value, gate: Value, argument: Polynomial | None) -> tuple[ops.UnaryKind, float, float] | None:
    """(f, a, b) where f(x) == a * x * gate + b * x."""
    linear, cubic = monomial(x), monomial(x, x, x)
    match gate.op:
        case ops.Unary("sigmoid") if equals(argument, {linear: 1}):
            return "silu", 1, 0
        case ops.Unary("erf"):
            for sign in (1, -1):  # erfc(-t) is 1 - erf(-t)
                if equals(argument, {linear: sign / math.sqrt(2)}):
                    return "gelu", sign / 2, 0.5
        case ops.Unary("tanh") if equals(argument, {linear: _TANH_SLOPE, cubic: _TANH_SLOPE * 0.044715}):
            return "gelu_tanh", 0.5, 0.5
        case ops.Clip(0, high) if 0 < high < math.inf and equals(argument, {linear: high / 6, ONE: high / 2}):
            return "hardswish", 1 / high, 0
    return None


@rule(ops.Binary)
def find_sum_of_relus(node: Node) -> Value | None:
    """A sum such as relu(x) - a * relu(-x) is piecewise linear, so its values at 1 and -1 give its slopes."""
    y = node.output
    if node.op not in (ops.Binary("add"), ops.Binary("sub")):
        return None
    relus = [v for v in arithmetic_sources(y, 4) if v.op in _RECTIFIERS]
    if not relus:
        return None
    for x in arithmetic_sources(relus[0].inputs[0], 1):
        # The value of each term at x = 1 and at x = -1.
        sides = {monomial(x): (np.array(1.0), np.array(-1.0))}
        for relu in relus:
            argument = expand(relu.inputs[0], x)
            if relu.op and argument and set(argument) == {monomial(x)}:
                sides[monomial(relu)] = relu.op.eval(argument[monomial(x)]), relu.op.eval(-argument[monomial(x)])
        total = expand(y, x, *(relu for relu in relus if monomial(relu) in sides))
        if total and len(total) > 1 and set(total) <= set(sides):
            right, left = (sum(c * sides[m][side] for m, c in total.items()) for side in (0, 1))
            if np.allclose(right, 1, 2e-7, 0):
                return _prelu(x, -np.asarray(left), like=y)
    return None


@rule(ops.Binary)
def find_leaky_maximum(node: Node) -> Value | None:
    """max(x, a * x) with a <= 1"""
    if node.op == ops.Binary("max"):
        for x, leak in (node.inputs, node.inputs[::-1]):
            slope = _slope(leak, x)
            if slope is not None and (slope <= 1).all():
                return _prelu(x, slope, like=node.output)
    return None


@rule(ops.Select)
def find_leaky_select(node: Node) -> Value | None:
    """where(x < 0, a * x, x)"""
    condition, a, b = node.inputs
    match condition:
        case Value(op=ops.Binary("lt" | "le" | "gt" | "ge" as kind), inputs=[x, zero]) if uniform(zero) == 0:
            leak, kept = (a, b) if kind in ("lt", "le") else (b, a)
            if kept is x and (slope := _slope(leak, x)) is not None:
                return _prelu(x, slope, like=node.output)
    return None


def _slope(y: Value, x: Value) -> np.ndarray | None:
    p = expand(y, x) if x.dtype == F32 else None
    return p[monomial(x)] if p and set(p) == {monomial(x)} else None


def _prelu(x: Value, slope: np.ndarray, like: Value) -> Value | None:
    axes = varying_axes(slope, x.rank)
    if x.shape != like.shape or len(axes) > 1:
        return None
    return ops.PRelu(*axes)(x, slope.ravel()) if axes else ops.LeakyRelu(float(F32.type(slope.item())))(x)


RULES = (find_gated_activation, find_sum_of_relus, find_leaky_maximum, find_leaky_select)
