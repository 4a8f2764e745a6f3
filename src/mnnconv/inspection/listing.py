"""A graph as a list of layers, each with its parameters, FLOPs and memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mnnconv.errors import UsageError
from mnnconv.ir import Const, Dims, Graph, Node, ShapeError, Type, Value, ancestors, op_name, ops, specialize
from mnnconv.ir.packed import Nibbles
from mnnconv.runtime.backend import flops


@dataclass(frozen=True)
class LayerSummary:
    """`flops` and `bytes` are None where a size is unknown. A shared weight counts for its first reader."""

    name: str
    op: str
    shape: Dims
    dtype: str
    parameters: int = 0
    flops: int | None = 0
    #: The size of its results.
    bytes: int | None = 0
    #: The name of its first result, if that has one.
    tensor: str = ""
    #: The positions of the layers that it reads.
    sources: tuple[int, ...] = ()

    @property
    def is_end(self) -> bool:
        return self.op in ("Input", "Output")


def at_shapes(graph: Graph, shapes: Mapping[str, Dims]) -> Graph:
    """`graph` specialised for these input shapes, with its shape arithmetic folded."""
    try:
        return specialize(graph, [Type(x.dtype, shapes.get(x.name, x.shape)) for x in graph.inputs])
    except ShapeError as error:
        raise UsageError(f"the model cannot run at these shapes: {error}") from None


def layers(graph: Graph) -> list[LayerSummary]:
    """The ops of subgraphs too, each once however often it runs. Inputs and outputs are layers as well.

    Rounding to 8 bits and back is no layer: it is the `dtype` of the layer before it.
    """
    listing = _Listing()
    for x in graph.inputs:
        listing.append(
            LayerSummary(x.name, "Input", x.shape, x.dtype.name, bytes=size_in_bytes([x]), tensor=x.name), [x]
        )
    listing.extend(graph)
    for name, y in graph.outputs.items():
        listing.append(LayerSummary(name, "Output", y.shape, y.dtype.name, sources=listing.sources([y])), [])
    return listing.layers


class _Listing:
    def __init__(self) -> None:
        self.layers: list[LayerSummary] = []
        self._producers: dict[Value, int] = {}
        self._counted: set[Value] = set()

    def append(self, layer: LayerSummary, results: Sequence[Value]) -> None:
        self._producers.update(dict.fromkeys(results, len(self.layers)))
        self.layers.append(layer)

    def sources(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self._producers[x] for x in values if x in self._producers))

    def extend(self, graph: Graph) -> None:
        restored = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Dequantize)}
        rounded = {q.inputs[0]: q for q in restored if isinstance(q.op, ops.Quantize)}
        for node in graph.nodes:
            if node.output.fixed:
                continue
            if _is_rounding(node, restored) or _is_implied(node):
                self._producers.update((node.output, producer) for producer in self.sources(node.inputs[:1]))
                continue
            position = len(self.layers)
            self.append(self._layer(node, [rounded.get(y, y) for y in node.outputs]), node.outputs)
            for subgraph in node.op.subgraphs:
                self._producers.update(dict.fromkeys(subgraph.inputs, position))
                self.extend(subgraph)

    def _layer(self, node: Node, stored: Sequence[Value]) -> LayerSummary:
        weights = set(_weights(node)) - self._counted
        self._counted |= weights
        static = all(x.type.static for x in (*node.inputs, *node.outputs)) and not node.op.subgraphs
        return LayerSummary(
            node.name,
            op_name(node),
            stored[0].shape,
            stored[0].dtype.name,
            parameters=sum(x.type.size or 0 for x in weights),
            flops=flops(node) if static else None,
            bytes=size_in_bytes(stored),
            tensor=node.output.name,
            sources=self.sources(node.inputs),
        )


def _is_rounding(node: Node, restored: set[Value]) -> bool:
    integers = node.inputs[0] if isinstance(node.op, ops.Dequantize) else node.output
    return integers in restored and isinstance(integers.op, ops.Quantize)


def _is_implied(node: Node) -> bool:
    """Stock holds int64 and bool as int32, so the reader adds casts that are not in the file."""
    return isinstance(node.op, ops.Cast) and not node.name


def _weights(layer: Node) -> Iterator[Value]:
    """The constants that count as parameters: not shapes, indices, settings or quantization scales."""
    for node in layer, *ancestors([x for x in layer.inputs if x.fixed]):
        packed_table = isinstance(node.op, ops.Gather) and node.inputs[0].dtype.itemsize == 1
        if packed_table or isinstance(node.op, ops.Dequantize | ops.Quantize):
            yield from (x for x in node.inputs[:1] if isinstance(x, Const) or isinstance(x.op, Nibbles))
        elif not isinstance(node.op, ops.Resize | ops.Pad | ops.Range):
            yield from (x for x in node.inputs if isinstance(x, Const) and x.dtype.kind == "f")


def size_in_bytes(values: Sequence[Value]) -> int | None:
    if not all(x.type.static for x in values):
        return None
    return sum((x.type.size or 0) * x.dtype.itemsize for x in values)


def is_sized(listed: Sequence[LayerSummary]) -> bool:
    """Whether every size of the inputs is known."""
    return not any(layer.op == "Input" and None in layer.shape for layer in listed)


def peak_bytes(listed: Sequence[LayerSummary]) -> int:
    """Peak activation memory if the layers run in order and none works in place. A dynamic size counts as 0."""
    last_reader = {source: position for position, layer in enumerate(listed) for source in layer.sources}
    alive = peak = 0
    for position, layer in enumerate(listed):
        alive += layer.bytes or 0
        peak = max(peak, alive)
        alive -= sum(listed[source].bytes or 0 for source in layer.sources if last_reader[source] == position)
    return peak
