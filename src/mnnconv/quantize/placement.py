"""Where a graph is rounded: which ops run in int8, and which tensors hold their inputs and results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Value, ops
from mnnconv.schema.int8.activations import TABULATED
from mnnconv.schema.int8.layers import may_ignore_range
from mnnconv.schema.int8.movement import REARRANGING, moves

Readers = Mapping[Value, list[Node | None]]

# Smaller lookup tables are not worth their error.
_LEAST_TABLE = 1 << 16


def readers_of(graph: Graph) -> Readers:
    """The nodes that read each value's elements, with None for being an output."""
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for x in () if isinstance(node.op, ops.Shape) else node.inputs:
            readers[x].append(node)
    for y in graph.results:
        readers[y].append(None)
    return readers


def is_layer(node: Node | None) -> bool:
    """A convolution or a dense layer whose weights a file can hold as int8."""
    if node is None or not isinstance(node.op, ops.Conv | ops.Dense):
        return False
    x, w, bias = node.inputs
    if not isinstance(w, Const) or not isinstance(bias, Const) or x.fixed or w.rank > 4:
        return False
    return bool(w.array.size and np.isfinite(w.array).all())


def is_depthwise(layer: Node) -> bool:
    return isinstance(layer.op, ops.Conv) and layer.op.groups > 1 and layer.inputs[1].shape[1] == 1


def _decodes_boxes(layer: Node) -> bool:
    """Whether a layer only takes the mean of a distribution, as YOLO does to find the sides of a box."""
    x = layer.inputs[0]
    while isinstance(x.op, REARRANGING):
        x = x.inputs[0]
    return isinstance(x.op, ops.Softmax) and layer.inputs[1].shape[0] == 1


def is_table(node: Node) -> bool:
    """A lookup of rows in a large constant, such as a vocabulary's embeddings."""
    if not isinstance(node.op, ops.Gather) or node.op.axis or not isinstance(table := node.inputs[0], Const):
        return False
    return (
        table.dtype == F32
        and table.rank == 2
        and table.array.size >= _LEAST_TABLE
        and np.isfinite(table.array).all().item()
    )


def keeps_grid(node: Node) -> bool:
    """Whether an op only picks among the elements of its first input and zero."""
    maximum = isinstance(node.op, ops.Pool) and node.op.kind == "max"
    return maximum or (moves(node) and not isinstance(node.op, ops.Concat))


@dataclass
class Placement:
    #: The ops that compute in int8, each with the tensor that is its rounded result: its own, or that of its clip.
    results: dict[Node, Value] = field(default_factory=dict)
    #: For each tensor that is on a grid, the rounded result that it is made of.
    held: dict[Value, Value] = field(default_factory=dict)
    #: Floats that are rounded for the int8 ops that read them, and for no other.
    entries: dict[Value, None] = field(default_factory=dict)
    #: Every node whose weights become int8, whether it computes in int8 or not.
    weighted: list[Node] = field(default_factory=list)

    @property
    def rounded(self) -> list[Value]:
        """The tensors that need a range."""
        return [*self.results.values(), *self.entries]

    @property
    def dynamic(self) -> list[Node]:
        """The layers whose inputs stock rounds at run time, if it is in its low-memory mode."""
        return [
            node for node in self.weighted if node not in self.results and is_layer(node) and not is_depthwise(node)
        ]

    def source(self, x: Value) -> Value:
        """The tensor whose range an int8 op's input has."""
        return self.held.get(x, x)


def place(graph: Graph, floats: Collection[Node] = (), unrounded: Collection[Node] = ()) -> Placement:
    """Everything is int8 but `floats` and `unrounded`. The layers among the latter still get int8 weights.

    So does the last layer before each output. Rounding a network's result would cost more than all the rest: close
    scores would become ties.
    """
    readers, inner = readers_of(graph), _before_layers(graph)
    placement = Placement()
    for node in graph.nodes:
        if node not in floats and (_is_learned(node) or is_table(node)):
            placement.weighted.append(node)
        allowed = node in inner and node not in floats and node not in unrounded
        if allowed and _computes_in_int8(node, placement, readers):
            y = node.output
            if len(readers[y]) == 1 and (after := readers[y][0]) and isinstance(after.op, ops.Clip):
                y = after.output
            placement.results[node] = placement.held[y] = y
            if node.inputs[0] not in placement.held:
                placement.entries[node.inputs[0]] = None
        elif node.inputs and node.inputs[0] in placement.held and keeps_grid(node):
            placement.held[node.output] = placement.held[node.inputs[0]]
    return placement


def _is_learned(node: Node) -> bool:
    return is_layer(node) and not _decodes_boxes(node)


def _computes_in_int8(node: Node, placement: Placement, readers: Readers) -> bool:
    if _is_learned(node):
        return len(readers[node.inputs[1]]) == 1  # shared weights would be stored once for each reader
    if isinstance(node.op, ops.Unary):
        x = node.inputs[0]
        follows_layer = x.node in placement.results and is_layer(x.node) and readers[x] == [node]
        return node.op in TABULATED and follows_layer and not may_ignore_range(x)
    if node.op != ops.Binary("add"):
        return False
    a, b = node.inputs
    return a in placement.held and b in placement.held and a.shape == b.shape


def _before_layers(graph: Graph) -> set[Node]:
    """The nodes from which some layer is computed, and whose result is no output."""
    feeding: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if (node in feeding or _is_learned(node)) and not isinstance(node.op, ops.Shape):
            feeding.update(x.node for x in node.inputs)
    for y in graph.results:
        while isinstance(y.op, (*REARRANGING, ops.Clip)):
            y = y.inputs[0]
        feeding.discard(y.node)
    return {node for node in feeding if node}
