"""Equalisation for weights alone: a row has one scale, so its columns should matter about equally.

A layer's weights have a scale for each output channel, so it can give its channels any gain for free. The layers that
read them undo it, and so their columns become more even. Gains are powers of two, which round nothing.
"""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, Graph, Node, constant, ops
from mnnconv.ir.packed import fits_float16
from mnnconv.quantize.compression_data import CompressionData
from mnnconv.quantize.equalization import Gains, channel_axis, layers_after, with_gains
from mnnconv.quantize.layer_inputs import groups_of
from mnnconv.quantize.moments import balancing_scales
from mnnconv.quantize.placement import is_layer, readers_of

# The exponent that leaves the least error when each weight is rounded to the nearest.
_BALANCE = 0.25
_MAX_OCTAVES = 3
# Gains must bring the expected error down to this share, as samples tell the variances only roughly.
_WORTHWHILE = 0.7


def equalize_weights(graph: Graph, data: CompressionData) -> Graph:
    """The same function. No activation grows, so none can come to overflow float16."""
    readers = readers_of(graph)
    links: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if is_layer(node) and len(readers[node.inputs[1]]) == 1 and getattr(node.op, "act", None) in (None, ops.RELU):
            found = layers_after(node.output, channel_axis(node), readers)
            if found and all(groups_of(reader) == 1 for reader in found):
                links[node] = found
    inputs = data.layer_inputs(graph, {reader: 1 for found in links.values() for reader in found}, centred=True)
    gains = Gains()
    for node, found in links.items():
        if all(reader in inputs for reader in found) and not any(map(fits_float16, map(_weights, [node, *found]))):
            variances = [inputs[reader].variance().reshape(len(_weights(node)), -1).mean(1) for reader in found]
            if (scales := _column_scales(list(map(_weights, found)), variances)) is not None:
                gains.given[node] = scales.min() / scales
                gains.taken |= dict.fromkeys(found, gains.given[node])
    return with_gains(graph, gains) if gains.given else graph


def _column_scales(layers: list[np.ndarray], variances: list[np.ndarray]) -> np.ndarray | None:
    """Factors for the input channels of layers that read one tensor; None if they would gain little."""
    layers = [weights.reshape(*weights.shape[:2], -1) for weights in layers]
    squares = [np.einsum("oik,oik->i", weights, weights, dtype=float) / weights[:, 0].size for weights in layers]
    octaves = np.rint(np.log2(balancing_scales(np.array(variances), np.array(squares), _BALANCE)))
    if not np.ptp(octaves) > 0:
        return None
    scales = np.exp2(octaves.clip(-_MAX_OCTAVES, _MAX_OCTAVES)).astype(F32)

    def error(scales: np.ndarray) -> float:
        steps = (np.square(np.ptp(weights * scales[:, None], axis=(1, 2)), dtype=float).sum() for weights in layers)
        return float(sum(step * (variance / scales**2).sum() for step, variance in zip(steps, variances, strict=True)))

    return scales if error(scales) < _WORTHWHILE * error(np.ones_like(scales)) else None


def _weights(layer: Node) -> np.ndarray:
    return np.asarray(constant(layer.inputs[1]))
