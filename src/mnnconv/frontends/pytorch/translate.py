"""The walk over a program's nodes. An op without a translation is replaced by PyTorch's decomposition of it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.extras import install_extra
from mnnconv.frontends.pytorch.ops import translates
from mnnconv.frontends.pytorch.ops.spectral import PART_BY_PART, Complex, as_pairs, translates_complex
from mnnconv.frontends.pytorch.ops.table import RENAMED, cast
from mnnconv.frontends.pytorch.program import MALFORMED, Body, Meta, Node, Ref, names_in, substituted
from mnnconv.frontends.pytorch.schedule import Schedule, functional, target_of
from mnnconv.frontends.pytorch.tensors import Tensor, View, current
from mnnconv.frontends.registry import ProblemCollector
from mnnconv.ir import F32, I32, I64, Const, Type, Value, as_value
from mnnconv.ir.types import require

_NUMBERS = {"bool": bool, "int64": int, "float32": float}


@dataclass
class Scope:
    """The `Tensor` or the number that each name of one graph stands for."""

    metas: Mapping[str, Meta]
    entries: dict[str, Any] = field(default_factory=dict)
    #: What each held when it was defined, before any change in place.
    defined: dict[str, Any] = field(default_factory=dict)

    def define(self, name: str, x: Any) -> None:
        """A name keeps what it was given first, as an input at a cut does."""
        if name and name not in self.entries:
            meta = self.metas[name]
            entry = x if isinstance(x, Tensor) else _number(x, meta) if meta.number is not None else Tensor(x)
            self.entries[name], self.defined[name] = entry, current(entry)

    def entry(self, argument: Any) -> Any:
        if isinstance(argument, Ref) and argument.name not in self.entries:
            raise InvalidModelError(f"nothing computes the tensor {argument.name!r}")
        return self.entries[argument.name] if isinstance(argument, Ref) else argument

    def read(self, argument: Any) -> Any:
        return substituted(argument, lambda x: current(self.entry(x)))


def constant_of(array: np.ndarray, name: str = "") -> Value | Complex:
    return (
        Complex(Const(array.real.copy()), Const(array.imag.copy())) if array.dtype.kind == "c" else Const(array, name)
    )


def as_tensor(x: Any) -> Value:
    """A result of a graph."""
    if isinstance(x, Complex):
        raise UnsupportedError("a complex result is not supported; return torch.view_as_real of it")
    return as_value(x)


class Translator:
    def __init__(self) -> None:
        self.collector = ProblemCollector()

    def run(self, nodes: Sequence[Node], scope: Scope, wanted: Collection[str]) -> None:
        """The results of an unsupported node become stand-ins, so that the nodes after it are checked too."""
        used = {*wanted, *(name for node in nodes for name in node.reads)}
        for node in nodes:
            with self.collector.node(node.name, node.op):
                try:
                    self._visit(node, scope, used, decomposed=False)
                except MALFORMED as error:
                    raise InvalidModelError(f"its arguments are wrong: {error!r}") from error
            for name in node.outputs:
                if name in used and name not in scope.entries:
                    scope.define(name, _stand_in(scope.metas[name]))

    def _subgraph(self, body: Body, *arguments: Any) -> list[Value]:
        scope, wanted = Scope(body.metas), list(names_in(body.outputs))
        for name, x in zip(body.inputs, arguments, strict=True):
            scope.define(name, x)
        self.run(Schedule(body.nodes).needed([*wanted, *body.inputs]), scope, wanted)
        if any(scope.read(Ref(name)) is not scope.defined[name] for name in body.inputs if name):
            raise UnsupportedError("a branch or a loop that changes its operands in place is not supported")
        return [as_tensor(y) for y in scope.read(body.outputs)]

    def _visit(self, node: Node, scope: Scope, used: Collection[str], *, decomposed: bool) -> None:
        target = scope.entry(target_of(node))
        if node.op == "aten.copy_" and target.coincides(scope.entry(node.attributes["src"])):
            scope.define(node.outputs[0], target)
            return
        pure = replace(
            node, op=functional(node.op), attributes={k: x for k, x in node.attributes.items() if k != "out"}
        )
        count = max((i + 1 for i, name in enumerate(node.outputs) if name in used), default=1)
        if translation := self._translation(pure, scope, count, used):
            results = _results(pure, scope, translation)
        elif decomposed:
            raise UnsupportedError(f"it decomposes into {node.op}, which is not supported")
        else:
            results = self._decomposed(pure, scope, count)
        if isinstance(target, Tensor):
            target.write(current(results[0]))
            results = [target]
        if any(name in used for name in node.outputs[len(results) :]):
            raise UnsupportedError(
                f"{node.op}: only its first {len(results)} of {len(node.outputs)} results can be used"
            )
        for name, result in zip(node.outputs, results, strict=False):
            scope.define(name, result)

    def _translation(
        self, node: Node, scope: Scope, count: int, used: Collection[str]
    ) -> Callable[[Any], list[Any]] | None:
        """The node's results as a function of its first argument, each in its recorded dtype."""
        metas = [scope.metas.get(name) for name in (*node.outputs, *node.reads)]
        has_complex = any(meta and meta.is_complex for meta in metas)
        table = translates_complex if has_complex else translates
        name, by_parts = table.find(node.op, node.overload, node.attributes), False
        if has_complex and not name and (node.op in PART_BY_PART or node.op in translates.views):
            table, by_parts = translates, True
            name = table.find(node.op, node.overload, node.attributes)
        if not name or not any(node.outputs):
            return None
        others = [partial(self._subgraph, x) if isinstance(x, Body) else scope.read(x) for x in node.inputs[1:]]
        attributes = {RENAMED.get(key, key): scope.read(x) for key, x in node.attributes.items()}
        first = node.inputs[0]
        recorded = [metas[i] if i == 0 or y in used else None for i, y in enumerate(node.outputs)]
        meta = scope.metas[first.name] if isinstance(first, Ref) else None
        context = {"result": recorded[0] and recorded[0].type, "meta": meta, "outputs": count}

        def translated(x: Any) -> list[Any]:
            x = partial(self._subgraph, x) if isinstance(x, Body) else x
            results = table.translate(name, [x, *others], attributes, **context)
            return list(results) if isinstance(results, list | tuple) else [results]

        def conformed(x: Any) -> list[Any]:
            if by_parts:
                real, imag = substituted(x, lambda z: Complex.of(z).real), substituted(x, lambda z: Complex.of(z).imag)
                return list(map(Complex, translated(real), translated(imag)))
            return [_conformed(node, y, meta) for y, meta in zip(translated(x)[:count], recorded, strict=False)]

        return conformed

    def _decomposed(self, node: Node, scope: Scope, count: int) -> list[Any]:
        if not node.op.startswith("aten."):
            raise UnsupportedError(f"op {node.op} is not supported")
        if importlib.util.find_spec("torch") is None:
            raise UnsupportedError(f"op {node.op} needs PyTorch's decomposition: {install_extra('torch')}")
        from mnnconv.frontends.pytorch.decomposition import decompose

        body, constants = decompose(node, scope.metas, {name: scope.read(Ref(name)) for name in node.reads})
        inner, outputs = Scope(body.metas), body.outputs[:count]
        for name, outer in zip(body.inputs, dict.fromkeys(node.reads), strict=True):
            inner.entries[name] = scope.entries[outer]
        for name, array in constants.items():
            inner.define(name, constant_of(array))
        nodes = Schedule(body.nodes).needed([*names_in(outputs), *body.inputs])
        used = {*names_in(outputs), *(name for part in nodes for name in part.reads)}
        try:
            for part in nodes:
                self._visit(part, inner, used, decomposed=True)
        except UnsupportedError as error:
            raise UnsupportedError(f"{node.op}: {error}") from None
        return [inner.entry(y) for y in outputs]


def _results(node: Node, scope: Scope, translation: Callable[[Any], list[Any]]) -> list[Any]:
    """Those of a view are tensors that stay tied to their base."""
    first = node.inputs[0]
    results = translation(scope.read(first))
    shares = translates.views.get(node.op) or translates_complex.views.get(node.op)
    if not shares or not shares(scope.metas[first.name], scope.metas[node.outputs[0]], node.attributes):
        return results

    def take(index: int, base: Any) -> Any:
        return translation(base)[index]

    key = node.op, {name: scope.read(x) for name, x in node.attributes.items()}
    return [Tensor(y, (scope.entry(first), View((key, i), partial(take, i)))) for i, y in enumerate(results)]


def _conformed(node: Node, y: Any, meta: Meta | None) -> Any:
    if isinstance(y, Complex) and meta and not meta.is_complex:  # as pairs, from an op that can give either
        y = as_pairs(y) if node.op == "aten.stft" else y.real
    if meta is None or meta.number is not None or isinstance(y, Complex):
        return y
    wanted = meta.type
    sizes = zip(y.shape, wanted.shape, strict=False)
    if y.rank != len(wanted.shape) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise UnsupportedError(f"{node.op}: its translation gives {y.type} where PyTorch recorded {wanted}")
    return cast(y, wanted.dtype)


def _number(x: Any, meta: Meta) -> Any:
    """A Python number if it is known. Otherwise integers are int32, like the IR's sizes."""
    if isinstance(x, Value) and not isinstance(x, Const):
        return x.astype(I32 if meta.type.dtype == I64 else meta.type.dtype)
    number = _NUMBERS[meta.dtype](x.array.item() if isinstance(x, Const) else x)
    require(isinstance(number, float) or abs(number) <= 2**63, "an integer does not fit in 64 bits")
    return number


def _stand_in(meta: Meta) -> Any:
    try:
        x = Value(meta.type)
    except UnsupportedError:
        x = Value(Type(F32, replace(meta, dtype="float32").type.shape))
    return Complex(x, x) if meta.is_complex else x
