"""A TensorFlow graph as plain data: nodes that name the tensors they read, and functions over them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mnnconv.errors import InvalidModelError

#: Ops whose every output is their first input. `Switch` and `Enter` are, once their conditional or loop is a function.
PASS_THROUGH = frozenset({
    "Identity", "RefIdentity", "Snapshot", "StopGradient", "PreventGradient", "GuaranteeConst", "DeepCopy",
    "CheckNumerics", "CheckNumericsV2", "Print", "DebugIdentity", "DebugIdentityV2", "DebugIdentityV3",
    "DebugGradientIdentity", "ReadVariableOp", "PlaceholderWithDefault", "Switch", "Enter", "NextIteration", "LoopCond",
})  # fmt: skip
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
CONDITIONALS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile"})


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0

    @staticmethod
    def parse(text: str) -> Ref:
        node, _, output = text.rpartition(":")
        return Ref(node, int(output)) if node and output.isdecimal() and len(output) < 10 else Ref(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node


@dataclass(frozen=True, slots=True)
class Node:
    """`controls` are the nodes that it waits for without reading them."""

    name: str
    op: str
    inputs: Sequence[Ref]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    controls: Sequence[str] = ()

    @property
    def functions(self) -> Sequence[Function]:
        """What a call, a conditional or a loop runs."""
        keys = ("f", "then_branch", "else_branch", "cond", "body")
        found = [
            *(self.attributes[key] for key in keys if key in self.attributes),
            *self.attributes.get("branches", ()),
        ]
        if not found or not all(isinstance(function, Function) for function in found):
            raise InvalidModelError(f"node {self.name!r} ({self.op}) names no function")
        return found


@dataclass(frozen=True, eq=False)
class Function:
    """The part of `nodes` between `parameters` and `results`, which may be any tensors among them.

    So a library function, a branch of a TF 1 conditional and a model cut at inner tensors are the same kind of thing.
    """

    nodes: Mapping[str, Node]
    parameters: Sequence[Ref]
    results: Sequence[Ref]
    #: For `reachability`: the positions of the parameters that each result depends on.
    sources: dict[int, frozenset[int]] = field(default_factory=dict, init=False)

    def origin(self, ref: Ref) -> Ref:
        """The first tensor that is known to equal `ref`."""
        for _ in self.nodes:  # no chain is longer, unless it is a cycle
            if ref in self.parameters:
                break
            node = self.nodes[ref.node]
            if node.op in PASS_THROUGH and node.inputs:
                ref = node.inputs[0]
            elif ref.output < len(node.inputs) and _returns_its_argument(node, ref.output):
                ref = node.inputs[ref.output]
            else:
                break
        return ref

    def keeps(self, position: int) -> bool:
        """Whether, as the body of a loop, it leaves that variable as it is."""
        return self.origin(self.results[position]) == self.parameters[position]


def _returns_its_argument(node: Node, position: int) -> bool:
    return node.op == "IdentityN" or (node.op in LOOPS and node.functions[-1].keeps(position))


def in_order(roots: Iterable[str], before: Callable[[str], Iterable[str]]) -> Iterator[str]:
    """`roots` and all that they depend on, each after the names that `before` gives for it."""
    done: dict[str, bool] = {}
    stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(roots))]
    while stack:
        name, pending = stack[-1]
        for other in pending:
            if other not in done:
                done[other] = False
                stack.append((other, iter(before(other))))
                break
            if not done[other]:
                raise InvalidModelError(f"node {other!r} depends on itself")
        else:
            stack.pop()
            if name is not None:
                done[name] = True
                yield name
