"""The part of a graph between some of its tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mnnconv.ir import Graph, Value, ancestors, replay


def cut(graph: Graph, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> Graph:
    """The graph from `inputs` to `outputs`. The inputs of `graph` that it still reads follow the new ones."""
    mapping = {x: Value(x.type, x.name) for x in inputs}
    nodes = list(ancestors(list(outputs.values()), stop=mapping.__contains__))
    read = {x for node in nodes for x in node.inputs} | set(outputs.values())
    remaining = [x for x in graph.inputs if x in read and x not in mapping]
    new_inputs = [*mapping.values(), *remaining]
    replay(nodes, mapping)
    return Graph(new_inputs, {name: mapping.get(y, y) for name, y in outputs.items()})
