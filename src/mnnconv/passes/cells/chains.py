"""Joins unrolled steps, each of which hands its states to the next, into one op over the sequence.

The joined op needs all its inputs before it gives any output, so the steps of a decoder that reads its own output must
stay apart. Every value has a level: that of its highest input, or one more for a chain. A step joins a chain only if
its input lies below the chain's level, and sorting by level then puts every input before its reader.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from mnnconv.ir import Const, Graph, Node, Value, build, named, ops, replay
from mnnconv.passes.cells.steps import record_replacements
from mnnconv.passes.duplicates import same_bits
from mnnconv.passes.operands import is_zero


def join_steps(graph: Graph) -> Graph:
    levels, chains = _find_chains(graph)
    if all(len(chain) == 1 for chain in chains.values()):
        return graph
    mapping: dict[Value, Value] = {}
    for node in sorted(graph.nodes, key=lambda node: (levels[node], node not in chains)):
        if len(chain := chains.get(node, [])) < 2:
            replay([node], mapping)
        elif node is chain[0]:
            with named(node.name):
                _join(chain, mapping)
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})


def _find_chains(graph: Graph) -> tuple[dict[Node | None, int], dict[Node, list[Node]]]:
    uses = graph.use_counts()
    levels: dict[Node | None, int] = {None: 0}
    chains: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        levels[node] = max((levels[x.node] for x in node.inputs), default=0)
        if not isinstance(node.op, ops.Recurrent) or node.types[0].shape[:2] != (1, 1):
            continue
        before = node.inputs[-1].node
        chain = chains.get(before, []) if before else []
        if (
            chain
            and chain[-1] is before
            and levels[node.inputs[0].node] < levels[before]
            and _follows(node, chain, uses)
        ):
            chain.append(node)
            chains[node] = chain
        else:
            levels[node] += 1
            chains[node] = [node]
    return levels, chains


def _follows(node: Node, chain: Sequence[Node], uses: Counter[Value]) -> bool:
    before = chain[-1]
    states = before.outputs[1:]
    count = len(states)
    # The joined op gives `h` for every step, but `c` only for the last.
    if node.op != before.op or node.inputs[-count:] != states or any(uses[c] > 1 for c in states[1:]):
        return False
    weights = list(zip(node.inputs[1:-count], before.inputs[1:-count], strict=True))
    if len(chain) == 1 and is_zero(before.inputs[-count]):
        del weights[1]  # the recurrent weights of a first step from a zero state do not matter
    return node.inputs[0].shape == before.inputs[0].shape and all(_same(a, b) for a, b in weights)


def _same(a: Value, b: Value) -> bool:
    return isinstance(a, Const) and isinstance(b, Const) and same_bits(a.array, b.array)


def _join(chain: Sequence[Node], mapping: dict[Value, Value]) -> None:
    first, last = chain[0], chain[-1]
    count = len(first.types) - 1
    x = build.concat([mapping.get(step.inputs[0], step.inputs[0]) for step in chain], 0)
    y, *finals = first.op.apply(x, *last.inputs[1:-count], *(mapping.get(s, s) for s in first.inputs[-count:]))
    for t, step in enumerate(chain):
        record_replacements(mapping, step.outputs[:2], [y.slice(0, t, t + 1), build.take(y, t)])
    record_replacements(mapping, last.outputs[1:], finals)
