"""The ops that only move the elements of an int8 tensor."""

from __future__ import annotations

from mnnconv.ir import Const, Node, ops
from mnnconv.schema.rules import is_number

REARRANGING = (ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Transpose)


def moves(node: Node) -> bool:
    """Whether each result is one of the inputs' elements or zero, in a way that stock gets right in int8.

    Pooling is left out: stock's int8 average rounds down, and on x86 its maximum compares unsigned bytes as signed.
    So is resizing, which takes int8 channels in packs of 8 where AVX-512 has 16.
    """
    match node.op:
        case ops.Pad(mode="constant"):
            return isinstance(node.inputs[1], Const) and is_number(node.inputs[2], 0)
        case ops.Slice(steps=steps):
            return min(steps) > 0
    return isinstance(node.op, (*REARRANGING, ops.Concat))
