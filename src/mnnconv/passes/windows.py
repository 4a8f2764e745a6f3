"""Rules that fold padding and space-to-batch into the window of a convolution or a pooling."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mnnconv.ir import Const, Node, Value, build, named, ops
from mnnconv.passes.driver import rule
from mnnconv.passes.offsets import constant_difference


@rule(ops.Conv, ops.Pool)
def fold_pad(node: Node) -> Value | None:
    op, (x, *weights) = node.op, node.inputs
    found = _constant_pad(x)
    if found is None or not isinstance(op, ops.Conv | ops.Pool):
        return None
    source, widths, fill = found
    kernel = op.window if isinstance(op, ops.Pool) else weights[0].type.sizes[2:]
    own = _explicit_pads(op, x, kernel)
    if own is None or widths[:2].any():
        return None
    pads = _pairs(own + widths[2:])
    if isinstance(op, ops.Conv):
        return replace(op, pads=pads)(source, *weights) if fill == 0 else None
    # In ceil mode the output size depends on which cells are padding. A window of padding alone has no maximum.
    if op.ceil or set(op.dilations) != {1} or any(max(pair) >= k for pair, k in zip(pads, kernel, strict=True)):
        return None
    if op.kind == "max":
        return replace(op, pads=pads)(source) if fill <= _lowest(source) else None
    if fill == 0 and (op.count_pads or not own.any()):
        return replace(op, pads=pads, count_pads=True)(source)
    return None


def _pairs(pads: np.ndarray) -> ops.Pairs:
    return tuple((before, after) for before, after in pads.tolist())


def _constant_pad(y: Value) -> tuple[Value, np.ndarray, float] | None:
    """(x, widths [rank, 2], fill) where `y` is `x` padded. The pad may be ahead of a transpose or an unsqueeze."""
    move = y.op if isinstance(y.op, ops.Transpose | ops.Unsqueeze) else None
    match y.inputs[0] if move else y:
        case Value(op=ops.Pad(axes, "constant"), inputs=[x, Const(amounts), Const(fill)]):
            widths = np.zeros((x.rank, 2), int)
            widths[list(axes)] = amounts
            if isinstance(move, ops.Transpose):
                widths = widths[list(move.perm)]
            elif move:
                widths = np.insert(widths, [axis - i for i, axis in enumerate(sorted(move.axes))], 0, axis=0)
            return move(x) if move else x, widths, float(fill)
    return None


def _explicit_pads(op: ops.Windowed, x: Value, kernel: tuple[int, ...]) -> np.ndarray | None:
    """None if SAME padding depends on a dynamic size, which it does only along an axis with a stride."""
    spatial = x.shape[2:]
    if isinstance(op.pads, str) and any(n is None and s > 1 for n, s in zip(spatial, op.strides, strict=True)):
        return None
    return np.array(op.explicit_pads([n or 1 for n in spatial], kernel))


def _lowest(x: Value) -> float:
    """A bound below the elements of `x`."""
    clip = x.op.act if isinstance(x.op, ops.Conv | ops.ConvTranspose) else x.op
    return min(clip.low, clip.high) if isinstance(clip, ops.Clip) else -math.inf


@rule(ops.BatchToSpace)
def fold_space_to_batch(node: Node) -> Value | None:
    """A plain convolution between space-to-batch and batch-to-space is a dilated one.

    The pads round the size up to a multiple of the block and the crops take that off again, so only their
    difference is left. Where that is known only at run time, the pad and the crop stay around the convolution.
    """
    y, crops = node.inputs
    after: list[Node] = []
    while y.node and y.uses == 1 and _acts_per_channel(y):
        after.append(y.node)
        y = y.inputs[0]
    match node.op, y:
        case ops.BatchToSpace(block), Value(
            op=ops.Conv() as conv,
            inputs=[Value(op=ops.SpaceToBatch(other), inputs=[x, pads]), w, bias],
            node=Node(name=name),
        ) if block == other and set(conv.strides) == set(conv.dilations) == {1}:
            own = _explicit_pads(conv, y.inputs[0], w.type.sizes[2:])
            if own is None or own.any():
                return None
            with named(name):
                y = _dilated(replace(conv, dilations=block, pads=_pairs(own)), x, w, bias, pads, crops)
            for each in reversed(after):
                with named(each.name):
                    y = each.op(y, *each.inputs[1:])
            return y
    return None


def _acts_per_channel(y: Value) -> bool:
    match y.op, y.inputs:
        case (ops.Pointwise() | ops.PerChannel(1), _):
            return True
        case ops.Binary(), [x, Const(c)]:
            channels = c.shape[1 - y.rank] if c.ndim >= y.rank - 1 else 1
            return x.shape == y.shape and c.size == channels
    return False


def _dilated(conv: ops.Conv, x: Value, w: Value, bias: Value, pads: Value, crops: Value) -> Value:
    net = constant_difference(pads, crops)
    if net is not None and net.min() >= 0:
        return replace(conv, pads=_pairs(net))(x, w, bias)
    axes = tuple(range(2, x.rank))
    y = conv(ops.Pad(axes)(x, pads, 0.0), w, bias)
    ends = build.vector(*y.dims()[2:]) - build.take(crops, 1, axis=1)
    return ops.Slice(axes, (1,) * len(axes))(y, build.take(crops, 0, axis=1), ends)
