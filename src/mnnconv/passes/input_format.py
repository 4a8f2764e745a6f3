"""Let images enter a model in NC4HW4, MNN's own layout, so that it does not convert them first."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.ir import Graph, Node, Value, channels_first, ops, replay

_TO_CHANNELS_FIRST = ops.Transpose(channels_first(4))


def pack_inputs(graph: Graph, *, channels_last: bool) -> tuple[Graph, tuple[str, ...]]:
    """The graph, and the names of the inputs to tag NC4HW4: the images that only image ops read.

    With `channels_last` these are N,H,W,C and are read through a transpose. They become N,C,H,W, and it is dropped.
    """

    def reads_image(node: Node) -> bool:
        return node.op == _TO_CHANNELS_FIRST if channels_last else isinstance(node.op, ops.Windowed)

    other_uses = {x for node in graph.nodes if not reads_image(node) for x in node.inputs} | set(graph.results)
    images = [x for x in graph.inputs if x.rank == 4 and x.dtype.kind == "f" and x not in other_uses]
    if channels_last:
        graph = _with_channels_first(graph, images)
    return graph, tuple(x.name for x in images)


def _with_channels_first(graph: Graph, images: Sequence[Value]) -> Graph:
    inputs = {x: Value(x.transpose(_TO_CHANNELS_FIRST.perm).type, x.name) for x in images}
    mapping = {node.output: inputs[node.inputs[0]] for node in graph.nodes if node.inputs[0] in inputs}
    replay([node for node in graph.nodes if node.inputs[0] not in inputs], mapping)
    outputs = {name: mapping.get(y, y) for name, y in graph.outputs.items()}
    return Graph([inputs.get(x, x) for x in graph.inputs], outputs)
