"""The quantized graph: Quantize and Dequantize around float ops, and integer weights."""

from __future__ import annotations

from collections.abc import Mapping

from mnnconv.ir import Graph, Node, Value, as_value, named, replay
from mnnconv.quantize.placement import Placement, is_layer
from mnnconv.quantize.reconstruction import Fitted
from mnnconv.schema.int8.grid import Grid


def build(graph: Graph, placement: Placement, grids: Mapping[Value, Grid], layers: Mapping[Node, Fitted]) -> Graph:
    """Only the tensors in `grids` are rounded, and only the nodes in `layers` get integer weights."""
    mapping: dict[Value, Value] = {}
    entered: dict[Value, Value] = {}
    weights: dict[Value, Value] = {}
    results = set(placement.results.values())

    def operand(node: Node, x: Value) -> Value:
        """An int8 op reads the very output of a Dequantize."""
        grid = (
            grids.get(placement.source(x)) if node in placement.results and x not in results and not x.fixed else None
        )
        if grid and x not in entered:
            entered[x] = (grid.whole if x in placement.held else grid).rounded(mapping.get(x, x))
        return entered[x] if grid else mapping.get(x, x)

    for node in graph.nodes:
        with named(node.name):
            if node in placement.results or node in layers:
                inputs = [operand(node, x) for x in node.inputs]
                if fitted := layers.get(node):
                    w = node.inputs[position := int(is_layer(node))]
                    inputs[position] = weights.setdefault(w, fitted.weights.value(w.type.sizes))
                    inputs[2:] = inputs[2:] if fitted.bias is None else [as_value(fitted.bias)]
                mapping[node.output] = node.op(*inputs)
                mapping[node.output].name = node.output.name
            else:
                replay([node], mapping)
            for y in node.outputs:
                if y in results and y in grids:
                    mapping[y] = grids[y].rounded(mapping.get(y, y))
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})
