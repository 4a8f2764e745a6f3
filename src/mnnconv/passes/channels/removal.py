"""Takes units out of a graph: out of the weights, of other constants, and of the shapes that count them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mnnconv.ir import Const, Graph, Node, Op, Value, build, named, ops, replay
from mnnconv.passes.channels.tracing import LAYERS, Channels, is_grouped, size_along, sliced_span, weight_axes

#: The weights and the bias of a layer.
Parameters = tuple[np.ndarray, np.ndarray]


def parameters_of(layer: Node) -> Parameters:
    _, w, bias = layer.inputs
    assert isinstance(w, Const)
    assert isinstance(bias, Const)
    return w.array, bias.array


def remove(channels: Channels, removed: np.ndarray, changed: Mapping[Node, Parameters]) -> Graph:
    """The graph without the units that the mask `removed` marks. `changed` has new parameters, at their full size.

    A tensor that loses channels loses its name too, as it is no longer the source's.
    """
    masks = {x: ~removed[channels.units(x)] for x in channels.tracks}
    kept = {x: mask for x, mask in masks.items() if not mask.all()}
    mapping: dict[Value, Value] = {}
    for node in channels.graph.nodes:
        if node not in changed and not any(x in kept for x in (*node.inputs, *node.outputs)):
            replay([node], mapping)
            continue
        inputs = [mapping.get(x, x) for x in node.inputs]
        with named(node.name):
            if isinstance(node.op, LAYERS):
                y = _smaller_layer(node, inputs[0], changed.get(node) or parameters_of(node), kept)
            elif isinstance(node.op, ops.Shape):  # arithmetic on sizes goes on as before
                y = _with_sizes(node.op(*inputs), node.inputs[0], {channels.tracks[node.inputs[0]].axis: None})
            else:
                y = _smaller(node, inputs, channels, kept)
        if node.output not in kept:
            y.name = y.name or node.output.name
        mapping[node.output] = y
    graph = channels.graph
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})


def _smaller_layer(layer: Node, x: Value, parameters: Parameters, kept: Mapping[Value, np.ndarray]) -> Value:
    (w, bias), op = parameters, layer.op
    inputs, outputs = kept.get(layer.inputs[0]), kept.get(layer.output)
    if inputs is not None and is_grouped(layer):
        assert isinstance(op, ops.Conv | ops.ConvTranspose)
        groups = inputs.reshape(op.groups, -1)[:, 0]
        return replace(op, groups=int(groups.sum()))(x, w[groups.repeat(len(w) // op.groups)], bias[outputs])
    for mask, axis in zip((outputs, inputs), weight_axes(layer), strict=True):
        w = w if mask is None else w.compress(mask, axis)
    return op(x, w, bias if outputs is None else bias[outputs])


def _smaller(node: Node, inputs: list[Value], channels: Channels, kept: Mapping[Value, np.ndarray]) -> Value:
    op: Op = node.op
    x, y = node.inputs[0], node.output
    axis = channels.tracks[y].axis
    mask = kept.get(y, np.ones(y.dim(axis), bool))
    match op:
        case ops.Reshape() | ops.Broadcast():
            sizes: dict[int, int | None] = {axis: int(mask.sum())}
            source = channels.tracks[x].axis
            if isinstance(op, ops.Reshape) and source < y.rank and y.shape[source]:  # a 0 there would copy the new size
                sizes.setdefault(source, None)
            inputs[1] = _with_sizes(inputs[1], y, sizes)
        case ops.Slice(axes) if axis in axes:
            span = sliced_span(node, axis)
            assert span
            for position, bound in (1, span.start), (2, span.stop):
                bounds = list(inputs[position].items)
                bounds[axes.index(axis)] = int(kept[x][:bound].sum())
                inputs[position] = Const(bounds)
        case ops.GroupNorm(groups):
            op = replace(op, groups=int(mask.reshape(groups, -1)[:, 0].sum()))
        case ops.PerChannel() if op.axis == axis:
            inputs[1:] = [_cut(vector, mask, 0, 1) for vector in inputs[1:]]
        case ops.Concat(joined) if joined == axis:
            pass
        case _ if op.elementwise or isinstance(op, ops.MatMul | ops.Concat):
            inputs = [_cut(operand, mask, axis, y.rank) for operand in inputs]
    return op(*inputs)


def _cut(operand: Value, mask: np.ndarray, axis: int, rank: int) -> Value:
    """A constant that varies along an axis of the result loses the same places."""
    if not isinstance(operand, Const) or size_along(operand, axis, rank) == 1:
        return operand
    return Const(operand.array.compress(mask, axis - rank))


def _with_sizes(shape: Value, x: Value, sizes: Mapping[int, int | None]) -> Value:
    """A shape whose last entries are those of `x`, with `sizes` for some of its axes. None is the size in `x`."""
    count = len(shape.items)
    entries = {axis - x.rank + count: size or x.dim(axis) for axis, size in sizes.items()}
    return build.vector(*(entries.get(i) or shape.slice(0, i, i + 1) for i in range(count)))
