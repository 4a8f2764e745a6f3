"""Rules that remove arithmetic which does nothing, and put the rest in a canonical form."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, Const, Node, Value, ops, sizes
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import uniform, with_constant

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
_POWERS: dict[float | None, ops.UnaryKind] = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
_UNARY_PAIRS: dict[tuple[str, str], ops.UnaryKind | None] = {
    ("neg", "neg"): None,
    ("not", "not"): None,
    ("reciprocal", "sqrt"): "rsqrt",
    ("square", "abs"): "square",
}


def _with_number(y: Value) -> tuple[Value, float] | None:
    """(x, number) where `y` is `x` combined with one number, and has the shape of `x`."""
    if (found := with_constant(y)) and found[0].shape == y.shape and (number := uniform(Const(found[1]))) is not None:
        return found[0], number
    return None


@rule(ops.Binary)
def simplify_with_number(node: Node) -> Value | None:
    y = node.output
    match node.op, _with_number(y):
        case ops.Binary(kind), (x, number) if _NEUTRAL.get(kind) == number:
            return x
        case ops.Binary("pow"), (x, number) if y.dtype == F32 and number in _POWERS:
            return ops.Unary(_POWERS[number])(x)
        case ops.Binary("max"), (x, number) if y.dtype == F32:
            return ops.Clip(low=number)(x)
        case ops.Binary("min"), (x, number) if y.dtype == F32:
            return ops.Clip(high=number)(x)
    match node.op, node.inputs:
        case ops.Binary("div"), [one, x] if y.dtype == F32 and uniform(one) == 1 and x.shape == y.shape:
            return ops.Unary("reciprocal")(x)
    return None


@rule(ops.Binary)
def cancel_factors(node: Node) -> Value | None:
    """(x * a) / a == x. Other factors are not merged: the rounding would differ, and a floor after them may too."""
    if node.op != ops.Binary("mul") and node.op != ops.Binary("div"):
        return None
    outer = _with_number(node.output)
    if not outer or outer[0].op != ops.Binary("mul") or outer[0].dtype != F32 or outer[0].uses > 1:
        return None
    if not (inner := _with_number(outer[0])) or not outer[1]:
        return None
    factor = inner[1] * outer[1] if node.op == ops.Binary("mul") else inner[1] / outer[1]
    return inner[0] if math.isclose(factor, 1, rel_tol=2e-7) else None


@rule(ops.Unary)
def merge_unary(node: Node) -> Value | None:
    match node.output:
        case Value(op=ops.Unary(outer), inputs=[Value(op=ops.Unary(inner), inputs=[x])]):
            if (outer, inner) in _UNARY_PAIRS:
                kind = _UNARY_PAIRS[outer, inner]
                return ops.Unary(kind)(x) if kind else x
    return None


def clip_of_clip(first: ops.Clip | None, second: ops.Clip) -> ops.Clip:
    """The one clip that does both."""
    if first is None:
        return second
    low, high = second.eval(first.eval(np.array([-np.inf, np.inf], F32))).tolist()
    return ops.Clip(low, high)


@rule(ops.Clip)
def merge_clips(node: Node) -> Value | None:
    match node.output:
        case Value(op=ops.Clip() as second, inputs=[Value(op=ops.Clip() as first, inputs=[x], uses=1)]):
            return clip_of_clip(first, second)(x)
    return None


@rule(ops.Select)
def fold_constant_select(node: Node) -> Value | None:
    condition, a, b = node.inputs
    always = uniform(condition)
    if always is None and a is not b:
        return None
    chosen = a if always else b
    return chosen if sizes.dims(chosen) == sizes.dims(node.output) else None


@rule(ops.Binary)
def drop_implied_broadcast(node: Node) -> Value | None:
    """An operand need not be expanded to a shape that the other operand gives the result anyway."""
    for i, x in enumerate(node.inputs):
        if isinstance(x.op, ops.Broadcast):
            operands = [*node.inputs[:i], x.inputs[0], *node.inputs[i + 1 :]]
            if tuple(sizes.broadcast(*map(sizes.dims, operands))) == sizes.dims(node.output):
                return node.op(*operands)
    return None


@rule(ops.ChannelAffine)
def drop_identity_affine(node: Node) -> Value | None:
    x, scale, bias = node.inputs
    return x if uniform(scale) == 1 and uniform(bias) == 0 and x.shape == node.output.shape else None


@rule(ops.PRelu)
def share_slope(node: Node) -> Value | None:
    x, slopes = node.inputs
    slope = uniform(slopes)
    return None if slope is None else ops.LeakyRelu(slope)(x)


@rule(ops.Pool)
def simplify_pool(node: Node) -> Value | None:
    """A window of one cell at every position does nothing, and one over the whole image is a reduction."""
    match node.op, node.inputs:
        case ops.Pool(pads=pads) as pool, [x] if set(pool.dilations) == {1}:
            if set(pool.window) == set(pool.strides) == {1} and (isinstance(pads, str) or not np.any(pads)):
                return x
            if pool.window == x.shape[2:] and not np.any(pool.explicit_pads(pool.window, pool.window)):
                return ops.Reduce("max" if pool.kind == "max" else "mean", tuple(range(2, x.rank)), True)(x)
    return None


@rule(ops.Concat)
def merge_concats(node: Node) -> Value | None:
    def inner(x: Value) -> bool:
        # The bound keeps a long chain of joins from taking quadratic time.
        return x.op == node.op and x.uses == 1 and len(x.inputs) < 64

    if not any(map(inner, node.inputs)):
        return None
    return node.op(*(part for x in node.inputs for part in (x.inputs if inner(x) else [x])))


RULES = (
    simplify_with_number,
    cancel_factors,
    drop_implied_broadcast,
    merge_unary,
    merge_clips,
    fold_constant_select,
    drop_identity_affine,
    share_slope,
    simplify_pool,
    merge_concats,
)
