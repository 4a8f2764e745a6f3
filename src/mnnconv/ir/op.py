"""The base of every op, and what happens when one is applied: types are inferred and constants fold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mnnconv.ir import limits
from mnnconv.ir.symbolic import is_symbolic
from mnnconv.ir.types import F32, I32, I64, Perm, ShapeError, Type
from mnnconv.ir.value import Const, LateConst, Node, Operand, Value, as_value

if TYPE_CHECKING:
    from mnnconv.ir.graph import Graph

# Folding may make a constant this many elements larger than its inputs; a bigger fill stays an op.
MAX_GROWTH = 1 << 18
# Elements are tracked one by one in tensors up to this size, which covers shapes and pad lists.
MAX_PARTIAL = 32

_origin: ContextVar[str] = ContextVar("origin", default="")
_node_of, _draws = operator.attrgetter("node"), operator.attrgetter("draws")


class named:
    """Give the nodes made inside the name of the source node that they stand for."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        limits.spend()
        self._token = _origin.set(self._name)

    def __exit__(self, *_: object) -> None:
        _origin.reset(self._token)


def current_name() -> str:
    """The name that a node made now would get."""
    return _origin.get()


@dataclass(frozen=True)
class Op:
    """Fields are the attributes. Axes are never negative. Images are N,C,H,W."""

    #: The inputs whose elements reach the output. They share a dtype; the other inputs are parameters.
    data: ClassVar[slice] = slice(0, 1)
    #: Each output element depends only on the broadcast input elements at its position.
    elementwise: ClassVar[bool] = False
    #: Each output element is a copy of an element of a `data` input.
    copies: ClassVar[bool] = False
    #: Whether constant inputs turn the op into a constant.
    folds: ClassVar[bool] = True

    def infer(self, *inputs: Any, **_: Any) -> Any:
        """The output's `Type`, or a tuple of them, from the input values. Raises `ShapeError`."""
        raise NotImplementedError

    def eval(self, *arrays: Any, **_: Any) -> Any:
        """The meaning: the output array, or a tuple of them. It may return a view, and changes no input."""
        raise NotImplementedError

    def shortcut(self, *inputs: Any, **_: Any) -> Value | Sequence[Value] | None:
        """The result, where it needs no node: the input, for an op that would do nothing."""
        return None

    def permuted(self, perm: Perm) -> Op | None:
        """The op that does the same work ahead of a transpose by `perm` of its `data` inputs and its outputs."""
        return None

    def known(self, inputs: Sequence[Value], result: Type) -> np.ma.MaskedArray | None:
        """What is known of a small output's elements when the inputs are known only in part."""
        if not (self.elementwise or self.copies) or not all(is_small(x.type) for x in inputs):
            return None
        if not any(x.partial is not None or isinstance(x, Const) for x in inputs[self.data]):
            return None
        partials = [partial_of(x) for x in inputs]
        arrays, masks = [p.filled(1) for p in partials], [np.ma.getmaskarray(p) for p in partials]
        if self.elementwise:
            mask = np.logical_or.reduce([np.broadcast_to(m, result.sizes) for m in masks])
        else:
            moved = range(len(inputs))[self.data]
            if any(m.any() for i, m in enumerate(masks) if i not in moved):
                return None
            mask = self.eval(*(masks[i] if i in moved else arrays[i] for i in range(len(inputs))))
        return np.ma.MaskedArray(self.compute(arrays)[0], mask)

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers, so that the same inputs need not give the same result."""
        return any(map(_draws, self.subgraphs))

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return ()

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> Op:
        return self

    def types(self, *inputs: Value) -> tuple[Type, ...]:
        """`infer`, within the limits on shapes, and always a tuple."""
        inferred = self.infer(*inputs)
        types = (inferred,) if type(inferred) is Type else _as_tuple(inferred)
        for t in types:
            limits.check_shape(t.shape)
        return types

    def compute(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """`eval` with IEEE results in place of warnings, and always a tuple of arrays."""
        with np.errstate(all="ignore"):
            return tuple(map(np.asarray, _as_tuple(self.eval(*arrays))))

    def __call__(self, *operands: Operand) -> Value:
        (result,) = self.apply(*operands)
        return result

    def apply(self, *operands: Operand) -> tuple[Value, ...]:
        limits.spend()
        inputs = self._inputs(operands)
        types = self.types(*inputs)
        if (result := self.shortcut(*inputs)) is not None:
            return _as_tuple(result)
        if self.folds and not any(map(_node_of, inputs)) and (folded := self._folded(inputs, types)) is not None:
            return folded
        outputs = Node(self, inputs, types, _origin.get()).outputs
        if len(outputs) == 1 and is_small(types[0]):
            partial = outputs[0].partial = self.known(inputs, types[0])
            if partial is not None and not np.ma.is_masked(partial):
                return (Const(partial.data),)
        return outputs

    def _folded(self, inputs: tuple[Value, ...], types: tuple[Type, ...]) -> tuple[Value, ...] | None:
        arrays = [x.array for x in inputs if isinstance(x, Const)]
        if len(arrays) == len(inputs) and _worth_folding(arrays, types):
            return tuple(map(Const, self.compute(arrays)))
        if len(types) == 1 and LateConst in map(type, inputs):
            from mnnconv.ir import late

            if (folded := late.fold(self, inputs, types[0])) is not None:
                return (folded,)
        return None

    def _inputs(self, operands: Sequence[Operand]) -> tuple[Value, ...]:
        """Among the `data` inputs, Python numbers take the dtype of the tensors, and int32 widens to int64."""
        inputs = [x if isinstance(x, Value) else as_value(x) for x in operands]
        data = inputs[self.data]
        if len(data) < 2 or len({x.dtype for x in data}) == 1:
            return tuple(inputs)
        positions = range(len(inputs))[self.data]
        tensors = {inputs[i].dtype for i in positions if isinstance(operands[i], Value | np.ndarray | np.generic)}
        if len(tensors) > 1 and tensors != {I32, I64}:
            raise ShapeError(f"cannot mix {' and '.join(sorted(map(str, tensors)))}")
        dtype = I64 if I64 in tensors else next(iter(tensors), F32)
        for i in positions:
            inputs[i] = inputs[i].astype(dtype)
        return tuple(inputs)


@dataclass(frozen=True)
class Composite(Op):
    """An op defined by other ops. It exists so that passes, files and kernels can take it whole where they gain."""

    def expand(self, *inputs: Any, **_: Any) -> Any:
        """The same result from simpler ops: a value, or a tuple of them."""
        raise NotImplementedError

    def infer(self, *inputs: Any, **_: Any) -> Any:
        return tuple(y.type for y in _as_tuple(self.expand(*inputs)))

    def eval(self, *arrays: Any, **_: Any) -> Any:
        from mnnconv.ir.graph import constant

        return tuple(map(constant, _as_tuple(self.expand(*map(Const, arrays)))))


def partial_of(x: Value) -> np.ma.MaskedArray:
    """A static value as an array in which the elements not known ahead of a run are masked."""
    if isinstance(x, Const):
        return np.ma.MaskedArray(x.array)
    return np.ma.MaskedArray(np.ones(x.type.sizes, x.dtype), True) if x.partial is None else x.partial


def partly_known(sizes: Sequence[int | None], t: Type) -> np.ma.MaskedArray:
    """Sizes as a tensor in which the unknown and the symbolic ones are masked."""
    masked = [n is None or is_symbolic(n) for n in sizes]
    known = [1 if hidden else n for n, hidden in zip(sizes, masked, strict=True)]
    return np.ma.MaskedArray(known, masked, t.dtype).reshape(t.sizes)


def is_small(t: Type) -> bool:
    """Whether the elements of such a tensor are tracked one by one."""
    return len(t.shape) <= 2 and t.static and not is_symbolic(*t.shape) and math.prod(t.sizes) <= MAX_PARTIAL


def _worth_folding(arrays: Sequence[np.ndarray], types: Sequence[Type]) -> bool:
    made, sizes = sum(t.size or 0 for t in types), [a.size for a in arrays]
    return made - sum(sizes) <= MAX_GROWTH and made - max(sizes, default=0) <= limits.MAX_FOLDED


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def op_name(node: Node) -> str:
    """The name shown for an op, including its kind: `Binary("add")` is Add, and `Pool("max")` is MaxPool."""
    family, kind = type(node.op).__name__, str(getattr(node.op, "kind", "")).title().replace("_", "")
    return kind if family in ("Unary", "Binary") else kind + family
