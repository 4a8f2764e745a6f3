"""Rules that recognise attention in a graph whose sizes are known.

They run when a model is planned, and never on a graph that will be written.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mnnconv.ir import F32, Const, Node, Value, named, ops
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES, is_zero, varying_axes, with_constant

# Added to a score, anything this low gives the key a weight of exactly zero.
MASKED = -1e30


@rule(ops.MatMul)
def find_attention(node: Node) -> Value | None:
    """softmax(q @ k * scale + mask) @ v"""
    assert isinstance(node.op, ops.MatMul)
    weights, v = node.inputs
    if node.op.transpose_a or weights.uses > 1 or node.output.shape[:-1] != weights.shape[:-1]:
        return None
    unguarded = _without_nan_guard(weights)
    softmax = unguarded or weights
    if softmax.op != ops.Softmax(softmax.rank - 1) or not softmax.type.static:
        return None
    for scores, masks in _scores_and_mask(softmax.inputs[0]):
        product, scale = _without_factors(scores)
        if isinstance(product.op, ops.MatMul) and product.uses == 1 and product.type == softmax.type:
            assert product.node is not None
            q, k = product.inputs
            if any(isinstance(x.op, ops.Dequantize) and x.fixed for x in (k, v)):  # products with int8 weights
                return None
            with named(product.node.name):
                q = _swapped(q) if product.op.transpose_a else q
                k = k if product.op.transpose_b else _swapped(k)
                v = _swapped(v) if node.op.transpose_b else v
                return ops.Attention(scale, zero_nans=unguarded is not None)(q, k, v, *masks)
    return None


@rule(ops.MatMul)
def find_window_attention(node: Node) -> Value | None:
    """Attention whose scores are reshaped to take a mask for each window, as in Swin's shifted layers.

    It becomes attention over the axes of that shape, with the sum of the constant masks.
    """
    weights, v = node.inputs
    if node.op != ops.MatMul() or weights.op != ops.Softmax(weights.rank - 1) or weights.uses > 1:
        return None
    scores, masked = weights.inputs[0], _without_reshape(weights.inputs[0])
    if masked is scores or not (found := _without_constant(masked)):
        return None
    inner, mask = _without_reshape(found[0]), found[1]
    biased, bias = _without_constant(inner) or (inner, np.zeros((), F32))
    product, scale = _without_factors(biased)
    if not (isinstance(product.op, ops.MatMul) and product.uses == 1 and product.type == scores.type):
        return None
    (q, q_factor), (k, k_factor) = map(_without_factors, product.inputs)
    shared = bias.ndim - min(varying_axes(bias, bias.ndim), default=bias.ndim)
    if product.op.transpose_a or any(x.shape[:-2] != scores.shape[:-2] for x in (q, k, v)):
        return None
    kept = max(shared, 2)  # the last axes, which the reshape must leave alone
    if masked.shape[-kept:] != scores.shape[-kept:] or not scores.type.static:
        return None
    assert product.node is not None
    with named(product.node.name):
        k = k if product.op.transpose_b else _swapped(k)
        q, k, v = (x.reshape(*masked.type.sizes[:-2], *x.type.sizes[-2:]) for x in (q, k, v))
        both = mask + bias.reshape(bias.shape[bias.ndim - shared :])
        return ops.Attention(scale * q_factor * k_factor)(q, k, v, both).reshape(*node.output.type.sizes)


def _without_reshape(y: Value) -> Value:
    return y.inputs[0] if isinstance(y.op, RESHAPES) and y.uses == 1 else y


def _without_constant(y: Value) -> tuple[Value, np.ndarray] | None:
    """(x, c) where `y` is x + c and has the shape of x, if it has one reader."""
    found = with_constant(y) if y.op == ops.Binary("add") and y.uses == 1 else None
    return found if found and found[0].type == y.type else None


def _without_nan_guard(y: Value) -> Value | None:
    """The weights in where(isnan(weights), 0, weights), if nothing else reads them."""
    match y.op, y.inputs:
        case ops.Select(), [test, Const() as zero, kept] if is_zero(zero) and _is_nan_test(test, kept):
            if test.uses == 1 and kept.uses == 3 and kept.type == y.type:
                return kept
    return None


def _is_nan_test(test: Value, x: Value) -> bool:
    """x != x, or not x >= x, which is how a file holds that."""
    if test.op == ops.Unary("not"):
        return test.inputs[0].op == ops.Binary("ge") and test.inputs[0].inputs == (x, x)
    return test.op == ops.Binary("ne") and test.inputs == (x, x)


def _scores_and_mask(x: Value) -> list[tuple[Value, list[Value]]]:
    """The ways to read the input of a softmax as scores and an optional mask."""
    if x.uses > 1:
        return []
    if x.op != ops.Binary("add"):
        return [(x, [])]
    a, b = x.inputs
    return [(a, [b]), (b, [a])]


def _without_factors(y: Value) -> tuple[Value, float]:
    """(x, factor) where `y` is x * factor, through products and quotients that nothing else reads."""
    factor = 1.0
    while y.uses == 1 and (found := _scaled(y)):
        y, factor = found[0], factor * found[1]
    return y, factor


def _scaled(y: Value) -> tuple[Value, float] | None:
    match y.op, y.inputs:
        case (ops.Binary("mul"), [Const(number), x] | [x, Const(number)]) if _is_moderate(number) and x.type == y.type:
            return x, number.item()
        case ops.Binary("div"), [x, Const(number)] if _is_moderate(number) and x.type == y.type:
            return x, 1 / number.item()
    return None


def _is_moderate(number: np.ndarray) -> bool:
    """Whether this is one factor that can be applied earlier or later with no risk of overflow."""
    return number.size == 1 and 1e-6 <= abs(number.item()) <= 1e6


def _swapped(x: Value) -> Value:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


@rule(ops.Attention)
def fold_attention_scales(node: Node) -> Value | None:
    """PyTorch exports the square root of the scale as a factor of both the queries and the keys."""
    assert isinstance(node.op, ops.Attention)
    (q, q_factor), (k, k_factor) = map(_without_factors, node.inputs[:2])
    if isinstance(k.op, ops.Transpose) and k.uses == 1:
        inner, inner_factor = _without_factors(k.inputs[0])
        if inner is not k.inputs[0]:
            k, k_factor = k.op(inner), k_factor * inner_factor
    if (q, k) == node.inputs[:2]:
        return None
    return replace(node.op, scale=node.op.scale * q_factor * k_factor)(q, k, *node.inputs[2:])


@rule(ops.Attention)
def find_grouped_heads(node: Node) -> Value | None:
    """Keys and values whose heads are repeated for a group of queries are read where they lie."""
    assert isinstance(node.op, ops.Attention)
    q, k, v, *masks = node.inputs
    keys, values = _unrepeated(k), _unrepeated(v)
    if node.op.group > 1 or not keys or not values or keys.shape[-3] != values.shape[-3]:
        return None
    if q.rank < 3 or not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        return None
    return replace(node.op, group=k.type.sizes[-3] // keys.type.sizes[-3])(q, keys, values, *masks)


def _unrepeated(y: Value) -> Value | None:
    """x [...,H,K,D], where `y` is x broadcast to [...,H,G,K,D] and reshaped to [...,H*G,K,D]."""
    if not isinstance(y.op, RESHAPES) or not isinstance(y.inputs[0].op, ops.Broadcast | ops.Tile):
        return None
    repeated = y.inputs[0]
    source = repeated.inputs[0]
    if y.rank < 3 or source.rank != y.rank + 1 or not repeated.type.static or not y.type.size:
        return None
    *batch, heads, group, keys, width = repeated.type.sizes
    if source.shape != (*batch, heads, 1, keys, width) or y.shape != (*batch, heads * group, keys, width):
        return None
    return source.squeeze(-3)


@rule(ops.Attention)
def find_causal_mask(node: Node) -> Value | None:
    assert isinstance(node.op, ops.Attention)
    match node.inputs:
        case [q, k, v, Const(mask)] if mask.ndim >= 2 and mask.shape[-2:] == (q.shape[-2], k.shape[-2]):
            queries, keys = mask.shape[-2:]
            if queries <= keys and np.where(node.op.visible(queries, keys), mask == 0, mask <= MASKED).all():
                return replace(node.op, causal=True)(q, k, v)
    return None


RULES = (find_attention, find_window_attention, fold_attention_scales, find_grouped_heads, find_causal_mask)
