"""The walk over a model's nodes, through its subgraphs and functions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

from mnnconv.errors import InvalidModelError, MnnconvError, Problem, UnsupportedError
from mnnconv.frontends.onnx import standard
from mnnconv.frontends.onnx.forks import Arm, Fork, choose
from mnnconv.frontends.onnx.model import Body, Function, Model, Node, Reference, Unreadable
from mnnconv.frontends.onnx.narrow import NarrowTypes
from mnnconv.frontends.onnx.ops import translates
from mnnconv.frontends.onnx.ops.table import UnknownOption
from mnnconv.frontends.registry import ProblemCollector
from mnnconv.ir import Value, named

# Each fork translates the rest of its graph twice, so their number bounds the work.
MAX_FORKS = 64
MAX_DEPTH = 48

# What Python raises when an input is left out, or an attribute has the wrong type or length.
_MISUSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Incomplete(Exception):
    """A graph has no results, for reasons that are already in the `ProblemCollector`."""


class _Failed:
    def __getattr__(self, name: str) -> NoReturn:
        raise Incomplete


#: The result of a node that is unsupported, or that reads such a result. A translation ends when it looks at it.
FAILED = _Failed()


@dataclass(frozen=True)
class Scope:
    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the function call that this is inside
    calls: tuple[Node, ...] = ()  # the calls that this is inside
    hidden: bool = False  # whether the last is of a standard function, whose nodes are not the user's
    depth: int = 0

    def label(self, node: Node) -> str:
        return "/".join(n.name for n in (self.calls if self.hidden else (*self.calls, node)))

    def inner(self, values: Mapping[str, Any]) -> Scope:
        return replace(self, values=self.values.new_child(dict(values)))

    def read(self, name: str) -> Any:
        try:
            return self.values[name] if name else None
        except KeyError:
            raise InvalidModelError(f"nothing computes the tensor {name!r}") from None


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute as a function of its inputs."""

    translator: Translator
    body: Body
    scope: Scope

    def __call__(self, *arguments: Any) -> list[Any]:
        names = self.body.inputs
        if len(arguments) != len(names):
            names = tuple(name for name in names if name not in self.body.constants)
        if len(arguments) != len(names):
            raise InvalidModelError(f"a subgraph with {len(names)} inputs is given {len(arguments)}")
        results = self.translator.enter(self.body, self.scope, dict(zip(names, arguments, strict=True)))
        if kind := next(filter(None, map(self.translator.narrow.kind, results)), None):
            raise UnsupportedError(f"a subgraph that gives tensors of {kind}")
        return results

    def first_supported(self, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        """The result of `first`; or, if that is unsupported, of `second`, as if `first` had not been tried."""
        problems = self.translator.collector.problems
        count = len(problems)
        with suppress(UnsupportedError, Incomplete):
            return first()
        del problems[count:]
        return second()


class Translator:
    def __init__(self, model: Model) -> None:
        self.collector = ProblemCollector()
        self.narrow = NarrowTypes()
        self._model = model
        self._forks = 0

    def translate(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """The main graph's `outputs` from `inputs`. Raises `Incomplete` or `Fork` if it cannot give them."""
        graph = self._model.graph
        for name, value in graph.constants.items():
            if isinstance(value, Value):
                value.name = name
        entered = {name: self.narrow.entered(x) for name, x in inputs.items()}
        scope = Scope(ChainMap({}, entered, dict(graph.constants)), self._model.opsets)
        return self._run(graph.schedule(outputs, inputs), scope, outputs, frozenset(inputs))

    def enter(self, body: Body, outer: Scope, arguments: Mapping[str, Any]) -> list[Any]:
        if outer.depth >= MAX_DEPTH:
            raise InvalidModelError(f"functions and subgraphs nest more than {MAX_DEPTH} deep")
        scope = replace(outer.inner({**body.constants, **arguments}), depth=outer.depth + 1)
        return self._run(body.schedule(body.outputs), scope, body.outputs, frozenset())

    def _run(self, nodes: Sequence[Node], scope: Scope, outputs: Sequence[str], cut: frozenset[str]) -> list[Any]:
        """`cut` names the values that are given from outside, although a node computes them too."""
        for position, node in enumerate(nodes):
            try:
                self._bind(node, self._visit(node, scope), scope, cut)
            except Fork as fork:
                return self._fork(fork, nodes[position:], scope, outputs, cut)
        results = [scope.read(name) for name in outputs]
        unreadable = [Problem(y.reason, name) for name, y in zip(outputs, results, strict=True) if _unreadable(y)]
        self.collector.problems += unreadable
        if unreadable or any(y is FAILED for y in results):
            raise Incomplete
        return results

    def _fork(
        self, fork: Fork, nodes: Sequence[Node], scope: Scope, outputs: Sequence[str], cut: frozenset[str]
    ) -> list[Any]:
        """The first of `nodes` forked, so the others are translated once for each of its arms."""
        self._forks += 1
        if self._forks > MAX_FORKS:
            self.collector.problems.append(Problem(fork.refusal(), nodes[0].name))
            raise Incomplete

        def rest(arm: Arm) -> list[Any]:
            own = scope.inner({})
            try:
                self._bind(nodes[0], arm(), own, cut)
            except Fork as again:
                return self._fork(again, nodes, own, outputs, cut)
            return self._run(nodes[1:], own, outputs, cut)

        try:
            with named(scope.label(nodes[0])):
                return choose(fork.condition, *(partial(rest, arm) for arm in fork.arms))
        except Fork as wider:
            wider.node = fork.node or nodes[0].name
            raise
        except UnsupportedError as error:
            self.collector.problems += [Problem(p.reason, nodes[0].name) for p in error.problems]
            raise Incomplete from None

    @staticmethod
    def _bind(node: Node, results: Sequence[Any], scope: Scope, cut: frozenset[str]) -> None:
        if any(node.outputs[len(results) :]):
            raise InvalidModelError(f"node {node.name!r} ({node.op}) has more outputs than the op gives")
        for name, result in zip(node.outputs, results, strict=False):
            if name and name not in cut:
                scope.values[name] = result
                if scope.depth == 0 and isinstance(result, Value) and not result.name:
                    result.name = name

    def _visit(self, node: Node, scope: Scope) -> Sequence[Any]:
        with self.collector.node(scope.label(node), node.op):
            inputs = [scope.read(name) for name in node.inputs]
            attributes = _resolved(node.attributes, scope.attributes)
            unreadable = [x for x in (*inputs, *attributes.values()) if _unreadable(x)]
            if unreadable:
                self._collect_problems(node, scope)
                raise UnsupportedError(f"{node.op}: {unreadable[0].reason}")
            try:
                if not any(x is FAILED for x in inputs):
                    return self._apply(node, scope, inputs, attributes)
            except Incomplete:
                pass
            except UnknownOption as error:
                raise UnsupportedError(f"{node.op}: {error}") from None
            except _MISUSE as error:
                raise InvalidModelError(f"its inputs or attributes are wrong: {error}") from error
            self._collect_problems(node, scope)
        return [FAILED] * len(node.outputs)

    def _apply(self, node: Node, scope: Scope, inputs: list[Any], attributes: dict[str, Any]) -> Sequence[Any]:
        opset = _opset(node, scope)
        attributes = {k: Subgraph(self, v, scope) if isinstance(v, Body) else v for k, v in attributes.items()}
        if function := self._model.functions.get(node.op):
            if any(call.op == node.op for call in scope.calls):
                raise InvalidModelError("the function calls itself")
            return self._call(function, replace(scope, calls=(*scope.calls, node)), inputs, attributes)
        standard.check_opset(node, opset)
        if standard.needs_body(node, opset):
            if kind := next(filter(None, map(self.narrow.kind, inputs)), None):
                raise UnsupportedError(f"{node.op}: tensors of {kind} are not supported")
            function = standard.function_of(node, opset, inputs, attributes)
            caller = scope if scope.hidden else replace(scope, calls=(*scope.calls, node), hidden=True)
            return self._call(function, caller, inputs, attributes)
        return self.narrow.apply(node.op, inputs, attributes, lambda given: _translate(node, opset, given, attributes))

    def _call(self, function: Function, caller: Scope, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
        if any(inputs[len(function.body.inputs) :]):
            raise InvalidModelError("it has more inputs than its function")
        opsets, attributes = {**caller.opsets, **function.opsets}, {**function.defaults, **attributes}
        scope = replace(caller, values=ChainMap(), opsets=opsets, attributes=attributes)
        arguments = dict.fromkeys(function.body.inputs) | dict(zip(function.body.inputs, inputs, strict=False))
        return self.enter(function.body, scope, arguments)

    def _collect_problems(self, node: Node, scope: Scope) -> None:
        """Record the problems of a node, and of the nodes inside it, that show without their inputs."""
        pending, seen = [(node, scope)], set()
        while pending:
            node, scope = pending.pop()
            bodies = [(body, scope) for body in node.bodies]
            with self.collector.node(scope.label(node), node.op):
                if function := self._model.functions.get(node.op):
                    opsets = {**scope.opsets, **function.opsets}
                    bodies.append((function.body, replace(scope, opsets=opsets, calls=(*scope.calls, node))))
                else:
                    _check_without_inputs(node, _opset(node, scope))
            for body, inner in bodies:
                if body not in seen:
                    seen.add(body)
                    pending += [(member, inner) for member in reversed(body.schedule(body.outputs))]


def _translate(node: Node, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Sequence[Any]:
    given = max((i + 1 for i, x in enumerate(inputs) if x is not None), default=0)
    translates.check_inputs(node.op, inputs[:given])
    translates.check_attributes(node.op, attributes)
    used = max((i + 1 for i, name in enumerate(node.outputs) if name), default=0)
    opset = attributes.get("opset", opset)  # QLinearSoftmax says which Softmax it stands for
    result = translates.translate(
        node.op, inputs[:given], attributes, opset=opset, outputs=used, slots=len(node.outputs)
    )
    return result if isinstance(result, tuple) else [result]


def _check_without_inputs(node: Node, opset: int) -> None:
    """Checks the op, its attributes' names, and those of their values that its translation reads before any input."""
    standard.check_opset(node, opset)
    if standard.needs_body(node, opset):
        return
    translates.check(node.op, node.attributes)
    if not any(isinstance(value, Body | Reference) for value in node.attributes.values()):
        try:
            with suppress(Incomplete, MnnconvError, *_MISUSE):
                _translate(node, opset, [FAILED if name else None for name in node.inputs], node.attributes)
        except UnknownOption as error:
            raise UnsupportedError(f"{node.op}: {error}") from None


def _unreadable(value: Any) -> bool:
    return isinstance(value, Unreadable)


def _opset(node: Node, scope: Scope) -> int:
    if not node.domain and "" not in scope.opsets:
        raise InvalidModelError("the model does not say which opset it uses")
    return scope.opsets.get(node.domain, 1)


def _resolved(attributes: Mapping[str, Any], callers: Mapping[str, Any]) -> dict[str, Any]:
    """With references replaced. One to an attribute that the caller left out is left out too."""
    values = {key: callers.get(v.name) if isinstance(v, Reference) else v for key, v in attributes.items()}
    return {key: value for key, value in values.items() if value is not None}
