"""Turns TF 1's dataflow control (Enter, Merge, Switch, Exit, NextIteration) into TF 2's If and While.

No node is copied. A branch or a body is a `Function` over the same nodes, and each Merge or Exit becomes an
Identity of the new node's output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mnnconv.errors import InvalidModelError
from mnnconv.frontends.tensorflow.nodes import Function, Node, Ref, in_order

#: The predicates that a tensor lies behind, each with the output of `Switch` that leads to it.
Guards = frozenset[tuple[Ref, int]]


def structured(function: Function) -> Function:
    if not any(node.op == "Merge" for node in function.nodes.values()):
        return function
    return Function(_Structurer(function).run(), function.parameters, function.results)


class _Structurer:
    def __init__(self, function: Function) -> None:
        self._old = function.nodes
        self._new = dict(function.nodes)
        self._given = set(function.parameters)
        self._results = function.results
        self._guards: dict[str, Guards] = {}
        # The most Merges on any path to a node. Those of one depth cannot depend on each other, so they share an If.
        self._depths: dict[str, int] = {}
        self._conditionals: dict[tuple[int, Ref], list[tuple[str, Ref, Ref]]] = defaultdict(list)

    def run(self) -> dict[str, Node]:
        live = [self._old[name] for name in self._live()]
        for node in live:
            self._annotate(node)
        frames: dict[str, list[Node]] = defaultdict(list)
        for node in live:
            if frame := self._frame_of(node):
                frames[frame].append(node)
        for name, members in frames.items():
            self._make_loop(name, members)
        for (_, predicate), merges in sorted(self._conditionals.items()):
            self._make_conditional(predicate, merges)
        return self._new

    def _live(self) -> Iterator[str]:
        """What the results need, in order. A loop's back edges are followed last, so that they close no cycle."""
        roots = [ref.node for ref in self._results if ref not in self._given]
        for name in in_order(roots, self._before):
            if self._is_variable(self._old[name]):
                roots += [ref.node for ref in self._old[name].inputs]
            yield name

    def _before(self, name: str) -> list[str]:
        node = self._old[name]
        return [*(ref.node for ref in self._forward_inputs(node)), *(c for c in node.controls if c in self._old)]

    def _forward_inputs(self, node: Node) -> list[Ref]:
        return [ref for ref in node.inputs if self._op(ref) not in (None, "NextIteration")]

    def _op(self, ref: Ref) -> str | None:
        return None if ref in self._given else self._old[ref.node].op

    def _is_variable(self, node: Node) -> bool:
        """Whether it is the Merge at the head of a loop."""
        return node.op == "Merge" and {self._op(ref) for ref in node.inputs} == {"Enter", "NextIteration"}

    def _input(self, node: Node, op: str) -> Node | None:
        """The input of that op, seen through any Identity."""
        origins = map(self._without_identities, node.inputs)
        return next((self._old[ref.node] for ref in origins if self._op(ref) == op), None)

    def _without_identities(self, ref: Ref) -> Ref:
        while self._op(ref) == "Identity" and self._old[ref.node].inputs:
            ref = self._old[ref.node].inputs[0]
        return ref

    def _frame_of(self, node: Node) -> str | None:
        """The frame of a node that forms part of a loop's skeleton: Enter -> Merge -> Switch -> Exit."""
        if node.op == "Enter":
            return str(node.attributes.get("frame_name"))
        if node.op == "Exit":
            source = self._input(node, "Switch")
        elif node.op == "Switch" and self._input(node, "LoopCond"):
            source = self._input(node, "Merge")
        else:
            source = self._input(node, "Enter") if self._is_variable(node) else None
        return self._frame_of(source) if source else None

    def _make_loop(self, frame: str, members: Sequence[Node]) -> None:
        exits = [node for node in members if node.op == "Exit"]
        if not exits:
            return
        merges = [node for node in members if node.op == "Merge"]
        entries = [self._required(merge, "Enter") for merge in merges]
        entered = {node.name for node in entries}
        constants = [node for node in members if node.op == "Enter" and node.name not in entered]
        parameters = [Ref(node.name) for node in (*merges, *constants)]
        updates = [Ref(self._required(merge, "NextIteration").name) for merge in merges]
        test = self._required(self._required(exits[0], "Switch"), "LoopCond")
        functions = {
            "cond": Function(self._new, parameters, [Ref(test.name)]),
            "body": Function(self._new, parameters, [*updates, *parameters[len(merges) :]]),
        }
        arguments = [ref for node in (*entries, *constants) for ref in node.inputs]
        variables = [parameters.index(Ref(self._required(self._required(x, "Switch"), "Merge").name)) for x in exits]
        loop = Node(f"{frame} (loop)", "While", arguments, functions)
        self._add(loop, dict(zip((node.name for node in exits), variables, strict=True)))

    def _required(self, node: Node, op: str) -> Node:
        if source := self._input(node, op):
            return source
        raise InvalidModelError(f"node {node.name!r} is part of a loop, but reads no {op}")

    def _add(self, node: Node, replaced: dict[str, int]) -> None:
        """Let each of the `replaced` nodes stand for an output of `node`."""
        self._new[node.name] = node
        self._guards[node.name] = frozenset().union(*(self._guards[name] for name in replaced))
        for name, output in replaced.items():
            self._new[name] = Node(name, "Identity", [Ref(node.name, output)])

    def _guards_of(self, ref: Ref) -> Guards:
        if ref in self._given:
            return frozenset()
        node, guards = self._new[ref.node], self._guards[ref.node]
        if node.op == "Switch" and len(node.inputs) == 2 and not self._input(node, "LoopCond"):
            return guards | {(self._without_identities(node.inputs[1]), ref.output)}
        return guards

    def _annotate(self, node: Node) -> None:
        self._depths[node.name] = max((self._depths[name] for name in self._before(node.name)), default=0)
        if node.op == "Merge" and node.inputs and not self._is_variable(node):
            self._annotate_merge(node)
            return
        inherited = [self._guards_of(ref) for ref in self._forward_inputs(node)]
        inherited += [self._guards[name] for name in node.controls if name in self._old]
        self._guards[node.name] = frozenset().union(*inherited)

    def _annotate_merge(self, node: Node) -> None:
        sides = [self._guards_of(ref) for ref in node.inputs if self._op(ref) != "NextIteration"] or [frozenset()]
        self._guards[node.name] = frozenset.intersection(*sides)
        self._depths[node.name] += 1
        if len(node.inputs) == 1:  # what is left of a conditional once a tool has removed a branch
            self._new[node.name] = replace(node, op="Identity", attributes={})
        elif len(node.inputs) == len(sides) == 2:
            opposed = [(predicate, side) for predicate, side in sides[0] if (predicate, 1 - side) in sides[1]]
            if parting := sorted(guard for guard in opposed if guard not in sides[1]) or sorted(opposed):
                predicate, side = parting[0]
                then, otherwise = node.inputs if side else node.inputs[::-1]
                self._conditionals[self._depths[node.name], predicate].append((node.name, then, otherwise))

    def _make_conditional(self, predicate: Ref, merges: Sequence[tuple[str, Ref, Ref]]) -> None:
        names, thens, otherwises = zip(*merges, strict=True)
        outside = self._frontier(predicate, [*thens, *otherwises])
        branches = {
            "then_branch": Function(self._new, outside, thens),
            "else_branch": Function(self._new, outside, otherwises),
        }
        node = Node(f"{names[0]} (conditional)", "If", [predicate, *outside], branches)
        self._add(node, {name: position for position, name in enumerate(names)})

    def _frontier(self, predicate: Ref, results: Sequence[Ref]) -> list[Ref]:
        """The tensors that the branches read and that exist whichever way `predicate` goes."""
        pending, seen, outside = list(results), set(results), []
        for ref in pending:
            if self._guards_of(ref).isdisjoint({(predicate, 0), (predicate, 1)}):
                outside.append(ref)
                continue
            fresh = [source for source in dict.fromkeys(self._new[ref.node].inputs) if source not in seen]
            seen.update(fresh)
            pending += fresh
        return outside
