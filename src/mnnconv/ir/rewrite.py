"""The one way to change a graph: copy it in order, letting a function replace nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from mnnconv.ir.graph import Graph
from mnnconv.ir.op import Op, named
from mnnconv.ir.types import ShapeError, Type
from mnnconv.ir.value import Node, Value

Rule = Callable[[Node], "Value | Sequence[Value] | None"]


def rewrite(graph: Graph, rule: Rule, root: type[Op] = Op) -> Graph:
    """One sweep over `graph` and its subgraphs; the same object comes back if nothing changed.

    `rule` sees each node with its inputs already rewritten, and returns the values that replace its outputs, or
    None. It does not see the nodes that it makes. Whatever reads a replaced value is inferred and folded again.

    With a `root`, it sees only the nodes of such ops, which makes the sweep quicker.
    """
    for value, count in graph.use_counts().items():
        value.uses = count
    mapping: dict[Value, Value] = {}
    replay(graph.nodes, mapping, rule, root)
    outputs = {name: mapping.get(y, y) for name, y in graph.outputs.items()}
    return graph if outputs == graph.outputs else Graph(graph.inputs, outputs)


def inline(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """The outputs of `graph` computed from other values in place of its inputs."""
    mapping = dict(zip(graph.inputs, arguments, strict=True))
    replay(graph.nodes, mapping)
    return [mapping.get(y, y) for y in graph.results]


def specialize(graph: Graph, types: Sequence[Type]) -> Graph:
    """`graph` for narrower input types, with the shape arithmetic that they settle folded away."""
    inputs = [Value(t, x.name) for x, t in zip(graph.inputs, types, strict=True)]
    return Graph(inputs, dict(zip(graph.outputs, inline(graph, inputs), strict=True)))


def replay(nodes: Iterable[Node], mapping: dict[Value, Value], rule: Rule | None = None, root: type[Op] = Op) -> None:
    """Apply `nodes` again to their inputs as `mapping` replaces them, and add their outputs to it."""
    for node in nodes:
        op = node.op
        inputs = tuple(map(mapping.get, node.inputs, node.inputs)) if mapping else node.inputs
        if rule and op.subgraphs:
            op = op.map_subgraphs(lambda subgraph: rewrite(subgraph, rule, root))
        changed = inputs != node.inputs or op is not node.op
        node_rule = rule if isinstance(op, root) else None
        if not changed and not node_rule:
            continue
        old = new = node.outputs
        try:
            with named(node.name):
                if changed:
                    new = _transfer_labels(old, op.apply(*inputs))
                current = new[0].node if new else None
                if node_rule and current and current.op is op and current.inputs == inputs:
                    result = node_rule(current)
                    if result is not None:
                        new = _transfer_labels(new, [result] if isinstance(result, Value) else result)
        except ShapeError as error:
            raise ShapeError(f"node {node.name!r}: {error}") from None
        if new is not old:
            mapping.update(zip(old, new, strict=True))


def _transfer_labels(old: Sequence[Value], new: Sequence[Value]) -> tuple[Value, ...]:
    """Hand the names and the readers of `old` to `new`."""
    for before, after in zip(old, new, strict=True):
        if after is not before:
            after.name = after.name or before.name
            after.uses += before.uses - 1
    return tuple(new)
