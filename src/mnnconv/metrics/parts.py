"""The parts of an output, as the graph shows them: the tensors that were concatenated to make it.

Each input of a Concat gets a label. The labels then pass through the ops between the Concat and the output, as the
numbers do, so each element of the output ends with the label of its part.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import I32, Graph, Node, ShapeError, Type, Value, ancestors, constant, ops, replay

# Beyond this many parts, a Concat keeps its inputs whole.
_MAX_PARTS = 256
_MAX_RUNS_SHOWN = 3

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Part:
    """`path` holds its position in each Concat, outermost first, and so is the same for all input shapes."""

    path: tuple[int, ...] = ()
    tensor: str = ""


@dataclass(frozen=True, eq=False)
class Partition:
    """`labels` broadcasts to the tensor's shape, and holds positions in `parts`."""

    labels: np.ndarray
    parts: tuple[Part, ...]

    def fits(self, shape: tuple[int, ...]) -> bool:
        sizes = zip(self.labels.shape, shape, strict=False)
        return self.labels.ndim == len(shape) and all(own in (1, size) for own, size in sizes)

    def masks(self) -> Iterator[tuple[Part, np.ndarray]]:
        for label in np.unique(self.labels):
            yield self.parts[label], self.labels == label


class OutputParts:
    """Finds the partitions of a graph's outputs. It keeps those for the last input shapes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = _tail(graph)
        self._last: tuple[Shapes, dict[str, Partition]] | None = None

    def at(self, input_shapes: Shapes) -> dict[str, Partition]:
        """By output name, for inputs of these shapes, in the graph's order. An output of one part is left out."""
        shapes = [tuple(shape) for shape in input_shapes]
        if self._last is None or self._last[0] != shapes:
            self._last = shapes, self._find(shapes)
        return self._last[1]

    def _find(self, shapes: Shapes) -> dict[str, Partition]:
        if not any(isinstance(node.op, ops.Concat) for node in self._nodes):
            return {}
        found = _partitions(self._nodes, self._specialized(shapes))
        return {name: found[y] for name, y in self._graph.outputs.items() if y in found}

    def _specialized(self, shapes: Shapes) -> dict[Value, Value]:
        inputs = zip(self._graph.inputs, shapes, strict=True)
        mapping = {x: Value(Type(x.dtype, shape)) for x, shape in inputs if shape != x.shape}
        try:
            replay(self._graph.nodes, mapping)
        except ShapeError:  # the run itself reports that
            return {}
        return mapping


def tail_partitions(graph: Graph) -> dict[Value, Partition]:
    """Of the outputs of a graph whose input shapes are known, and of the values between them and their Concats."""
    return _partitions(_tail(graph), {})


def _tail(graph: Graph) -> list[Node]:
    return list(ancestors(graph.results, lambda x: x.node is None or not _keeps_parts(x.node)))


def _partitions(nodes: Sequence[Node], specialized: Mapping[Value, Value]) -> dict[Value, Partition]:
    """Of the results of `nodes`. `specialized` replaces values by ones whose shapes and contents are better known."""
    found: dict[Value, Partition] = {}
    for node in nodes:
        inputs = [specialized.get(x, x) for x in node.inputs]
        given = [found.get(x) for x in node.inputs]
        if isinstance(node.op, ops.Concat):
            partition = _concatenated(node, inputs, given)
        elif node.op.copies:
            partition = _rearranged(node, inputs, given[0]) if given[0] else None
        else:
            partition = _finest(given, node.output.rank)
        if partition and partition.labels.size > 1:
            found[node.output] = partition
    return found


def _keeps_parts(node: Node) -> bool:
    if node.output.fixed:
        return False
    return node.op.copies or node.op.elementwise or isinstance(node.op, ops.PerChannel | ops.Quantize | ops.Dequantize)


def _finest(given: Sequence[Partition | None], rank: int) -> Partition | None:
    """The result of an elementwise op has the parts of the operand that has the most."""
    finest = max(filter(None, given), key=lambda partition: len(partition.parts), default=None)
    if finest is None:
        return None
    new_axes = tuple(range(rank - finest.labels.ndim))
    return replace(finest, labels=np.expand_dims(finest.labels, new_axes))


def _concatenated(node: Node, inputs: Sequence[Value], given: Sequence[Partition | None]) -> Partition | None:
    assert isinstance(node.op, ops.Concat)
    axis = node.op.axis
    if any(x.shape[axis] is None for x in inputs):
        return _common_columns(given, axis)
    if sum(len(inner.parts) for inner in given if inner) > _MAX_PARTS:
        given = [None] * len(given)
    whole = Partition(np.zeros([1] * node.output.rank, I32), (Part(),))
    inners = [inner or whole for inner in given]
    other_sizes = np.max([inner.labels.shape for inner in inners], axis=0).tolist()
    blocks: list[np.ndarray] = []
    parts: list[Part] = []
    for position, (x, inner) in enumerate(zip(node.inputs, inners, strict=True)):
        shape = [*other_sizes[:axis], _known_sizes(inputs[position])[axis], *other_sizes[axis + 1 :]]
        blocks.append(np.broadcast_to(inner.labels + len(parts), shape))
        tensor = x.name or (x.node.name if x.node else "")
        parts += [Part((position, *part.path), part.tensor or tensor) for part in inner.parts]
    return Partition(_compact(np.concatenate(blocks, axis)), tuple(parts))


def _common_columns(given: Sequence[Partition | None], axis: int) -> Partition | None:
    """Lists whose lengths depend on the data, as after NMS, keep their columns if all have the same ones."""
    first = given[0]
    if first is None or first.labels.shape[axis] != 1:
        return None
    return first if all(other and np.array_equal(other.labels, first.labels) for other in given) else None


def _rearranged(node: Node, inputs: Sequence[Value], partition: Partition) -> Partition | None:
    """Runs the op on the labels. A size that depends on the data counts as 1."""
    x, *parameters = inputs
    arrays = [constant(parameter) for parameter in parameters]
    if isinstance(node.op, ops.Gather | ops.GatherElements) and partition.labels.shape[node.op.axis] == 1:
        arrays = [np.zeros(_known_sizes(parameters[0]), I32)]  # whichever rows it picks, they have the same labels
    known = [array for array in arrays if array is not None]
    if len(known) < len(arrays):
        return None
    try:
        (labels,) = node.op.compute([np.broadcast_to(partition.labels, _known_sizes(x)), *known])
    except (ShapeError, ValueError, IndexError):
        if x.type.static:
            raise
        return None  # it needs the true size
    return replace(partition, labels=_compact(labels))


def _known_sizes(x: Value) -> tuple[int, ...]:
    return tuple(1 if size is None else size for size in x.shape)


def _compact(labels: np.ndarray) -> np.ndarray:
    """With size 1 on each axis along which the labels do not change."""
    for axis in range(labels.ndim if labels.size else 0):
        first = labels.take([0], axis)
        if (labels == first).all():
            labels = first
    return labels


def region(mask: np.ndarray) -> str:
    """The elements that `mask` selects, as a NumPy index such as `[:, 4:84]`; empty if they do not form a block."""
    hits = [mask.any(tuple(other for other in range(mask.ndim) if other != axis)) for axis in range(mask.ndim)]
    if np.prod([hit.sum() for hit in hits]) != mask.sum():
        return ""
    indices = [":" if hit.all() else _index(np.flatnonzero(hit)) for hit in hits]
    while len(indices) > 1 and indices[-1] == ":":
        indices.pop()
    return f"[{', '.join(indices)}]"


def _index(positions: np.ndarray) -> str:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    texts = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_RUNS_SHOWN]]
    if len(runs) == 1:
        return texts[0]
    return f"({', '.join([*texts, '...'] if len(runs) > _MAX_RUNS_SHOWN else texts)})"
