"""Which nodes some results need, down to single arguments of calls, conditionals and loops.

Graphs that were traced for training return many tensors that only gradients read, and check their inputs with
strings and assertions. Leaving those out first means that they need no translation.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from mnnconv.errors import InvalidModelError
from mnnconv.frontends.tensorflow.nodes import CALLS, CONDITIONALS, LOOPS, PASS_THROUGH, Function, Node, in_order

# The ops that read only some of their inputs. A TensorArray's contents travel with its flow, not its handle.
_READS = {
    **dict.fromkeys([*PASS_THROUGH, "StatelessRandomUniform", "StatelessRandomUniformV2"], slice(1)),
    **{
        f"TensorArray{op}V3": slice(1, None) for op in ("Read", "Write", "Gather", "Scatter", "Concat", "Size", "Split")
    },
    **dict.fromkeys(("Merge", "Exit"), slice(0)),  # refused where they are left over, and may close a cycle
}
_JOINS = {"TensorArrayConcatV3": 1, "TensorListConcat": 0, "TensorListConcatV2": 0}


@dataclass(slots=True)
class Step:
    """A node, the positions of the inputs that it needs, and those of the outputs that are needed.

    `joined` are the outputs that are lists whose items get concatenated, and so may differ in length.
    """

    node: Node
    reads: set[int] = field(default_factory=set)
    wanted: set[int] = field(default_factory=set)
    joined: set[int] = field(default_factory=set)


def plan(function: Function, wanted: Iterable[int]) -> list[Step]:
    """The steps to the results at those positions, in order."""
    wanted = list(wanted)
    steps, _ = _mark(function, wanted)
    given = set(function.parameters)

    def before(name: str) -> list[str]:
        step = steps[name]
        return [ref.node for i, ref in enumerate(step.node.inputs) if i in step.reads and ref not in given]

    roots = [function.results[i].node for i in wanted if function.results[i] not in given]
    ordered = [steps[name] for name in in_order(roots, before)]
    for step in ordered:
        if _JOINS.get(step.node.op) in step.reads:
            source = function.origin(step.node.inputs[_JOINS[step.node.op]])
            if source not in given:
                steps[source.node].joined.add(source.output)
    return ordered


def parameters_read(function: Function, wanted: Collection[int]) -> frozenset[int]:
    """The positions of the parameters that those results depend on."""
    return _mark(function, wanted)[1]


def _mark(function: Function, wanted: Collection[int]) -> tuple[dict[str, Step], frozenset[int]]:
    if any(position >= len(function.results) for position in wanted):
        raise InvalidModelError("a node reads a result that its function does not return")
    positions = {ref: position for position, ref in enumerate(function.parameters)}
    steps: dict[str, Step] = {}
    read: set[int] = set()
    pending = [function.results[position] for position in wanted]
    for ref in pending:
        if ref in positions:
            read.add(positions[ref])
            continue
        step = steps.get(ref.node) or steps.setdefault(ref.node, Step(function.nodes[ref.node]))
        if ref.output not in step.wanted:
            step.wanted.add(ref.output)
            fresh = sorted(set(_inputs_for(step.node, ref.output)) - step.reads)
            step.reads.update(fresh)
            pending += [step.node.inputs[position] for position in fresh]
    return steps, frozenset(read)


def _sources(function: Function, result: int) -> frozenset[int]:
    if result not in function.sources:
        function.sources[result] = parameters_read(function, [result])
    return function.sources[result]


def _inputs_for(node: Node, output: int) -> Iterable[int]:
    every = range(len(node.inputs))
    if node.op == "IdentityN":
        return every[output : output + 1]
    if node.op not in CALLS and node.op not in CONDITIONALS and node.op not in LOOPS:
        return every[_READS.get(node.op, slice(None))]
    first = int(node.op in CONDITIONALS)
    if any(first + len(function.parameters) != len(every) for function in node.functions):
        raise InvalidModelError(f"node {node.name!r} ({node.op}) passes its function the wrong number of arguments")
    if node.op in LOOPS:
        return _variables_for(node, output)
    return [*range(first), *(first + i for function in node.functions for i in _sources(function, output))]


def _variables_for(loop: Node, output: int) -> set[int]:
    """A loop's result depends on what the condition reads, and on all that feeds either of them in any iteration."""
    condition, body = loop.functions[0], loop.functions[-1]
    if not output < len(body.results) == len(body.parameters):
        raise InvalidModelError(f"the body of the loop {loop.name!r} does not return its variables")
    needed = {output, *_sources(condition, 0)}
    pending = list(needed)
    for position in pending:
        pending += _sources(body, position) - needed
        needed |= _sources(body, position)
    return needed
