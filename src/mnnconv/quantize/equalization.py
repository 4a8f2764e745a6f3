"""Equalisation: a file has one scale for a whole tensor, so channels with a small range are scaled up to fill it.

Weights have a scale for each output channel, so a layer can give its channels any gain for free. A depthwise reader can
undo a gain for free too; any other pays with less even weights, so there the two sides meet half way. Where one side is
a float op, as in a transformer, a multiplication stands in for it, but only if a few channels dwarf the rest.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mnnconv.ir import F32, Graph, Node, Value, constant, named, ops, replay
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.layer_inputs import groups_of
from mnnconv.quantize.placement import Placement, Readers, is_layer, place, readers_of
from mnnconv.schema.rules import is_number

# Room for other data to reach further in a channel than the samples did.
_HEADROOM = 2.0
_MAX_GAIN = 64.0
# What the median channel must have room for, to be worth a multiplication before a layer, and after one.
_LEAST_BEFORE, _LEAST_AFTER = 3.0, 6.0


@dataclass
class Gains:
    """Vectors over the channels."""

    #: A layer's result is scaled; its input comes scaled.
    given: dict[Node, np.ndarray] = field(default_factory=dict)
    taken: dict[Node, np.ndarray] = field(default_factory=dict)
    #: The layers whose input is scaled by a multiplication, and those whose gain is undone by one.
    before: set[Node] = field(default_factory=set)
    after: set[Node] = field(default_factory=set)


def equalize(graph: Graph, runner: Runner, floats: Collection[Node]) -> Graph:
    """The same function, except that a ReLU6 now ends a small channel at twice what it was seen to reach."""
    return with_gains(graph, _choose(graph, place(graph, floats), runner))


def with_gains(graph: Graph, gains: Gains) -> Graph:
    mapping: dict[Value, Value] = {}
    scaled: dict[Value, Value] = {}
    for node in graph.nodes:
        if node not in gains.given and node not in gains.taken:
            replay([node], mapping)
            continue
        x = mapping.get(node.inputs[0], node.inputs[0])
        with named(node.name):
            if node in gains.before:
                x = scaled.setdefault(x, _times(node, x, gains.taken[node]))
            y = node.op(x, *_parameters(node, gains.taken.get(node), gains.given.get(node)))
            mapping[node.output] = y = _times(node, y, 1 / gains.given[node]) if node in gains.after else y
        if node not in gains.given or node in gains.after:
            y.name = node.output.name
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})


def _choose(graph: Graph, placement: Placement, runner: Runner) -> Gains:
    readers, layers = readers_of(graph), [node for node in placement.results if is_layer(node)]
    read_in_int8 = {placement.source(x) for node in placement.results for x in node.inputs}
    makers = [node for node in layers if placement.results[node] is node.output and _lets_gain_through(node)]
    links = {node: found for node in makers if (found := layers_after(node.output, channel_axis(node), readers))}
    exits = [node for node in makers if node not in links and node.output not in read_in_int8]
    linked = {reader for found in links.values() for reader in found}
    entries: dict[tuple[Value, int], list[Node]] = {}
    for node in layers:
        if node.inputs[0] in placement.entries and node not in linked:
            entries.setdefault((node.inputs[0], channel_axis(node)), []).append(node)
    linear = {node: (_linear(node), channel_axis(node)) for node in (*links, *exits)}
    ends = _channel_ends(graph, [*linear.values(), *entries], runner)
    gains = Gains()
    for node, found in links.items():
        room = _room(_reach(node, ends[linear[node]]))
        gains.given[node] = room if all(map(_is_depthwise, found)) else np.sqrt(room)
        gains.taken |= dict.fromkeys(found, gains.given[node])
    for node in exits:
        if (room := _outlier_room(_reach(node, ends[linear[node]]))).max() >= _LEAST_AFTER:
            gains.given[node] = room
            gains.after.add(node)
    for key, found in entries.items():
        alone = sum(x is key[0] for x, _ in entries) == 1
        if alone and (room := _outlier_room(ends[key].max(0))).max() >= _LEAST_BEFORE:
            gains.taken |= dict.fromkeys(found, np.sqrt(room))
            gains.before.update(found)
    return gains


def channel_axis(layer: Node) -> int:
    return layer.output.rank - 1 if isinstance(layer.op, ops.Dense) else 1


def _is_depthwise(layer: Node) -> bool:
    return isinstance(layer.op, ops.Conv) and layer.inputs[1].shape[1] == 1


def _lets_gain_through(layer: Node) -> bool:
    assert isinstance(layer.op, ops.Conv | ops.Dense)
    return layer.op.act is None or layer.op.act.low == 0


def _linear(layer: Node) -> Value:
    assert isinstance(layer.op, ops.Conv | ops.Dense)
    return replace(layer.op, act=None)(*layer.inputs) if layer.op.act else layer.output


def layers_after(y: Value, axis: int, readers: Readers) -> list[Node] | None:
    """The layers that read `y`'s channels, if nothing else does but ops f with f(g x) = g f(x) in each channel."""
    layers = []
    for reader in readers[y]:
        if reader is None or reader.inputs[0] is not y:
            return None
        if is_layer(reader) and channel_axis(reader) == axis and len(readers[reader.inputs[1]]) == 1:
            layers.append(reader)
        elif _is_homogeneous(reader, axis) and (found := layers_after(reader.output, axis, readers)):
            layers += found
        else:
            return None
    return layers


def _is_homogeneous(node: Node, axis: int) -> bool:
    match node.op:
        case ops.Pad(axes=axes):
            return axis not in axes and is_number(node.inputs[2], 0)
        case ops.Reduce(kind="mean" | "max", axes=axes):
            return min(axes) > axis
        case ops.Pool():
            return axis == 1
    return isinstance(node.op, ops.LeakyRelu | ops.PRelu) or node.op == ops.RELU


def _channel_ends(
    graph: Graph, tensors: Sequence[tuple[Value, int]], runner: Runner
) -> Mapping[tuple[Value, int], np.ndarray]:
    """For each tensor and its channel axis, how far each channel reaches below zero, and above."""

    def summarize(_number: int, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [_ends(array, axis) for (_, axis), array in zip(tensors, arrays, strict=True)]

    seen: dict[tuple[Value, int], np.ndarray] = {}
    for found in runner.summaries(graph, [x for x, _ in tensors], summarize, "Measuring channels") if tensors else ():
        for key, ends in zip(tensors, found, strict=True):
            seen[key] = np.maximum(seen.get(key, ends), ends)
    return seen


def _ends(array: np.ndarray, axis: int) -> np.ndarray:
    others = tuple(other for other in range(array.ndim) if other != axis)
    return np.stack([-array.min(others, initial=0), array.max(others, initial=0)])


def _reach(layer: Node, ends: np.ndarray) -> np.ndarray:
    """How large each channel of a layer's result may get, from its ends before the activation.

    A detector of something rare can be silent on every sample, and yet answer strongly to other data. Its spread tells
    it from a truly small channel; without that, equalising costs ResNet-18 4 dB.
    """
    below, above = ends
    if act := getattr(layer.op, "act", None):
        return np.minimum(np.maximum(above, (above + below) / 2), min(above.max(), act.high))
    return np.maximum(below, above)


def _room(reach: np.ndarray) -> np.ndarray:
    """The gain that brings each channel near the largest. One that was always 0 tells nothing, and gets none."""
    if not 0 < reach.max() < np.inf:
        return np.ones(len(reach), F32)
    share = reach / reach.max()
    return np.divide(1, _HEADROOM * share, out=np.ones_like(share), where=share > 1e-6).clip(1, _MAX_GAIN)


def _outlier_room(reach: np.ndarray) -> np.ndarray:
    """No channel gains more than the median one."""
    return _room(np.maximum(reach, np.median(reach)))


def _times(layer: Node, x: Value, gain: np.ndarray) -> Value:
    return x * gain if isinstance(layer.op, ops.Dense) else ops.ChannelAffine(1)(x, gain, np.zeros_like(gain))


def _parameters(layer: Node, taken: np.ndarray | None, given: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    w, bias = (np.asarray(constant(x)) for x in layer.inputs[1:])
    groups = groups_of(layer)
    if taken is not None:
        w = (w.reshape(groups, len(w) // groups, w.shape[1], -1) / taken.reshape(groups, 1, -1, 1)).reshape(w.shape)
    if given is not None:
        w, bias = w * given.reshape(-1, *[1] * (w.ndim - 1)), bias * given
    return w, bias
