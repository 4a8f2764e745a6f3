"""The compile loop: a static graph becomes steps, and each step writes its commands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from mnnconv.ir import Node, ShapeError, Value, ops
from mnnconv.runtime.backend import Timing, flops
from mnnconv.runtime.binding import Binding
from mnnconv.runtime.planning.registry import Flow, Registry


class Target(Protocol):
    """What the loop needs of a backend's builder."""

    @property
    def command_count(self) -> int: ...

    def bind_input(self, index: int, x: Value) -> None:
        """Give the graph's input at `index` a view."""

    def bind_output(self, index: int, y: Value) -> None:
        """Make the graph's result at `index` end up where the caller reads it."""


Builder = TypeVar("Builder", bound=Target)


class Span(NamedTuple):
    """A step's nodes, how it runs, and the range of its commands."""

    nodes: Sequence[Node]
    description: str
    start: int
    end: int

    def timing(self, backend: str, seconds: float, binding: Binding) -> Timing:
        if not self.nodes:
            return Timing("", "Copy", self.description, backend, (), 0, seconds)
        nodes = [binding.node(node) for node in self.nodes]
        main, shape, work = nodes[0], nodes[-1].types[0].sizes, sum(map(flops, nodes))
        return Timing(main.name, type(main.op).__name__, self.description, backend, shape, work, seconds)


def emit_graph(flow: Flow, registry: Registry[Flow, Builder], b: Builder) -> list[Span]:
    """Write the commands of `flow.graph` into `b`. A step that only makes views has no span."""
    return [span for span in emit_steps(flow, registry, b) if span.end > span.start]


def emit_steps(flow: Flow, registry: Registry[Flow, Builder], b: Builder) -> list[Span]:
    """The same, with a span for every step."""

    def emit() -> Iterator[tuple[Sequence[Node], str]]:
        for index, x in enumerate(flow.graph.inputs):
            b.bind_input(index, x)
        yield (), "from bool"
        for step in flow.steps(registry.step_from):
            yield step.nodes, step.emit(b)
        for index, y in enumerate(flow.graph.results):
            b.bind_output(index, y)
        yield (), "copy to the outputs"

    spans, start = [], 0
    for nodes, description in emit():
        spans.append(Span(nodes, description, start, b.command_count))
        start = b.command_count
    return spans


def index_error(node: Node) -> ShapeError:
    """The error for a kernel that reported a fault."""
    if isinstance(node.op, ops.Assert):
        return ShapeError(f"node {node.name!r}: {node.op.message}")
    return ShapeError(f"node {node.name!r}: an index is out of range for {node.inputs[0].type}")
