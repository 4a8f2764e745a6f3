"""Settles the layout: transposes sink towards the outputs, where most meet their inverses and vanish.

Sinking can also multiply transposes, as when one feeds a split or a transformer's residual stream. So a trial sweep
sinks them all, and counts them before and after in each region that they passed through. A region that would gain
any is swept again conservatively, taking only the steps that add none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from mnnconv.ir import Graph, Node, Value, ancestors, inverse, named, ops, replay
from mnnconv.ir.names import transposed_name
from mnnconv.ir.value import serials
from mnnconv.passes.operands import moves_data
from mnnconv.passes.transposes import sink


def settle(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Transpose) for node in graph.all_nodes()):
        return graph
    trial = _Sweep(graph, conservative=lambda node: False)
    increases = trial.increases()
    if all(increase <= 0 for increase in increases.values()):
        return trial.result
    return _Sweep(graph, conservative=lambda node: increases[trial.region(node)] > 0 or node not in trial.sunk).result


def _is_real_transpose(x: Value) -> bool:
    return isinstance(x.op, ops.Transpose) and not x.fixed and moves_data(x.inputs[0], x.op.perm)


class _Sweep:
    def __init__(self, graph: Graph, conservative: Callable[[Node], bool]) -> None:
        self.graph = graph
        self.conservative = conservative
        self.mapping: dict[Value, Value] = {}
        self.sunk: set[Node] = set()
        self.parents: dict[Node, Node] = {}  # the regions, as a union-find forest over the old nodes
        self.makers: dict[Node, Node] = {}  # for each new transpose, the old node that it was made for
        readers = (node for node in graph.nodes if not isinstance(node.op, ops.Shape))
        self.uses = Counter([*(x for node in readers for x in node.inputs), *graph.results])
        for node in graph.nodes:
            self._visit(node)
        self.result = Graph(graph.inputs, {name: self.mapping.get(y, y) for name, y in graph.outputs.items()})

    def region(self, node: Node) -> Node:
        while (parent := self.parents.get(node, node)) is not node:
            self.parents[node] = self.parents.get(parent, parent)
            node = self.parents[node]
        return node

    def increases(self) -> Counter[Node]:
        """How many more transposes each region has than it had."""
        new = (self.makers.get(node, node) for node in self.result.nodes if _is_real_transpose(node.output))
        increases = Counter(map(self.region, new))
        increases.subtract(self.region(node) for node in self.graph.nodes if _is_real_transpose(node.output))
        return increases

    def _visit(self, node: Node) -> None:
        inputs = [self.mapping.get(x, x) for x in node.inputs]
        if any(isinstance(x.op, ops.Transpose) for x in inputs) and self._sink(node, inputs):
            return
        if node.op.subgraphs:
            with named(node.name):
                self._replace(node, node.op.map_subgraphs(settle).apply(*inputs))
            return
        replay([node], self.mapping)
        if isinstance(node.op, ops.Transpose):
            new = self.mapping.get(node.output, node.output)
            self.makers[new.node or node] = node
            _name_source(new)

    def _sink(self, node: Node, inputs: Sequence[Value]) -> bool:
        start = next(serials)
        with named(node.name):
            results = sink(node, inputs)
        if results is None:
            return False
        made = [new for new in ancestors(results, stop=lambda x: x.serial < start) if _is_real_transpose(new.output)]
        passed = [old for old, x in zip(node.inputs, inputs, strict=True) if isinstance(x.op, ops.Transpose)]
        if self.conservative(node):
            freed = {
                x for x in passed if _is_real_transpose(self.mapping.get(x, x)) and self.uses[x] == passed.count(x)
            }
            removed = len(freed) + (1 if _is_real_transpose(node.output) else 0)
            if len(made) > removed:
                return False
        self.sunk.add(node)
        self.makers.update(dict.fromkeys(made, node))
        for x in passed:
            if x.node:
                self.parents[self.region(x.node)] = self.region(node)
        self._replace(node, results)
        return True

    def _replace(self, node: Node, results: Sequence[Value]) -> None:
        for old, new in zip(node.outputs, results, strict=True):
            self.mapping[old] = new
            if new.node:
                new.name = new.name or old.name
            _name_source(new)


def _name_source(y: Value) -> None:
    """Name the input of a transpose after its output, since the transpose may cancel and leave only the input."""
    match y:
        case Value(op=ops.Transpose(perm), inputs=[x]) if x.node and not x.name:
            x.name = transposed_name(y.name, inverse(perm))
