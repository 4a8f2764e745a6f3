"""Rules that recognise rotary embedding in a graph whose sizes are known. They run only when a model is planned.

It turns pairs of features: each of the first half with its like in the second, or, interleaved, neighbours.
"""

from __future__ import annotations

from typing import NamedTuple

from mnnconv.ir import F32, Node, Value, build, ops
from mnnconv.ir.types import with_dim
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES


class _Members(NamedTuple):
    """The first and the second features of all pairs."""

    first: Value
    second: Value
    interleaved: bool


@rule(ops.Binary)
def find_rotary(node: Node) -> Value | None:
    """x * cos + joined(-second, first) * sin"""
    y = node.output
    if y.dtype != F32 or not y.rank or not y.type.static:
        return None
    for straight, turned in _products(y, "add"):
        for rotated, sin in (turned, turned[::-1]):
            members = _members_of(rotated.inputs[0] if isinstance(rotated.op, RESHAPES) else rotated)
            if not members or members.first.op != ops.Unary("neg") or rotated.type != y.type or rotated.uses > 1:
                continue
            x = _source(_Members(members.second, members.first.inputs[0], members.interleaved))
            if x and x in straight and x.type == y.type and 2 * members.second.type.sizes[-1] == x.shape[-1]:
                return ops.Rotary(members.interleaved)(x, _other(straight, x), sin)
    return None


@rule(ops.Concat)
def find_rotary_by_members(node: Node) -> Value | None:
    """joined(first * cos - second * sin, first * sin + second * cos), with one angle for each pair."""
    y = node.output
    if y.dtype != F32 or not (results := _members_of(y)) or results.first.uses > 1 or results.second.uses > 1:
        return None
    sums = [list(map(set, terms)) for terms in _products(results.second, "add")]
    for left, right in _products(results.first, "sub")[:1]:
        for (a, cos), (b, sin) in [(p, q) for p in (left, left[::-1]) for q in (right, right[::-1])]:
            if [{a, sin}, {b, cos}] not in sums or not a.type == results.first.type == results.second.type:
                continue
            half = a.type.sizes[-1]
            x = _source(_Members(a, b, results.interleaved))
            if x and cos.type.static and sin.type.static and cos.shape[-1:] == sin.shape[-1:] == (half,):
                angles = (_doubled(table, results.interleaved) for table in (cos, sin))
                rotated = ops.Rotary(results.interleaved)(x.slice(-1, 0, 2 * half), *angles)
                return rotated.reshape(*y.type.sizes)
    return None


def _products(y: Value, kind: ops.BinaryKind) -> list[tuple[tuple[Value, ...], tuple[Value, ...]]]:
    """The factors of both terms, in their order and then reversed, if `y` is such a sum of two products."""
    if y.op != ops.Binary(kind) or not all(term.op == ops.Binary("mul") and term.uses == 1 for term in y.inputs):
        return []
    left, right = (term.inputs for term in y.inputs)
    return [(left, right), (right, left)]


def _other(factors: tuple[Value, ...], x: Value) -> Value:
    return factors[1] if factors[0] is x else factors[0]


def _members_of(y: Value) -> _Members | None:
    """The two tensors that `y` joins along their last axis, or stacks just before or after that."""
    if not isinstance(y.op, ops.Concat) or len(y.inputs) != 2 or not y.type.static or not y.type.size:
        return None
    (first, second), axis = y.inputs, y.op.axis
    if first.shape != second.shape or axis < y.rank - 2:
        return None
    if not isinstance(first.op, RESHAPES) or not isinstance(second.op, RESHAPES):
        return _Members(first, second, False) if axis == y.rank - 1 else None
    unstacked = with_dim(first.shape, axis)
    if y.rank > 1 and first.inputs[0].shape == second.inputs[0].shape == unstacked:
        return _Members(first.inputs[0], second.inputs[0], axis == y.rank - 1)
    return None


def _source(members: _Members) -> Value | None:
    """The tensor whose leading features the members are slices of."""
    first, second, interleaved = members
    if not isinstance(first.op, ops.Slice) or first.type != second.type or not first.inputs[0].type.static:
        return None
    x, (start, step) = first.inputs[0], (1, 2) if interleaved else (first.type.sizes[-1], 1)
    return x if _is_section(first, x, 0, step) and _is_section(second, x, start, step) else None


def _is_section(y: Value, x: Value, start: int, step: int) -> bool:
    """Whether `y` is x[..., start::step], or a beginning of that."""
    if not isinstance(y.op, ops.Slice) or y.inputs[0] is not x or y.shape[:-1] != x.shape[:-1]:
        return False
    cuts = dict(zip(y.op.axes, zip(y.inputs[1].items, y.op.steps, strict=True), strict=True))
    last = cuts.pop(x.rank - 1, None)
    return last in ((start, step), (start - x.type.sizes[-1], step)) and all(cut[1] == 1 for cut in cuts.values())


def _doubled(angles: Value, interleaved: bool) -> Value:
    """The angle of each pair for both of its features."""
    if not interleaved:
        return build.concat([angles, angles], -1)
    *leading, half = angles.type.sizes
    return build.stack([angles, angles], angles.rank).reshape(*leading, 2 * half)


RULES = (find_rotary, find_rotary_by_members)
