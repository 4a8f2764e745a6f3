"""The views that attention and rotary embedding work on."""

from __future__ import annotations

from typing import NamedTuple

from mnnconv.ir import Node, ops
from mnnconv.runtime.planning.layout import ViewTable
from mnnconv.runtime.planning.view import View


class Heads(NamedTuple):
    """The operands of `ops.Attention`. Their leading axes broadcast to those of `y`, and no key or value is repeated.

    With grouped heads, the axis of the heads is split into that of the keys' heads and that of a group's members.
    """

    q: View
    k: View
    v: View
    mask: View | None
    y: View

    @staticmethod
    def of(b: ViewTable, node: Node, y: View) -> Heads:
        assert isinstance(node.op, ops.Attention)
        q, k, v, *masks = (b[x] for x in node.inputs)
        group = node.op.group
        if group > 1:
            q, y, *masks = (_split_heads(x, group) for x in (q, y, *masks))
            k, v = k.unsqueeze(k.rank - 2), v.unsqueeze(v.rank - 2)
        return Heads(q, k, v, masks[0] if masks else None, y)


def _split_heads(x: View, group: int) -> View:
    if x.rank < 3:
        return x
    heads = x.shape[-3]
    return x.unsqueeze(x.rank - 2) if heads == 1 else x.split(-3, heads // group, group)


def queries_outside_heads(rank: int) -> tuple[int, ...] | None:
    """The order in memory that makes the usual transpose and reshape after attention free."""
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 3 else None


def halves(x: View, shape: tuple[int, ...], interleaved: bool = False) -> list[View]:
    """The two halves of the last axis of `x`, once it is broadcast to `shape`; or its even and its odd elements."""
    x, half = x.broadcast(shape), shape[-1] // 2
    return [x.section(-1, first, half, 2) for first in (0, 1)] if interleaved else x.sections(-1, [half] * 2)
