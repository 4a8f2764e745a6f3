"""PyTorch's own decomposition of one op, traced on fake tensors down to the ops that have translations."""

from __future__ import annotations

import functools
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.operators import dtype_of, function_of, literal
from mnnconv.frontends.pytorch.ops import translates
from mnnconv.frontends.pytorch.ops.spectral import Complex, translates_complex
from mnnconv.frontends.pytorch.pinning import FORMULAS
from mnnconv.frontends.pytorch.program import Body, Meta, Node, Ref, Size, Symbolic, TorchName, substituted
from mnnconv.frontends.pytorch.schedule import functional
from mnnconv.ir import Value


def decompose(node: Node, metas: Mapping[str, Meta], values: Mapping[str, Any]) -> tuple[Body, dict[str, np.ndarray]]:
    """A graph whose inputs are the distinct names that `node` reads, and its constants.

    Dynamic sizes are symbols without example values, so the graph cannot come to hold for some sizes only.
    """
    op, symbols = function_of(node), _Symbols()

    def call(*fakes: Any) -> Any:
        given = dict(zip(values, fakes, strict=True))

        def actual(argument: Any) -> Any:
            return substituted(argument, lambda x: given[x.name] if isinstance(x, Ref) else literal(x))

        return op(*actual(node.inputs), **{key: actual(x) for key, x in node.attributes.items()})

    try:
        with _quiet():
            fakes = [symbols.fake(metas[name], x) for name, x in values.items()]
            traced = make_fx(call, _decompositions(), tracing_mode="real" if not fakes else "symbolic")(*fakes)
    except GuardOnDataDependentSymNode:
        raise UnsupportedError(f"{node.op} needs sizes that are known; fix the model's with --inputShape") from None
    except Exception as error:  # a decomposition can raise anything
        reason = str(error).strip().partition("\n")[0][:200]
        raise UnsupportedError(f"op {node.op} is not supported: PyTorch could not decompose it ({reason})") from None
    body, constants = _body(traced)
    if any(part.op == node.op and part.overload == node.overload for part in body.nodes):
        raise UnsupportedError(f"op {node.op} is not supported")
    if any(functional(part.op) in FORMULAS for part in body.nodes):  # the oracle could not pin its noise
        raise UnsupportedError(f"the random op {node.op} is not supported")
    return body, constants


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a failure with its traceback before it raises it."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.disable(level)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    def is_translated(op: Any) -> bool:
        name, _, overload = str(op).rpartition(".")
        attributes = [argument.name for argument in op._schema.arguments[1:]]
        return any(table.find(functional(name), overload, attributes) for table in (translates, translates_complex))

    overloads = (op for op in decomposition_table if isinstance(op, torch._ops.OpOverload))
    return {op: decomposition_table[op] for op in overloads if not is_translated(op)}


class _Symbols:
    """Fake arguments. Sizes that PyTorch recorded as equal share a symbol."""

    def __init__(self) -> None:
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self._symbols: dict[str, Any] = {}

    def fake(self, meta: Meta, x: Any) -> Any:
        if meta.number is not None:
            return self._number(meta) if isinstance(x, Value) else x
        shape = (x.real if isinstance(x, Complex) else x).shape
        sizes = [self._size(recorded) if n is None else n for n, recorded in zip(shape, meta.sizes, strict=True)]
        with self._mode:
            return torch.empty(sizes, dtype=dtype_of(meta.dtype))

    def _number(self, meta: Meta) -> Any:
        if meta.dtype == "int64" and meta.number is not None:
            return self._size(meta.number, is_size=False)
        with self._environment.ignore_fresh_unbacked_symbols():
            if meta.dtype == "bool":
                return self._environment.create_unbacked_symbool()
            return self._environment.create_unbacked_symfloat()

    def _size(self, size: Size, *, is_size: bool = True) -> Any:
        """As in export, a size that comes from the inputs' sizes is traced as if it were never 0 or 1."""
        if isinstance(size, int):
            return size
        if size.text not in self._symbols:
            with self._environment.ignore_fresh_unbacked_symbols():
                self._symbols[size.text] = self._environment.create_unbacked_symint()
        if (size.hint or 0) > 1 or is_size:
            torch._check(self._symbols[size.text] >= (2 if (size.hint or 0) > 1 else 0))
        return self._symbols[size.text]


def _body(traced: Any) -> tuple[Body, dict[str, np.ndarray]]:
    inputs, nodes, constants, metas = [], [], {}, {}
    results: dict[Any, Any] = {}

    def argument(x: Any) -> Any:
        if isinstance(x, torch.dtype | torch.layout | torch.memory_format):
            return TorchName(str(x).removeprefix("torch."))
        return results[x] if isinstance(x, torch.fx.Node) else x

    def defined(name: str, fake: Any) -> Any:
        if isinstance(fake, list | tuple):
            return [defined(f"{name}:{i}", member) for i, member in enumerate(fake)]
        if fake is not None:
            metas[name] = _meta(fake)
        return None if fake is None else Ref(name)

    *steps, last = traced.graph.nodes
    for step in steps:
        if step.target is operator.getitem:
            results[step] = results[step.args[0]][step.args[1]]
            continue
        results[step] = defined(step.name, step.meta.get("val"))
        if step.op == "placeholder":
            inputs.append(step.name)
            results[step] = Ref(step.name)
        elif step.op == "get_attr":
            tensor = getattr(traced, step.target)
            results[step], constants[step.name] = defined(step.name, tensor), tensor.numpy()
        else:
            given = substituted(step.args, argument), {key: substituted(x, argument) for key, x in step.kwargs.items()}
            nodes.append(replace(_node(step, *given), outputs=tuple(y.name if y else "" for y in _flat(results[step]))))
    return Body(tuple(inputs), tuple(nodes), tuple(_flat(substituted(last.args, argument))), metas), constants


def _flat(nested: Any) -> list[Any]:
    return [leaf for member in nested for leaf in _flat(member)] if isinstance(nested, list) else [nested]


def _node(step: Any, positional: list[Any], keywords: dict[str, Any]) -> Node:
    target = step.target
    if not isinstance(target, torch._ops.OpOverload):
        op = f"{target.__module__}.{target.__name__}"
        return Node(step.name, op, "", tuple(positional), keywords, ())
    op, _, overload = str(target).rpartition(".")
    named = dict(zip((argument.name for argument in target._schema.arguments[1:]), positional[1:], strict=False))
    return Node(step.name, op, overload, tuple(positional[:1]), named | keywords, ())


def _meta(fake: Any) -> Meta:
    if isinstance(fake, torch.Tensor):
        sizes, strides = tuple(map(_recorded, fake.shape)), tuple(map(_recorded, fake.stride()))
        return Meta(str(fake.dtype).removeprefix("torch."), sizes, strides, _recorded(fake.storage_offset()))
    kinds: dict[str, Any] = {"bool": (bool, torch.SymBool), "int64": (int, torch.SymInt), "float32": object}
    return Meta(next(name for name, kind in kinds.items() if isinstance(fake, kind)), number=Symbolic(str(fake), None))


def _recorded(size: Any) -> Size:
    """Any example that is the same for each symbol tells in which order the axes lie in memory."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    example = int(expression.subs(dict.fromkeys(expression.free_symbols, 1024)))
    return Symbolic(str(expression), example) if expression.free_symbols else example
