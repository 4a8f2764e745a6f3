"""Drops the channels that training has zeroed, which leaves the outputs as they are.

A channel can go if each layer that reads it gives it no weight, or finds it constant and can add that to its bias.
A filter of zeros makes a constant channel, whatever bias, norm and activation follow it.
"""

from __future__ import annotations

import logging

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Value, ops
from mnnconv.passes.channels.groups import find_groups
from mnnconv.passes.channels.removal import Parameters, parameters_of, remove
from mnnconv.passes.channels.tracing import LAYERS, Channels, is_grouped, size_along, weight_axes

log = logging.getLogger(__name__)


def drop_zeroed_channels(graph: Graph, multiple: int = 1) -> Graph:
    """A count of channels that is a `multiple` stays one."""
    if not any(map(_has_zeroed, graph.nodes)):
        return graph
    channels = Channels(graph)
    levels = _levels(channels)
    seen = {layer: levels[channels.tracks[layer.inputs[0]].slots] for layer in channels.readers()}
    needed = np.zeros(channels.unit_count, bool)
    for layer, level in seen.items():
        foldable = np.isfinite(level) if _sees_no_border(layer) else level == 0
        unread = _zeroed(parameters_of(layer)[0], weight_axes(layer)[1])
        needed[channels.units(layer.inputs[0])[~foldable & ~unread]] = True
    removed = np.zeros_like(needed)
    for group in find_groups(channels):
        idle = group.units[~needed[group.units]]
        removed[idle[: max((n for n in group.removable(multiple) if n <= len(idle)), default=0)]] = True
    if not removed.any():
        return graph
    log.info("Dropping %d zeroed channels", sum(removed[channels.units(x.output)].sum() for x in channels.layers))
    lost = {layer: np.where(removed[channels.units(layer.inputs[0])], np.nan_to_num(seen[layer]), 0) for layer in seen}
    return remove(channels, removed, {layer: _folded(layer, level) for layer, level in lost.items() if level.any()})


def _has_zeroed(node: Node) -> bool:
    if not isinstance(node.op, LAYERS) or not isinstance(w := node.inputs[1], Const) or not w.array.size:
        return False
    return any(_zeroed(w.array, axis).any() for axis in (0, 1))


def _zeroed(w: np.ndarray, axis: int) -> np.ndarray:
    """Which slices along axis 0 or 1 are all zeros. Only those that start with a zero are read."""
    slices = w.swapaxes(0, axis)
    zeroed = slices.T[(0,) * (w.ndim - 1)] == 0
    zeroed[zeroed] = ~slices[zeroed].any(tuple(range(1, w.ndim)))
    return zeroed


def _sees_no_border(layer: Node) -> bool:
    """Whether a constant input adds the same to the result everywhere."""
    if not isinstance(layer.op, ops.Conv):
        return isinstance(layer.op, ops.Dense)
    if isinstance(layer.op.pads, str):
        return all(n == 1 for n in layer.inputs[1].shape[2:])
    return not np.any(layer.op.pads)


def _folded(layer: Node, level: np.ndarray) -> Parameters:
    """The layer's parameters, with a bias that makes up for inputs at these levels."""
    w, bias = parameters_of(layer)
    taps = w.reshape(*w.shape[:2], -1).sum(2, float)
    return w, (bias + taps @ level).astype(F32)


def _levels(channels: Channels) -> np.ndarray:
    """The constant that each slot holds everywhere, or NaN."""
    levels = np.full(channels.slot_count, np.nan, F32)
    done = 0
    for y, track in channels.tracks.items():
        if y.node and track.slots.max() > done:  # else the op only moves slots that are known
            done = track.slots.max()
            operands = [_operand_level(x, y, channels, levels) for x in y.inputs]
            levels[track.slots] = _result_level(y.node, operands, len(track.slots))
    levels[np.isinf(levels)] = np.nan
    return levels


def _operand_level(x: Value, y: Value, channels: Channels, levels: np.ndarray) -> np.ndarray:
    """That of each channel of `y` in one of its operands, or one for all."""
    axis, track = channels.tracks[y].axis, channels.tracks.get(x)
    if track and (not y.op or not y.op.elementwise or track.axis - x.rank == axis - y.rank):
        return levels[track.slots]
    if isinstance(x, Const) and x.dtype == F32:
        by_channel = (
            y.op.axis == axis if isinstance(y.op, ops.PerChannel) else size_along(x, axis, y.rank) == x.array.size
        )
        if by_channel or x.array.size == 1:
            return x.array.ravel()
    return np.full(1, np.nan, F32)


def _result_level(node: Node, operands: list[np.ndarray], count: int) -> np.ndarray | float:
    op, x = node.op, operands[0]
    match op:
        case ops.Conv() | ops.ConvTranspose() | ops.Dense():
            w, bias = parameters_of(node)
            if not is_grouped(node):
                silent = _zeroed(w, weight_axes(node)[0])
            else:
                groups = vars(op)["groups"]
                silent = _zeroed(w.reshape(groups, -1), 0) | (x == 0).reshape(groups, -1).all(1)
                silent = silent.repeat(count // groups)
            return np.where(silent, op.act.eval(bias) if op.act else bias, np.nan)
        case ops.Binary("mul") if node.output.dtype == F32:
            return np.where((x == 0) | (operands[1] == 0), 0, op.compute(operands)[0])
        case ops.ChannelAffine():
            return np.where(operands[1] == 0, 0, x * operands[1]) + operands[2]
        case ops.PRelu():
            return np.where(x < 0, x * operands[1], x)
        case _ if op.elementwise and all(v.dtype == F32 for v in (*node.inputs, node.output)):
            return np.where(np.isnan(np.broadcast_arrays(*operands)).any(0), np.nan, op.compute(operands)[0])
        case ops.Pool(count_pads=False) | ops.Resize() | ops.Reduce("mean" | "max" | "min"):
            return x
        case ops.Pool() | ops.Reduce("sum"):
            return np.where(x == 0, 0, np.nan)
        case ops.Pad():
            return x if op.mode != "constant" else np.where(x == operands[2], x, np.nan)
    return np.nan
