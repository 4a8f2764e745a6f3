"""Parallel linear branches as one convolution, as in RepVGG, MobileOne and FastViT.

conv(x, w) * s + conv(x, v) + x * t == conv(x, w * s + v + t * identity)

This runs when a model is loaded, and never on a graph that will be written: the summed weights quantize badly.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Value, named, ops, rewrite

_SIGNS = {"add": 1, "sub": -1}


@dataclass(frozen=True)
class _Branch:
    """conv(x, weights) * scale + shift, where the scale and the shift are per channel. There may be no `conv`."""

    x: Value
    conv: Node | None = None
    scale: np.ndarray | float = 1
    shift: np.ndarray | float = 0

    @property
    def taps(self) -> int:
        return int(np.prod(self.conv.inputs[1].type.sizes[2:])) if self.conv else 0


def merge_branches(graph: Graph) -> Graph:
    convolves = any(isinstance(node.op, ops.Conv) for node in graph.all_nodes())
    return rewrite(graph, _merged, ops.Binary) if convolves else graph


def _merged(node: Node) -> Value | None:
    if not isinstance(node.op, ops.Binary) or node.op.kind not in _SIGNS:
        return None
    left, right = node.inputs
    plain_residual = any(_is_conv(y) and y.inputs[0] is x for y, x in ((left, right), (right, left)))  # it is free
    if plain_residual or left.shape != right.shape:
        return None
    sign = _SIGNS[node.op.kind]
    for first in _readings(left):
        for second in _readings(right):
            if first.x is second.x and (first.conv or second.conv):
                signed = replace(second, scale=second.scale * sign, shift=second.shift * sign)
                return _sum(*sorted((first, signed), key=lambda branch: -branch.taps))
    return None


def _is_conv(y: Value) -> bool:
    match y.op, y.inputs:
        case ops.Conv(act=None, pads=pads), [_, Const(), Const()]:
            return y.uses == 1 and not isinstance(pads, str)
    return False


def _readings(y: Value) -> list[_Branch]:
    """The ways to take `y` for a branch."""
    branches = [_Branch(y)]
    match y.op, y.inputs:
        case ops.ChannelAffine(1), [x, Const(scale), Const(shift)] if y.uses == 1:
            branches.append(_Branch(x, None, scale, shift))
    last = branches[-1]
    if _is_conv(last.x):
        branches.append(replace(last, x=last.x.inputs[0], conv=last.x.node))
    return branches


def _sum(main: _Branch, other: _Branch) -> Value | None:
    """None unless the window of `main` holds that of `other`."""
    assert main.conv is not None
    op = main.conv.op
    assert isinstance(op, ops.Conv)
    weights, bias = _parameters(main, main.conv.inputs[1].type.sizes)
    other_weights, other_bias = _parameters(other, weights.shape)
    ones = (1,) * len(op.strides)
    other_op = other.conv.op if other.conv else replace(op, strides=ones, pads=((0, 0),) * len(ones))
    assert isinstance(other_op, ops.Conv)
    cells = _cells(op, weights.shape[2:], other_op, other_weights.shape[2:])
    if cells is None or (op.groups, op.strides) != (other_op.groups, other_op.strides):
        return None
    weights[:, :, *cells] += other_weights
    with named(main.conv.name):
        return op(main.x, Const(weights), Const(bias + other_bias))


def _parameters(branch: _Branch, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """New weights and a bias for the whole branch. Without a convolution, it is grouped like weights of `shape`."""
    outputs, per_group, *window = shape
    if branch.conv:
        weights, bias = (x.array for x in branch.conv.inputs[1:] if isinstance(x, Const))
    else:
        identity = np.eye(per_group, dtype=F32)[np.arange(outputs) % per_group]
        weights, bias = identity.reshape(outputs, per_group, *[1] * len(window)), np.zeros(outputs, F32)
    scale = np.asarray(branch.scale, F32).reshape(-1, *[1] * (weights.ndim - 1))
    return weights * scale, bias * branch.scale + branch.shift


def _cells(op: ops.Conv, window: tuple[int, ...], other: ops.Conv, other_window: tuple[int, ...]) -> list[slice] | None:
    """Where the taps of `other` lie among those of `op`, if the two slide together at any size of image."""
    cells = []
    for axis, (size, count) in enumerate(zip(window, other_window, strict=True)):
        step = op.dilations[axis]
        (before, after), (other_before, other_after) = (x.explicit_pads((), ())[axis] for x in (op, other))
        first = (before - other_before) // step
        margins = (first * step, (size - count - first) * step)
        if margins != (before - other_before, after - other_after) or min(margins) < 0:
            return None
        if count > 1 and other.dilations[axis] != step:
            return None
        cells.append(slice(first, first + count))
    return cells
