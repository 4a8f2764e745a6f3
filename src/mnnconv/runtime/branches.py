"""Parts of a loaded model: the branch that chosen tensors need, and its ops one at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from mnnconv.errors import UsageError, suggestion
from mnnconv.ir import F32, Graph, Node, Perm, Value, ancestors, constant, inverse, named, replay
from mnnconv.ir.names import scale_of, source_of
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.feeds import arrange
from mnnconv.runtime.partition import heavy

MAX_BRANCHES = 16


@dataclass(frozen=True)
class Step:
    """What a callback sees of an op. Its tensors are read-only, and have the source's names and layout."""

    name: str
    op: str
    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]  # empty before the op has run


#: It returns False to stop the run.
Callback = Callable[[Step], object]
Run = Callable[[Executor, Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class _Op:
    node: Node
    executor: Executor
    reads: Sequence[Value]
    makes: Sequence[Value]


class Branch:
    """A graph, with the means to run it whole, in part, or op by op."""

    def __init__(self, graph: Graph, executor_for: Callable[[Graph], Executor], unused: Collection[str] = ()) -> None:
        self.graph = graph
        self.executor = executor_for(graph)
        self._executor_for = executor_for
        self._unused = unused  # the model's other inputs
        self._parts: dict[tuple[str, ...], Branch] = {}

    def arranged(self, feeds: Mapping[str, ArrayLike]) -> list[np.ndarray]:
        if self._unused and isinstance(feeds, Mapping):
            feeds = {name: array for name, array in feeds.items() if name not in self._unused}
        return arrange(self.graph.inputs, feeds)

    def part(self, names: Iterable[str]) -> Branch:
        """The branch whose outputs are these tensors. It takes only the inputs that they depend on."""
        key = (names,) if isinstance(names, str) else tuple(names)
        part = self._parts.pop(key, None) or self._ending_at(key)
        self._parts[key] = part
        if len(self._parts) > MAX_BRANCHES:
            del self._parts[next(iter(self._parts))]
        return part

    def step_through(
        self, inputs: Sequence[np.ndarray], run: Run, before: Callback | None, after: Callback | None
    ) -> dict[str, np.ndarray]:
        """The outputs that had been computed when the run ended, or a callback stopped it."""
        arrays = dict(zip(self.graph.inputs, inputs, strict=True))
        last_reader = {x: op for op in self._ops for x in op.reads if x not in self.graph.results}
        for op in self._ops:
            step = Step(op.node.name, type(op.node.op).__name__, _shown(op.reads, arrays), {})
            if before and _stops(before(step)):
                break
            arrays.update(zip(op.makes, run(op.executor, [arrays[x] for x in op.reads]), strict=True))
            if after and _stops(after(replace(step, outputs=_shown(op.makes, arrays)))):
                break
            for x in op.reads:
                if last_reader.get(x) is op:
                    del arrays[x]
        results = {name: arrays.get(y, constant(y)) for name, y in self.graph.outputs.items()}
        return {name: np.array(array, order="C") for name, array in results.items() if array is not None}

    def _ending_at(self, names: Sequence[str]) -> Branch:
        if not names:
            raise UsageError("outputs must name at least one tensor")
        known = tensors(self.graph)
        for name in names:
            if name not in known:
                raise UsageError(
                    f"the model has no tensor {name!r} (if conversion fused it away, convert with it among the "
                    f"outputs){suggestion(str(name), known)}"
                )
        results = [known[name] for name in names]
        needed = {*results, *(x for node in ancestors(results) for x in node.inputs)}
        graph = Graph([x for x in self.graph.inputs if x in needed], dict(zip(names, results, strict=True)))
        return Branch(graph, self._executor_for, {x.name for x in self.graph.inputs if x not in needed})

    @cached_property
    def _ops(self) -> list[_Op]:
        groups = list(_by_op(self.graph))
        home: dict[Node | None, list[Node]] = {node: group for group in groups for node in group}
        shared = {x for group in groups for node in group for x in node.inputs if home.get(x.node) is not group}
        shared.update(self.graph.results)
        return [self._op(group, [y for node in group for y in node.outputs if y in shared]) for group in groups]

    def _op(self, nodes: Sequence[Node], makes: Sequence[Value]) -> _Op:
        reads = [*dict.fromkeys(x for node in nodes for x in node.inputs if not x.fixed and x.node not in nodes)]
        mapping = {x: Value(x.type, x.name) for x in reads}
        inputs = list(mapping.values())
        replay(nodes, mapping)
        graph = Graph.positional(inputs, [mapping[y] for y in makes])
        return _Op(main_node(nodes), self._executor_for(graph), reads, makes)


def tensors(graph: Graph) -> dict[str, Value]:
    """Every named tensor. One that the file holds in another layout or scale also appears as in the source."""
    held = {y.name: y for node in graph.nodes for y in node.outputs if y.name}
    restored = {}
    for y in held.values():
        source, perm, exponent = _origin(y)
        if source != y.name:
            with named(source):
                unscaled = y * 2.0**exponent if exponent else y
                restored[source] = unscaled.transpose(inverse(perm))
            restored[source].name = restored[source].name or source
    return restored | held | {x.name: x for x in graph.inputs} | graph.outputs


def _origin(y: Value) -> tuple[str, Perm, float]:
    """The source's tensor t for which `y` is `t.transpose(perm) / 2**exponent`."""
    unscaled, exponent = scale_of(y.name) if y.dtype == F32 else (y.name, 0)
    source, perm = source_of(unscaled)
    return (source, perm, exponent) if perm and len(perm) == y.rank else (unscaled, tuple(range(y.rank)), exponent)


def main_node(nodes: Sequence[Node]) -> Node:
    """The one that says most about a group: the first that is heavy, else the first that computes anything."""
    return min(nodes, key=lambda node: (not heavy([node]), node.op.copies))


def _by_op(graph: Graph) -> Iterator[list[Node]]:
    """The nodes of each op of the file, which were made one after another and share its name."""
    nodes = [node for node in graph.nodes if not node.output.fixed]
    nodes.sort(key=lambda node: min(y.serial for y in node.outputs))
    return (list(group) for _, group in itertools.groupby(nodes, lambda node: node.name))


def _shown(values: Sequence[Value], arrays: Mapping[Value, np.ndarray]) -> dict[str, np.ndarray]:
    shown = {}
    for x in values:
        name, perm, exponent = _origin(x)
        unscaled = np.asarray(arrays[x] * np.float32(2.0**exponent)) if exponent else arrays[x]
        shown[name] = unscaled.transpose(inverse(perm))
        shown[name].flags.writeable = False
    return shown


def _stops(answer: object) -> bool:
    return answer is not None and not answer
