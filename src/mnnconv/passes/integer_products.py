"""Keeping the sums of MatMulInteger and ConvInteger within float16's range.

They arrive as `int(round(product))`, a float product of bytes. The sum of 768 such terms can reach 5e7, and the scale
that follows it is near 1e-5, so float16 holds neither. Here one operand is divided by a power of two and the scale is
multiplied by it, which changes nothing in float32.
"""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, I8, I32, U8, Const, Node, Value, named, ops
from mnnconv.passes.driver import rule
from mnnconv.passes.operands import RESHAPES, is_zero, uniform, with_constant

_MOVES = (*RESHAPES, ops.Transpose)
_PRODUCTS = (ops.Conv, ops.Dense, ops.MatMul)
# A term is at most 255², and a sum is brought below this.
_LARGEST_TERM, _LARGEST_SUM = 255**2, 2**15
# The least normal number of float16 is 2 to the minus this.
_MAX_SHIFT = 14


@rule(ops.Cast)
def keep_sums_in_float(node: Node) -> Value | None:
    """float(int(round(product)) + c) == (product / 2^k + c / 2^k) * 2^k"""
    (integers,) = node.inputs
    if node.op != ops.Cast(F32) or integers.dtype != I32:
        return None
    biased = with_constant(integers) if integers.op == ops.Binary("add") else None
    sums, bias = biased or (integers, None)
    if (shifted := _shifted_sums(sums)) is None:
        return None
    small, shift = shifted
    if bias is not None:
        small += np.ldexp(bias.astype(F32), -shift)
    return small * 2.0**shift


@rule(ops.Binary)
def move_shift_into_scale(node: Node) -> Value | None:
    """(sums * 2^k) * scale == sums * (scale * 2^k), for a scale that is computed at run time."""
    if node.op != ops.Binary("mul"):
        return None
    for large, scale in (node.inputs, node.inputs[::-1]):
        if large.op != node.op or scale.fixed or (factor := uniform(large.inputs[1])) is None:
            continue
        small = large.inputs[0]
        sums = small.inputs[0] if small.op == ops.Binary("add") and small.inputs[1].fixed else small
        product = _unmoved(sums)[0]
        of_bytes = isinstance(product.op, _PRODUCTS) and _holds_bytes(product.inputs[0])
        if of_bytes and small.shape == large.shape and math.frexp(factor)[0] == 0.5:
            return small * _times(scale, factor)
    return None


@rule(ops.Cast)
def split_integer_sums(node: Node) -> Value | None:
    """Sums that are needed as integers are cast in two parts: their multiples of 2^k, and the rest."""
    if (shifted := _shifted_sums(node.output)) is None:
        return None
    small, shift = shifted
    multiples = small.astype(I32)
    rest = ops.Unary("round")((small - multiples.astype(F32)) * 2.0**shift)
    return ops.Binary("shl")(multiples, shift) + rest.astype(I32)


def _shifted_sums(integers: Value) -> tuple[Value, int] | None:
    """(product / 2^k, k), if `integers` is a rounded product of bytes."""
    if integers.op != ops.Cast(I32) or integers.inputs[0].op != ops.Unary("round"):
        return None
    product, moves = _unmoved(integers.inputs[0].inputs[0])
    if product.node is None or not isinstance(product.op, _PRODUCTS) or getattr(product.op, "act", None):
        return None
    a, b, *bias = product.inputs
    if not (_holds_bytes(a) and _holds_bytes(b) and all(map(is_zero, bias))):
        return None
    terms = _count_terms(product.op, b)
    shift = min(math.ceil(math.log2(terms * _LARGEST_TERM / _LARGEST_SUM)), _MAX_SHIFT) if terms else _MAX_SHIFT
    with named(product.node.name):
        small = product.op(a, _times(b, 2.0**-shift), *bias)
    for move in moves:
        small = move.op(small, *move.inputs[1:])
    return small, shift


def _count_terms(op: ops.Conv | ops.Dense | ops.MatMul, b: Value) -> int | None:
    if isinstance(op, ops.MatMul):
        return b.shape[-1 if op.transpose_b else -2]
    return math.prod(n or 0 for n in b.shape[1:])


def _unmoved(x: Value) -> tuple[Value, list[Node]]:
    """The tensor that `x` only reshapes or transposes, and those nodes in order."""
    moves: list[Node] = []
    while x.node and isinstance(x.op, _MOVES):
        moves.insert(0, x.node)
        x = x.inputs[0]
    return x, moves


def _holds_bytes(x: Value) -> bool:
    """Whether `x` holds bytes, or their differences from a zero point, as floats."""
    x = _unmoved(x)[0]
    match x.op, x.inputs:
        case ops.Dequantize(), [q, scale, _]:
            return q.dtype in (I8, U8) and uniform(scale) == 1
        case ops.Cast(), [q]:
            return q.dtype in (I8, U8)
        case ops.Binary("sub"), operands:
            return all(map(_holds_bytes, operands))
    return isinstance(x, Const) and bool(((x.array == np.rint(x.array)) & (np.abs(x.array) <= 255)).all())


def _times(x: Value, factor: float) -> Value:
    """`x * factor`, with the factor in a constant scale where there is one, and ahead of a product of two scales."""
    match x.op, x.inputs:
        case ops.Dequantize() as dequantize, [q, scale, zero] if x.fixed:
            return dequantize(q, scale * factor, zero)
        case ops.Binary("mul"), [a, b]:
            return (a * factor) * b if a.fixed else a * (b * factor)
    return x * factor


RULES = (keep_sums_in_float, move_shift_into_scale)
