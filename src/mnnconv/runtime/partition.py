"""Cutting a graph whose input shapes are known into the pieces that start one after another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from mnnconv import passes
from mnnconv.ir import F32, Composite, Const, Graph, LateConst, Node, Type, Value, ancestors, ops, replay, rewrite
from mnnconv.ir.op import partly_known
from mnnconv.ir.symbolic import is_symbolic
from mnnconv.runtime.accelerator import is_accelerator
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.block_dense import BlockDense

_HEAVY = (ops.Windowed, ops.Dense, BlockDense, ops.MatMul, ops.Attention, ops.Recurrent, ops.Resize)
_shape = attrgetter("shape")

Homes = dict[Node, Backend | None]
Stage = tuple[Backend | None, list[Node]]


@dataclass(frozen=True)
class Piece:
    """A closed `graph`, and the values of the whole that it reads and makes. No backend means the host."""

    graph: Graph
    reads: tuple[Value, ...]
    makes: tuple[Value, ...]
    backend: Backend | None


@dataclass(frozen=True)
class Partition:
    """The pieces that can be compiled now, and the rest, which waits for a shape that depends on values.

    The rest, if there is one, makes the `results` of the whole graph.
    """

    inputs: tuple[Value, ...]
    pieces: Sequence[Piece]
    rest: Piece | None
    results: tuple[Value, ...]


def expand_composites(graph: Graph, backends: Sequence[Backend]) -> Graph:
    """Expand the composite ops that no backend takes whole."""

    def expand(node: Node) -> Value | Sequence[Value] | None:
        if isinstance(node.op, Composite) and _static(node) and assign(node, backends) is None:
            return node.op.expand(*node.inputs)
        return None

    if not backends or not any(isinstance(node.op, Composite) for node in graph.nodes):
        return graph
    return rewrite(graph, expand)


def partition(graph: Graph, backends: Sequence[Backend]) -> Partition:
    """A node joins the earliest piece of its backend that its inputs allow, which keeps the pieces few."""
    waiting = _waiting(graph)
    homes: Homes = {node: assign(node, backends) for node in graph.nodes if node not in waiting}
    hybrid = backends and is_accelerator(backends[0])
    stages = _hybrid(homes, backends) if hybrid else _dequantizing_late(_staged(homes))

    stage_of: dict[Node | None, int] = {node: i for i, (_, nodes) in enumerate(stages) for node in nodes}
    shared = {x for node in graph.nodes for x in node.inputs if stage_of.get(x.node) != stage_of.get(node)}
    shared.update(graph.results)
    pieces = [_cut(nodes, [y for n in nodes for y in n.outputs if y in shared], backend) for backend, nodes in stages]
    return Partition(graph.inputs, pieces, _cut(list(waiting), graph.results, None) if waiting else None, graph.results)


def partition_symbolic(graph: Graph, backends: Sequence[Backend]) -> Partition:
    """Tidy and partition a graph with symbolic sizes. The rest has none: it takes them from its inputs."""
    if not (waiting := list(_waiting(graph))):
        return partition(passes.tidy(graph, recognise=True), backends)
    mapping = {x: _without_symbols(x) for x in _crossing(waiting, graph.results)}
    reads, inputs = tuple(mapping), tuple(mapping.values())
    replay(waiting, mapping)
    rest = Graph.positional(inputs, [mapping.get(y, y) for y in graph.results])
    front = partition(passes.tidy(Graph.positional(graph.inputs, reads), recognise=True), backends)
    assert front.rest is None
    results = tuple(Value(y.type) for y in rest.results)
    return Partition(graph.inputs, front.pieces, Piece(rest, front.results, results, None), results)


def _without_symbols(x: Value) -> Value:
    """An input that stands for `x`, in which each symbolic size is unknown."""
    stand_in = Value(Type(x.dtype, tuple(None if is_symbolic(n) else n for n in x.shape)), x.name)
    has_elements = isinstance(x, LateConst) and x.elements is not None
    stand_in.partial = partly_known(x.items, x.type) if has_elements else x.partial
    return stand_in


def _waiting(graph: Graph) -> dict[Node, None]:
    """In order, the nodes that come after a shape that depends on values, and the integer weights of those alone."""
    waiting: dict[Node, None] = {}
    for node in graph.nodes:
        if any(x.node in waiting or None in x.shape for x in node.inputs) or computed_size(node):
            waiting[node] = None
    if not waiting:
        return waiting
    read = {x.node for node in graph.nodes if node not in waiting for x in node.inputs}
    weights = [node for node in graph.nodes if _unpacks(node) and node not in read]
    return dict.fromkeys(weights) | waiting


def computed_size(node: Node) -> Value | None:
    """The target of a resize, if it holds sizes that depend on values. The resize is planned once they are known."""
    if isinstance(node.op, ops.Resize) and (target := node.inputs[1]).dtype != F32 and None in target.items:
        return target
    return None


def heavy(nodes: Iterable[Node]) -> bool:
    """Whether any of them does much more than pass over its data once."""
    return any(isinstance(node.op, _HEAVY) for node in nodes)


def computes(node: Node) -> bool:
    """Whether a node does work of its own. An If or a Loop only runs subgraphs, and an empty result needs no work."""
    return not isinstance(node.op, ops.Control) and any(t.size != 0 for t in node.types)


def _staged(homes: Homes, first: Backend | None = None) -> list[Stage]:
    if len(backends := set(homes.values())) == 1:
        return [(backends.pop(), list(homes))]
    stages: list[Stage] = [(first, [])] if first else []
    stage_of: dict[Node | None, int] = {}
    for node, backend in homes.items():
        earliest = max((stage_of.get(x.node, 0) for x in node.inputs), default=0)
        stage = next((i for i in range(earliest, len(stages)) if stages[i][0] is backend), len(stages))
        if stage == len(stages):
            stages.append((backend, []))
        stages[stage][1].append(node)
        stage_of[node] = stage
    return [stage for stage in stages if stage[1]]


def _unpacks(node: Node) -> bool:
    return isinstance(node.op, ops.Dequantize) and node.output.fixed


def _dequantizing_late(stages: list[Stage]) -> list[Stage]:
    """Move each Dequantize to the stage of its first reader, whose kernel can then read the integers."""
    if len(stages) < 3:
        return stages
    first_read = {x.node: i for i in reversed(range(len(stages))) for node in stages[i][1] for x in node.inputs}
    moved: list[Stage] = [(backend, []) for backend, _ in stages]
    for i, (backend, nodes) in enumerate(stages):
        for node in nodes:
            later = first_read.get(node, i) if isinstance(node.op, ops.Dequantize) else i
            moved[later if stages[later][0] is backend else i][1].append(node)
    return [stage for stage in moved if stage[1]]


def _hybrid(homes: Homes, backends: Sequence[Backend]) -> list[Stage]:
    """Stages for an accelerator and the CPU, with few copies between them, and with work for both at once."""
    device, *others = backends
    if not any(home is not device and computes(node) for node, home in homes.items()):
        return _staged(homes)
    for node in reversed(homes):  # weights are unpacked where they are used
        for x in node.inputs if homes[node] is not device else ():
            if x.node and x.fixed:
                homes[x.node] = assign(x.node, others)
    for backend, nodes in _staged(homes, device):
        if backend is device and not heavy(nodes):  # not worth the copies to the device and back
            homes.update((node, assign(node, others)) for node in nodes)

    stages, result = _staged(homes, device), []
    for i, (backend, nodes) in enumerate(stages):
        following = takewhile(lambda stage: stage[0] is not device, stages[i + 1 :])
        parts = _by_urgency(nodes, [node for _, later in following for node in later]) if backend is device else [nodes]
        result += [(backend, part) for part in parts]
    return result


def _by_urgency(nodes: list[Node], readers: Sequence[Node]) -> list[list[Node]]:
    """Split `nodes` into those that `readers` wait for and the others, if the others are heavy enough to overlap."""
    within = {*nodes, *readers}
    awaited = set(ancestors([x for node in readers for x in node.inputs], lambda x: x.node not in within))
    urgent, others = [node for node in nodes if node in awaited], [node for node in nodes if node not in awaited]
    return [urgent, others] if urgent and heavy(others) else [nodes]


def _static(node: Node) -> bool:
    return all(t.static for t in (*node.types, *(x.type for x in node.inputs)))


def assign(node: Node, backends: Sequence[Backend]) -> Backend | None:
    if all(map(all, map(_shape, (*node.types, *node.inputs)))):  # no size is unknown, or zero
        for backend in backends:
            if backend.supports(node):
                return backend
    return None


def _crossing(nodes: Sequence[Node], makes: Sequence[Value]) -> list[Value]:
    """The values that a piece needs from outside."""
    inside = set(nodes)
    used = [x for node in nodes for x in node.inputs] + list(makes)
    return [x for x in used if x.node not in inside and not isinstance(x, Const)]


def _cut(nodes: Sequence[Node], makes: Sequence[Value], backend: Backend | None) -> Piece:
    """A backend binds late constants itself. The host takes them as inputs."""
    crossing = [x for x in _crossing(nodes, makes) if not (backend and isinstance(x, LateConst))]
    mapping = {x: x if x.node is None else Value(x.type, x.name) for x in crossing}
    reads, inputs = tuple(mapping), tuple(mapping.values())
    for x, stand_in in mapping.items():
        stand_in.partial = x.partial
    if inputs != reads:
        replay(nodes, mapping)
    return Piece(Graph.positional(inputs, [mapping.get(y, y) for y in makes]), reads, tuple(makes), backend)
