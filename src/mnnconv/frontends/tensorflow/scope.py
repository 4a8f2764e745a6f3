"""Translates the nodes of a function in order, and continues past those that are not supported."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mnnconv.errors import InvalidModelError, MnnconvError, Problem, UnsupportedError
from mnnconv.frontends.registry import ProblemCollector
from mnnconv.frontends.tensorflow.nodes import CALLS, CONDITIONALS, LOOPS, PASS_THROUGH, Function, Ref
from mnnconv.frontends.tensorflow.reachability import Step, plan
from mnnconv.frontends.tensorflow.table import Symbolic, translates
from mnnconv.ir import Value

_UNFROZEN = "the graph is not frozen: its weights are in a checkpoint; freeze it, or convert a SavedModel"
_INSIDE = "a tensor inside a TF 1 loop or conditional cannot be an input or an output"
_CUT = "name the tensor that it leads to with --inputName"
_REFUSALS = {
    **dict.fromkeys(("Variable", "VariableV2", "VarHandleOp"), _UNFROZEN),
    **dict.fromkeys(("Merge", "Exit"), _INSIDE),
    **{
        op: f"op {op} reads or decodes data, which an .mnn file cannot; {_CUT}"
        for op in ("DecodeJpeg", "DecodePng", "DecodeImage", "DecodeWav", "ParseExample", "ParseExampleV2", "ReadFile")
    },
}
# These take any argument, whether it is symbolic or has failed.
_STRUCTURAL = CALLS | CONDITIONALS | LOOPS | {"IdentityN"}


@dataclass(frozen=True, eq=False)
class Failure:
    """Stands for a tensor that could not be translated. It matters only if a result depends on it."""

    problems: Sequence[Problem] = ()
    causes: Sequence[Failure] = ()


def failure_among(values: Iterable[Any]) -> Failure | None:
    failures = [value for value in values if isinstance(value, Failure)]
    return Failure(causes=failures) if failures else None


class Blocked(Exception):
    """Ends the tracing of a conditional or a loop in which something has failed."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def raise_if_failed(values: Iterable[Any]) -> None:
    if failure := failure_among(values):
        raise Blocked(failure)


def check(values: Iterable[Any]) -> None:
    """Raise with every problem that any of `values` depends on, the earliest in the graph first."""
    pending = [value for value in values if isinstance(value, Failure)]
    seen = set(pending)
    for failure in pending:
        fresh = [cause for cause in dict.fromkeys(failure.causes) if cause not in seen]
        seen.update(fresh)
        pending += fresh
    if pending:
        raise UnsupportedError(dict.fromkeys(problem for failure in pending[::-1] for problem in failure.problems))


@dataclass(frozen=True)
class Scope:
    """Where a function is being translated. Only the model's own graph has tensors that a user can name."""

    prefix: str = ""
    names_values: bool = False
    #: Names that a signature has given to other tensors.
    reserved: Collection[str] = field(default_factory=frozenset)

    def call(self, function: Function, arguments: Sequence[Any], wanted: Iterable[int]) -> dict[int, Any]:
        """The results at the `wanted` positions. An argument that they do not depend on may be None."""
        wanted = sorted(wanted)
        values: dict[Ref, Any] = dict(zip(function.parameters, arguments, strict=True))
        for step in plan(function, wanted):
            inputs = [values[ref] if i in step.reads else None for i, ref in enumerate(step.node.inputs)]
            for output, value in self._run(step, inputs).items():
                ref = Ref(step.node.name, output)
                values[ref] = value
                if self.names_values and isinstance(value, Value) and str(ref) not in self.reserved:
                    value.name = value.name or str(ref)
        return {position: values[function.results[position]] for position in wanted}

    def call_or_raise(self, function: Function, arguments: Sequence[Any], wanted: Iterable[int]) -> dict[int, Any]:
        """`call`, but a failed result raises `Blocked`: a subgraph cannot be built from it."""
        results = self.call(function, arguments, wanted)
        raise_if_failed(results.values())
        return results

    def _run(self, step: Step, inputs: list[Any]) -> dict[int, Any]:
        node = step.node
        if node.op in PASS_THROUGH and inputs:
            outputs = 2 if node.op == "Switch" else 1
            if max(step.wanted) >= outputs:
                raise InvalidModelError(f"node {node.name!r} ({node.op}) has no output {max(step.wanted)}")
            return dict.fromkeys(step.wanted, inputs[0])
        collector = ProblemCollector()
        with collector.node(self.prefix + node.name, node.op):
            try:
                return _pick(self._translate(step, inputs), step.wanted)
            except MnnconvError:
                raise
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                # A GraphDef does not say what kind each attribute is, so a damaged one can hold anything.
                raise InvalidModelError(f"its inputs or attributes are wrong: {error}") from error
        return dict.fromkeys(step.wanted, Failure(collector.problems, [x for x in inputs if isinstance(x, Failure)]))

    def _translate(self, step: Step, inputs: list[Any]) -> Any:
        node = step.node
        if node.op in _REFUSALS:
            raise UnsupportedError(_REFUSALS[node.op])
        if node.op in _STRUCTURAL:
            own_nodes = node.op != "IdentityN" and node.name in node.functions[0].nodes  # as in TF 1
            inner = Scope(self.prefix if own_nodes else f"{self.prefix}{node.name}/")
            return translates.translate(node.op, inputs, node.attributes, scope=inner, step=step)
        symbolic = next((x for x in inputs if isinstance(x, Symbolic)), None)
        if failure := failure_among(inputs):
            known = [kind.ops for kind in Symbolic.__subclasses__() if node.op in kind.ops]
            (translates if node.op in translates or not known else known[0]).check(node.op, node.attributes)
            return dict.fromkeys(step.wanted, failure)
        if symbolic and node.op not in symbolic.ops:
            raise UnsupportedError(f"op {node.op} is not supported on {symbolic.what}")
        table = symbolic.ops if symbolic else translates
        return table.translate(node.op, inputs, node.attributes, step=step)


def _pick(results: Any, wanted: Collection[int]) -> dict[int, Any]:
    """A translation returns its one output, a sequence of them, or those that are wanted by position."""
    if not isinstance(results, Mapping):
        results = dict(enumerate(results if isinstance(results, tuple | list) else [results]))
    if missing := sorted(output for output in wanted if output not in results):
        raise UnsupportedError(f"output {missing[0]} does not exist, or is of use only in training")
    return {output: results[output] for output in sorted(wanted)}
