"""Cross-layer equalisation: channels with a small range are scaled up, and the next layer's weights down to match.

A file has one scale for a whole activation tensor, so its small channels get few levels. Weights have a scale for each
output channel, so a layer can give its channels any gain for free. A depthwise reader can undo it for free too; any
other reader pays with less even weights, so there the two sides meet half way.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from mnnconv.ir import F32, Graph, Node, Value, constant, named, ops, replay
from mnnconv.quantize.placement import is_layer, place, readers_of
from mnnconv.quantize.running import Runner
from mnnconv.schema.rules import is_number

# Room for other data to reach further in a channel than the samples did.
_HEADROOM = 2.0
_MAX_GAIN = 16.0


def equalize(graph: Graph, runner: Runner, floats: Collection[Node]) -> Graph:
    """The same function, except that a ReLU6 now ends a small channel at twice what it was seen to reach."""
    readers = readers_of(graph)
    links = {
        node.output: found
        for node in place(graph, floats).results
        if is_layer(node) and _lets_gain_through(node) and (found := _layers_after(node.output, _axis(node), readers))
    }
    if not links:
        return graph
    extremes = _channel_extremes(graph, [y.node for y in links if y.node], runner)
    gains = {y: _gains(*extremes[y], all(map(_is_depthwise, after))) for y, after in links.items()}
    losses = {reader: gains[y] for y, after in links.items() for reader in after}
    mapping: dict[Value, Value] = {}
    for node in graph.nodes:
        if node in losses or (is_layer(node) and node.output in gains):
            x = node.inputs[0]
            with named(node.name):
                mapping[node.output] = node.op(
                    mapping.get(x, x), *_scaled(node, losses.get(node), gains.get(node.output))
                )
        else:
            replay([node], mapping)
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})


def _axis(layer: Node) -> int:
    return layer.output.rank - 1 if isinstance(layer.op, ops.Dense) else 1


def _is_depthwise(layer: Node) -> bool:
    return isinstance(layer.op, ops.Conv) and layer.inputs[1].shape[1] == 1


def _lets_gain_through(layer: Node) -> bool:
    assert isinstance(layer.op, ops.Conv | ops.Dense)
    return layer.op.act is None or layer.op.act.low == 0


def _layers_after(y: Value, axis: int, readers: Mapping[Value, list[Node | None]]) -> list[Node] | None:
    """The layers that read `y`'s channels, if nothing else does but ops f with f(g x) = g f(x) in each channel."""
    layers = []
    for reader in readers[y]:
        if reader is None or reader.inputs[0] is not y:
            return None
        if is_layer(reader) and _axis(reader) == axis and len(readers[reader.inputs[1]]) == 1:
            layers.append(reader)
        elif _is_homogeneous(reader, axis) and (found := _layers_after(reader.output, axis, readers)):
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


def _channel_extremes(graph: Graph, layers: list[Node], runner: Runner) -> dict[Value, np.ndarray]:
    """For each layer's result, how far each channel may reach below zero, and above.

    A detector of something rare can be silent on every sample, and yet answer strongly to other data. It is told from a
    truly small channel by its spread before the activation.
    """
    linear = [replace(layer.op, act=None)(*layer.inputs) for layer in layers]  # type: ignore[call-arg]
    seen: dict[Node, np.ndarray] = {}
    for arrays in runner.stream(graph, linear, "Measuring channels"):
        for layer, array in zip(layers, arrays, strict=True):
            others = tuple(axis for axis in range(array.ndim) if axis != _axis(layer))
            ends = np.stack([-array.min(others, initial=0), array.max(others, initial=0)])
            seen[layer] = np.maximum(seen.get(layer, ends), ends)
    reach = {}
    for layer, (below, above) in seen.items():
        if act := getattr(layer.op, "act", None):
            top = min(above.max(), act.high)
            below, above = np.zeros_like(below), np.minimum(np.maximum(above, (above + below) / 2), top)
        reach[layer.output] = np.stack([below, above])
    return reach


def _gains(below: np.ndarray, above: np.ndarray, free: bool) -> np.ndarray:
    """The largest gains that widen neither side of the tensor's range. A channel that was always 0 tells nothing."""
    share = np.maximum(below / (below.max() or 1), above / (above.max() or 1))
    if not np.isfinite(share).all():
        return np.ones(len(share), F32)
    room = np.divide(1, _HEADROOM * share, out=np.ones_like(share), where=share > 1e-6).clip(1, _MAX_GAIN)
    return room if free else np.sqrt(room)


def _scaled(layer: Node, loss: np.ndarray | None, gain: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    w, bias = (np.asarray(constant(x)) for x in layer.inputs[1:])
    groups = layer.op.groups if isinstance(layer.op, ops.Conv) else 1
    if loss is not None:
        w = (w.reshape(groups, len(w) // groups, w.shape[1], -1) / loss.reshape(groups, 1, -1, 1)).reshape(w.shape)
    if gain is not None:
        w, bias = w * gain.reshape(-1, *[1] * (w.ndim - 1)), bias * gain
    return w, bias
