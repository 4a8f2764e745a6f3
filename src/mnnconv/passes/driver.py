"""The one rule driver: local rules, tried on each node in order, and again on the nodes that they make."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from mnnconv.ir import Graph, Node, Op, Value, ancestors, replay, rewrite
from mnnconv.ir.value import serials
from mnnconv.passes.duplicates import Duplicates

log = logging.getLogger(__name__)

Replacement = Value | Sequence[Value] | None

# How many times in a row a replacement is itself replaced. The next sweep takes up what is left.
MAX_CASCADE = 12


@dataclass(frozen=True)
class Rule:
    """`replace` gives values equal to the outputs of a node whose op is one of `roots`, or None."""

    roots: tuple[type[Op], ...]
    replace: Callable[[Node], Replacement]


def rule(*roots: type[Op]) -> Callable[[Callable[[Node], Replacement]], Rule]:
    return lambda replace: Rule(roots, replace)


def run(graph: Graph, rules: Sequence[Rule], sweeps: int = 4) -> Graph:
    """Apply `rules` and merge duplicates until nothing changes, for at most `sweeps` sweeps."""
    for _ in range(sweeps):
        sweep = _Sweep(rules)
        before, graph = graph, rewrite(graph, sweep)
        report("rules", before, graph, sweep.fired)
        if graph is before:
            break
    return graph


def report(stage: str, before: Graph, after: Graph, fired: Counter[str] | None = None) -> None:
    """Log what a stage did, if it did anything."""
    if after is not before and log.isEnabledFor(logging.DEBUG):
        counts = (sum(1 for _ in graph.all_nodes()) for graph in (before, after))
        detail = ", ".join(f"{name} x{count}" for name, count in fired.most_common()) if fired else ""
        log.debug("%s: %d -> %d nodes%s", stage, *counts, detail and f" ({detail})")


class _Sweep:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.by_op: dict[type[Op], list[Rule]] = {}
        self.duplicates = Duplicates()
        self.depth = 0
        self.fired: Counter[str] = Counter()

    def __call__(self, node: Node) -> Replacement:
        start = next(serials)
        result = self._replacement(node)
        if result is None:
            return None
        values = [result] if isinstance(result, Value) else list(result)
        made = list(ancestors(values, stop=lambda x: x.serial < start))
        for new in made:
            for y in new.outputs:
                y.uses = 0
        _change_uses(values, 1)
        _change_uses(node.inputs, -1)
        if not made or self.depth == MAX_CASCADE:
            return values
        mapping: dict[Value, Value] = {}
        self.depth += 1
        replay(made, mapping, self)
        self.depth -= 1
        return [mapping.get(y, y) for y in values]

    def _replacement(self, node: Node) -> Replacement:
        kind = type(node.op)
        if kind not in self.by_op:
            self.by_op[kind] = [each for each in self.rules if issubclass(kind, each.roots)]
        for each in self.by_op[kind]:
            if (result := each.replace(node)) is not None:
                self.fired[each.replace.__name__] += 1
                return result
        if (result := self.duplicates.merge(node)) is not None:
            self.fired["merge_duplicates"] += 1
        return result


def _change_uses(values: Iterable[Value], change: int) -> None:
    """Add or remove a reader of each value, and likewise for the inputs of nodes that become live or dead."""
    pending = list(values)
    while pending:
        x = pending.pop()
        x.uses += change
        became_live = change > 0 and x.uses == 1
        became_dead = change < 0 and x.uses == 0 and x.node is not None and len(x.node.types) == 1
        if became_live or became_dead:
            pending += x.inputs
