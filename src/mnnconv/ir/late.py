"""Folding in a graph with symbolic sizes: arithmetic on shapes becomes `LateConst`s, as it would become constants."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mnnconv.ir import ops, symbolic
from mnnconv.ir.graph import Graph
from mnnconv.ir.op import Op, is_small
from mnnconv.ir.types import BOOL, F32, I32, I64, INT_MAX, Type
from mnnconv.ir.value import Const, LateConst, Value, from_sizes

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": symbolic.minimum,
    "max": symbolic.maximum,
    **{name: getattr(operator, name) for name in ops.COMPARISONS},
}
_DIVISIONS = {"div": operator.floordiv, "floordiv": operator.floordiv, "mod": operator.mod, "fmod": operator.mod}


def fold(op: Op, inputs: Sequence[Value], result: Type) -> Value | None:
    """The result of `op` if it is small or a range, and all inputs are constants, of which at least one is late."""
    if not all(isinstance(x, Const | LateConst) for x in inputs):
        return None
    if not is_small(result) and not isinstance(op, ops.Range):
        return None
    if (elements := _traced(op, inputs, result)) is not None:
        return from_sizes(elements, result)
    tape = next(x.tape for x in inputs if isinstance(x, LateConst))
    call = tape.defer(_evaluate, op, *(x.contents if isinstance(x, LateConst) else x for x in inputs))
    if is_small(result) and result.dtype != F32:
        return from_sizes(tape.integers(call), result)
    return tape.shared(call, lambda: LateConst(result, tape, call))


def computes_from_sizes(graph: Graph, sizes: Iterable[Value] = ()) -> bool:
    """Whether more than further sizes may be computed from shapes and `sizes` alone, such as a mask or anchors."""
    derived = set(sizes)
    for node in graph.nodes:
        if node.op.subgraphs:
            return True
        reads_sizes = not derived.isdisjoint(node.inputs) and all(x in derived or x.fixed for x in node.inputs)
        if reads_sizes and not all(is_small(t) and t.dtype != F32 for t in node.types):
            return True
        if reads_sizes or isinstance(node.op, ops.Shape):
            derived.update(node.outputs)
    return False


def _evaluate(op: Op, *inputs: np.ndarray | Const) -> np.ndarray:
    arrays = [x.array if isinstance(x, Const) else x for x in inputs]
    return np.asarray(op.compute(arrays)[0], order="C")


def _traced(op: Op, inputs: Sequence[Value], result: Type) -> list[Any] | None:
    """The elements of the result, where the tape's own instructions can compute them."""
    if not all(is_small(t) and t.dtype in (I32, I64, BOOL) for t in (result, *(x.type for x in inputs))):
        return None
    data, parameters = inputs[op.data], inputs[len(inputs[op.data]) :]
    arrays = [_objects(x) for x in inputs]
    elements: list[Any] | None = None
    match op:
        case _ if op.copies and all(isinstance(x, Const) for x in parameters):
            constants = [x.array for x in parameters if isinstance(x, Const)]
            moved = op.eval(*arrays[: len(data)], *constants)
            elements = moved.ravel().tolist() if isinstance(moved, np.ndarray) else [moved]
        case ops.Cast():
            elements = list(inputs[0].items)
        case ops.Unary("neg"):
            elements = [-n for n in inputs[0].items]
        case ops.Select():
            elements = [a if condition else b for condition, a, b in np.broadcast(*arrays)]
        case ops.Binary(kind) if kind in _ARITHMETIC:
            elements = [_ARITHMETIC[kind](a, b) for a, b in np.broadcast(*arrays)]
        case ops.Binary(kind) if kind in _DIVISIONS:
            pairs = list(np.broadcast(*arrays))
            if all(b > 0 and (kind in ("floordiv", "mod") or a >= 0) for a, b in pairs):  # where truncation is a floor
                elements = [_DIVISIONS[kind](a, b) for a, b in pairs]
        case ops.Reduce("prod" | "sum" as kind) if inputs[0].rank == 1:
            elements = [(math.prod if kind == "prod" else sum)(inputs[0].items)]
    if elements is None or not all(-INT_MAX <= n <= INT_MAX for n in elements):  # NumPy decides what overflow means
        return None
    return elements


def _objects(x: Value) -> np.ndarray:
    return np.fromiter(x.items, object).reshape(x.type.sizes)
