"""A graph is its inputs and its named outputs; its nodes are whatever those outputs depend on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from mnnconv.ir.limits import check_folded
from mnnconv.ir.value import Const, Node, Value


class Graph:
    """Closed: a subgraph takes every outer value that it needs as an input.

    Inputs carry their names. One value may stand under several output names, and may be an input or a constant.
    """

    def __init__(self, inputs: Iterable[Value], outputs: Mapping[str, Value]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = dict(outputs)

    @staticmethod
    def positional(inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        """A graph whose outputs go by position, as a subgraph's do."""
        return Graph(inputs, {str(i): y for i, y in enumerate(outputs)})

    @property
    def results(self) -> tuple[Value, ...]:
        return tuple(self.outputs.values())

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Each after those that it reads. The order depends on the structure alone."""
        return tuple(ancestors(self.results))

    @cached_property
    def draws(self) -> bool:
        """Whether it draws random numbers."""
        return any(node.op.draws for node in self.nodes)

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of subgraphs too."""
        for node in self.nodes:
            yield node
            for subgraph in node.op.subgraphs:
                yield from subgraph.all_nodes()

    def use_counts(self) -> Counter[Value]:
        """How often each value is read; being an output counts once."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *self.results])

    def eval(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The NumPy meaning of the whole graph."""
        values = dict(zip(self.inputs, arrays, strict=True))
        unread = self.use_counts()

        def read(x: Value) -> np.ndarray:
            if isinstance(x, Const):
                return x.array
            unread[x] -= 1
            return values[x] if unread[x] else values.pop(x)

        for node in self.nodes:
            results = node.op.compute([read(x) for x in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return [read(y) for y in self.results]

    def __str__(self) -> str:
        labels: dict[Value, str] = {}

        def label(x: Value) -> str:
            if isinstance(x, Const):
                return str(x.array.tolist()) if x.array.size <= 8 else str(x.type)
            return labels.setdefault(x, f"%{len(labels)}")

        lines = [f"{label(x)}: {x.type} = input {x.name!r}" for x in self.inputs]
        for node in self.nodes:
            results = ", ".join(f"{label(y)}: {y.type}" for y in node.outputs)
            lines.append(f"{results} = {node.op}({', '.join(map(label, node.inputs))})  {node.name!r}")
            lines += ["    " + line for subgraph in node.op.subgraphs for line in str(subgraph).splitlines()]
        return "\n".join([*lines, *(f"output {name!r} = {label(y)}" for name, y in self.outputs.items())])


def ancestors(values: Sequence[Value], stop: Callable[[Value], bool] | None = None) -> Iterator[Node]:
    """The nodes that `values` depend on, inputs first, not looking past values that satisfy `stop`."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Value]]] = [(None, iter(values))]
    while stack:
        node, pending = stack[-1]
        for x in pending:
            if x.node is not None and x.node not in seen and not (stop and stop(x)):
                seen.add(x.node)
                stack.append((x.node, iter(x.node.inputs)))
                break
        else:
            stack.pop()
            if node is not None:
                yield node


def constant(value: Value) -> np.ndarray | None:
    """The array of a value that depends on constants alone, even through ops that folding leaves."""
    if isinstance(value, Const):
        return value.array
    if not value.fixed:
        return None
    graph = Graph.positional((), [value])
    stored = max((x.array.size for node in graph.nodes for x in node.inputs if isinstance(x, Const)), default=0)
    check_folded(max(t.size or 0 for node in graph.nodes for t in node.types), 2 * stored)  # a byte may hold two
    return graph.eval([])[0]
