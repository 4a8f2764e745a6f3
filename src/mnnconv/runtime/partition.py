"""Cutting a graph whose input shapes are known into the pieces that run one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mnnconv.ir import Composite, Const, Graph, Node, Value, replay, rewrite
from mnnconv.runtime.backend import Backend


@dataclass(frozen=True)
class Piece:
    """A closed `graph`, and the values of the whole that it reads and makes. No backend means the host."""

    graph: Graph
    reads: tuple[Value, ...]
    makes: tuple[Value, ...]
    backend: Backend | None


def expand_composites(graph: Graph, backends: Sequence[Backend]) -> Graph:
    """Spell out the composite ops that no backend takes whole."""

    def expand(node: Node) -> Value | Sequence[Value] | None:
        if isinstance(node.op, Composite) and _static(node) and _assign(node, backends) is None:
            return node.op.expand(*node.inputs)
        return None

    if not backends or not any(isinstance(node.op, Composite) for node in graph.nodes):
        return graph
    return rewrite(graph, expand)


def partition(graph: Graph, backends: Sequence[Backend]) -> tuple[list[Piece], Piece | None]:
    """The pieces that can be compiled now, and the rest, which waits for a shape that depends on values.

    A node joins the earliest piece of its backend that its inputs allow, which keeps the pieces few. The rest,
    if there is one, makes the outputs of the whole graph.
    """
    stages: list[tuple[Backend | None, list[Node]]] = []
    stage_of: dict[Node | None, int] = {}
    waiting: dict[Node, None] = {}
    for node in graph.nodes:
        if any(x.node in waiting or not x.type.static for x in node.inputs):
            waiting[node] = None
            continue
        backend = _assign(node, backends)
        earliest = max((stage_of.get(x.node, 0) for x in node.inputs), default=0)
        stage = next((i for i in range(earliest, len(stages)) if stages[i][0] is backend), len(stages))
        if stage == len(stages):
            stages.append((backend, []))
        stages[stage][1].append(node)
        stage_of[node] = stage

    shared = {x for node in graph.nodes for x in node.inputs if stage_of.get(x.node) != stage_of.get(node)}
    shared.update(graph.results)
    pieces = [_cut(nodes, [y for n in nodes for y in n.outputs if y in shared], backend) for backend, nodes in stages]
    return pieces, _cut(list(waiting), graph.results, None) if waiting else None


def _static(node: Node) -> bool:
    return all(t.static for t in (*node.types, *(x.type for x in node.inputs)))


def _assign(node: Node, backends: Sequence[Backend]) -> Backend | None:
    if not _static(node) or not all(t.size for t in (*node.types, *(x.type for x in node.inputs))):
        return None
    return next((backend for backend in backends if backend.supports(node)), None)


def _cut(nodes: Sequence[Node], makes: Sequence[Value], backend: Backend | None) -> Piece:
    inside = set(nodes)
    used = [*(x for node in nodes for x in node.inputs), *makes]
    mapping = {x: x if x.node is None else Value(x.type, x.name) for x in used if _crosses(x, inside)}
    reads, inputs = tuple(mapping), tuple(mapping.values())
    for x, stand_in in mapping.items():
        stand_in.partial = x.partial
    if inputs != reads:
        replay(nodes, mapping)
    return Piece(Graph.positional(inputs, [mapping.get(y, y) for y in makes]), reads, tuple(makes), backend)


def _crosses(x: Value, inside: set[Node]) -> bool:
    return not isinstance(x, Const) and x.node not in inside
