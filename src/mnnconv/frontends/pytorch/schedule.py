"""Which nodes a result needs. An exported graph may change tensors in place, and through their views."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from mnnconv.frontends.pytorch.ops import translates
from mnnconv.frontends.pytorch.program import Node, names_in

# These say what export assumed, or print. PyTorch gives no answer where one fails.
_CHECKS = ("aten._assert_", "aten.sym_constrain_range", "aten._print", "profiler.")
_OPERATORS_IN_PLACE = {f"aten.__i{name}__": f"aten.__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}


def functional(op: str) -> str:
    """The op that gives as a new tensor what `op` leaves in its first argument. That is `op` if it leaves nothing."""
    in_place = op.startswith("aten.") and op.endswith("_") and not op.endswith("__")
    return op[:-1] if in_place else _OPERATORS_IN_PLACE.get(op, op)


def target_of(node: Node) -> object:
    """The argument whose elements the node overwrites, if any. Some ops in place change only a tensor's shape."""
    op = functional(node.op)
    if op != node.op and op not in translates.views and op != "aten.resize":
        return node.inputs[0]
    return node.attributes.get("out")


class Schedule:
    """Tensors that may share memory form a group, and whatever writes to a group matters to all that read it later.

    The tensors that are `given` come from outside, so each starts a group.
    """

    def __init__(self, nodes: Sequence[Node], given: Collection[str] = ()) -> None:
        self._nodes = [node for node in nodes if not node.op.startswith(_CHECKS)]
        self._given = given
        self._read = {name for node in nodes for name in node.reads}
        self._groups: dict[str, str] = {}
        for node in self._nodes:
            shared = self._written(node) or self._groups_of(names_in(node.inputs[:1] if _may_be_view(node) else ()))
            self._groups |= {y: min(shared) for y in node.outputs if shared and y not in given}

    def entangled(self, lasting: Iterable[str]) -> set[str]:
        """The tensors at which the graph cannot be cut: an older one in their group is in use while it is written to.

        `lasting` are those that are read after the last node.
        """
        last_reads = {name: step for step, node in enumerate(self._nodes) for name in node.reads}
        last_reads |= dict.fromkeys(lasting, len(self._nodes))
        last_writes = {group: step for step, node in enumerate(self._nodes) for group in self._written(node)}
        in_use_until: dict[str, int] = {}
        found = set()
        for step, node in enumerate(self._nodes):
            members = [y for y in node.outputs if y in self._groups]
            if members:
                group = self._groups[members[0]]
                older = in_use_until.get(group, last_reads.get(group, 0))
                if last_writes.get(group, -1) >= step and (older > step or len(members) > 1):
                    found.update(members)
                in_use_until[group] = max(older, *(last_reads.get(y, 0) for y in members))
        return found

    def needed(self, wanted: Iterable[str]) -> list[Node]:
        """The nodes that compute `wanted` or change it, in order."""
        names = set(wanted)
        live, kept = self._groups_of(names), []
        for node in reversed(self._nodes):
            if any(y in names and y not in self._given for y in node.outputs) or self._written(node) & live:
                kept.append(node)
                names.update(node.reads)
                live |= self._groups_of(node.reads)
        return kept[::-1]

    def _groups_of(self, names: Iterable[str]) -> set[str]:
        return {self._groups.get(name, name) for name in names}

    def _written(self, node: Node) -> set[str]:
        """An unknown op without results, or a custom one whose results are not read, may change any argument."""
        unread = not any(node.outputs) if node.op.startswith("aten.") else self._read.isdisjoint(node.outputs)
        if unread and node.overload and node.op not in translates:
            return self._groups_of(node.reads)
        return self._groups_of(names_in(target_of(node)))


def _may_be_view(node: Node) -> bool:
    op = functional(node.op)
    return op in translates.views or not translates.find(op, node.overload, node.attributes)
