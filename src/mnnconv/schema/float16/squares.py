"""Squares, which overflow float16 from 256 on and lose their bits below 1 / 128, in norms and in LRN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mnnconv.ir import Const, Value, ops
from mnnconv.ir.types import product
from mnnconv.schema.float16.limits import MAX_EXPONENT, SMALLEST, number, power_of_two

_SQRT, _SQUARE = ops.Unary("sqrt"), ops.Unary("square")
# How many ops deep a sum of squares may be.
_MAX_DEPTH = 6
# A sum of up to 2 ** MAX_EXPONENT squares below 1 is in range. For a longer one the scale is 2 ** this times larger.
_HEADROOM = 4
_LRN_SCALE = 2.0**-6
# The least that LRN's bias is scaled down to, and the most that its alpha may exceed it.
_LEAST_LRN_BIAS, _MAX_LRN_RATIO = 2.0**-10, 16


class _Term(NamedTuple):
    """A tensor that is squared, and the reduction that its square then goes through."""

    x: Value
    reduction: ops.Reduce | None = None


def _squared(y: Value) -> Value | None:
    """What `y` is the square of. An epsilon is the square of its root."""
    match y:
        case Value(op=ops.Unary("square"), inputs=[x]):
            return x
        case Value(op=ops.Binary("mul"), inputs=[x, other]) if other is x:
            return x
        case Value(op=ops.Binary("pow"), inputs=[x, exponent]) if exponent.rank == 0 and number(exponent) == 2:
            return x
        case Value(op=ops.Binary("sqdiff"), inputs=[a, b]):
            return a - b
        case Const() if y.array.size == 1 and 0 <= y.items[0] <= 1:
            return _SQRT(y)
    return None


def _weighted(y: Value) -> Value | None:
    """What `y` is a positive multiple of, as for Bessel's correction."""
    match y:
        case (
            Value(op=ops.Binary("mul" | "div"), inputs=[x, Const() as c])
            | Value(op=ops.Binary("mul"), inputs=[Const() as c, x])
        ):
            return x if c.array.size == 1 and 0 < c.items[0] < math.inf else None
    return None


def _terms(total: Value, depth: int = _MAX_DEPTH) -> list[_Term] | None:
    """None unless `total` is made of squares by sums, means and positive factors."""
    if (x := _squared(total)) is not None:
        return [_Term(x)]
    if depth == 0:
        return None
    if (inner := _weighted(total)) is not None:
        return _terms(inner, depth - 1)
    if total.op == ops.Binary("add"):
        first, second = (_terms(x, depth - 1) for x in total.inputs)
        return first + second if first and second else None
    if isinstance(total.op, ops.Reduce) and total.op.kind in ("sum", "mean"):
        terms = _terms(total.inputs[0], depth - 1)
        ranks = {term.x.rank for term in terms or () if not isinstance(term.x, Const)}
        if terms and ranks == {total.inputs[0].rank} and not any(term.reduction for term in terms):
            return [_Term(term.x, total.op) for term in terms]
    return None


def _with_terms(total: Value, change: Callable[[Value], Value]) -> Value:
    """A sum of squares with `change` applied to each tensor that is squared. Its reductions keep their axes."""
    if (x := _squared(total)) is not None:
        return _SQUARE(change(x))
    op, inner = total.op, _weighted(total)
    assert op
    if isinstance(op, ops.Reduce):
        op = replace(op, keepdims=True)
    return op(*(_with_terms(x, change) if inner in (None, x) else x for x in total.inputs))


def _is_scale(x: Value) -> bool:
    """Whether `x` is 2 to some power, which is positive."""
    return x.op == ops.Binary("pow") and number(x.inputs[0]) == 2


def _rescalable_terms(total: Value) -> list[_Term] | None:
    """The terms, if all but the epsilons go through one reduction or all through none."""
    terms = _terms(total) or []
    if any(term.x.op == ops.Binary("div") and _is_scale(term.x.inputs[1]) for term in terms):
        return None
    reductions = {term.reduction for term in terms if not isinstance(term.x, Const)}
    return terms if len(reductions) == 1 else None


def _scale(tensors: list[Value], least: float, reduction: ops.Reduce | None) -> Value:
    """The power of two just above the largest magnitude among the elements that are summed together."""
    largest = functools.reduce(ops.Binary("max"), map(ops.Unary("abs"), tensors))
    headroom = 0
    if reduction:
        count = product(largest.shape[axis] for axis in reduction.axes)
        if reduction.kind == "sum" and (count is None or count > 2**MAX_EXPONENT):
            headroom = _HEADROOM
        largest = ops.Reduce("max", reduction.axes, keepdims=True)(largest)
    largest = ops.Clip(max(least, 2.0**-MAX_EXPONENT), 2.0 ** (MAX_EXPONENT - headroom))(largest)
    exponent = ops.Unary("ceil")(ops.Unary("log")(largest) * math.log2(math.e))
    return ops.Binary("pow")(2.0, exponent + float(headroom) if headroom else exponent)


def rescaled_root(y: Value) -> Value | None:
    """sqrt(sum(x²) + e) = s * sqrt(sum((x / s)²) + (sqrt(e) / s)²) for any s > 0. A power of two rounds nothing."""
    if y.op != _SQRT:
        return None
    (total,) = y.inputs
    if isinstance(total.op, ops.Clip) and total.op.low >= 0 and total.op.high == math.inf:
        floor, (total,) = math.sqrt(total.op.low), total.inputs
        return ops.Clip(floor)(_SQRT(total)) if _rescalable_terms(total) else None
    if (terms := _rescalable_terms(total)) is None:
        return None
    tensors = [term for term in terms if not isinstance(term.x, Const)]
    root_of_epsilon = max((term.x.items[0] for term in terms if isinstance(term.x, Const)), default=0.0)
    reduction = tensors[0].reduction
    scale = _scale([term.x for term in tensors], root_of_epsilon, reduction)
    root = _SQRT(_with_terms(total, lambda x: x / scale)) * scale
    if 0 < root_of_epsilon < SMALLEST and total.op == ops.Binary("add") and any(map(number, total.inputs)):
        root = ops.Clip(root_of_epsilon)(root)  # even the root of this epsilon would vanish
    if reduction and not reduction.keepdims:
        root = root.squeeze(*reduction.axes)
    return root if root.shape == y.shape else None


def plain_root(y: Value) -> Value | None:
    match y:
        case Value(op=ops.Binary("mul"), inputs=[Value(op=ops.Unary("sqrt"), inputs=[total]), scale]) if _is_scale(
            scale
        ):
            terms = _terms(total)
            if terms and all(_is_divided(term, scale) for term in terms):
                root = _SQRT(_with_terms(total, lambda x: x.inputs[0]))
                return root if root.shape == y.shape else None
    return None


def _is_divided(term: _Term, scale: Value) -> bool:
    """Whether a term is divided by `scale`, and `scale` is the same for all the elements that are summed together."""
    if term.x.op != ops.Binary("div") or term.x.inputs[1] is not scale:
        return False
    if term.reduction is None:
        return True
    aligned = term.reduction.keepdims and scale.rank == term.x.rank
    return aligned and all(scale.shape[axis] == 1 for axis in term.reduction.axes)


def rescaled_lrn(y: Value) -> Value | None:
    """LRN(x; alpha, bias) = LRN(s * x; t * alpha / s², t * bias) * t ** beta / s, for any positive s and t."""
    if not isinstance(op := y.op, ops.LRN) or not 0 < op.alpha <= _MAX_LRN_RATIO * op.bias or not 0 < op.beta <= 1:
        return None
    (x,) = y.inputs
    if x.op == ops.Binary("mul") and power_of_two(x.inputs[1]) == _LRN_SCALE:
        return None
    shrink = min(1.0, max(_LRN_SCALE**2 / op.alpha, _LEAST_LRN_BIAS / op.bias))
    scaled = replace(op, alpha=op.alpha * shrink / _LRN_SCALE**2, bias=op.bias * shrink)
    return scaled(x * _LRN_SCALE) * (shrink**op.beta / _LRN_SCALE)


def plain_lrn(y: Value) -> Value | None:
    match y:
        case Value(
            op=ops.Binary("mul"),
            inputs=[
                Value(op=ops.LRN() as op, inputs=[Value(op=ops.Binary("mul"), inputs=[x, scale])]),
                Const() as after,
            ],
        ) if power_of_two(scale) == _LRN_SCALE and after.rank == 0 and 0 < op.beta <= 1:
            shrink = max(after.items[0] * _LRN_SCALE, 0) ** (1 / op.beta) if after.items[0] <= 1 / _LRN_SCALE else 0
            if shrink > 0:
                return replace(op, alpha=op.alpha * _LRN_SCALE**2 / shrink, bias=op.bias / shrink)(x)
    return None
