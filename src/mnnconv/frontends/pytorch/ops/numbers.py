"""Sizes, and Python's arithmetic on them. A number stays a Python number for as long as it is known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.table import aten, cast, promoted, saturated, translates
from mnnconv.frontends.pytorch.program import Meta, TorchName, hints
from mnnconv.ir import BOOL, F32, I32, Type, Value, as_value, build, channels_last, normal_axis, ops
from mnnconv.ir.ops import Binary, Select, Unary
from mnnconv.ir.types import require

_OPERATORS: dict[str, tuple[Callable[..., Any], ops.BinaryKind]] = {
    "_operator.add": (operator.add, "add"),
    "_operator.sub": (operator.sub, "sub"),
    "_operator.mul": (operator.mul, "mul"),
    "_operator.truediv": (operator.truediv, "div"),
    "_operator.floordiv": (operator.floordiv, "floordiv"),
    "_operator.mod": (operator.mod, "mod"),
    "_operator.pow": (math.pow, "pow"),
    "_operator.lshift": (lambda a, b: a * int(math.pow(2, b)), "shl"),
    "_operator.rshift": (operator.rshift, "shr"),
    "_operator.and_": (operator.and_, "and"),
    "_operator.or_": (operator.or_, "or"),
    "torch.sym_max": (max, "max"),
    "torch.sym_min": (min, "min"),
}
_COMPARISONS: tuple[ops.BinaryKind, ...] = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Value], Value]]] = {
    "_operator.neg": (operator.neg, Unary("neg")),
    "_operator.pos": (operator.pos, lambda x: x),
    "torch.sym_not": (operator.not_, Unary("not")),
    "torch.sym_float": (float, lambda x: x.astype(F32)),
    "torch.sym_int": (int, lambda x: x.astype(I32)),
    "math.trunc": (int, lambda x: x.astype(I32)),
    "math.floor": (math.floor, lambda x: Unary("floor")(x.astype(F32))),
    "math.ceil": (math.ceil, lambda x: Unary("ceil")(x.astype(F32))),
    "torch._sym_sqrt": (math.sqrt, lambda x: Unary("sqrt")(x.astype(F32))),
}


def _operator(python: Callable[..., Any], kind: ops.BinaryKind, a: Any, b: Any, /, *, result: Type) -> Any:
    if not isinstance(a, Value) and not isinstance(b, Value):
        require(isinstance(a, int | float) and isinstance(b, int | float), "it takes numbers")
        return python(a, b)
    if result.dtype == BOOL:
        return Binary(kind)(*promoted(a, b))
    dtype = F32 if result.dtype == F32 else I32
    if dtype == I32 and kind in ("min", "max"):
        a, b = saturated(a), saturated(b)
    elif dtype == I32:
        a, b = (as_value(n).astype(I32) for n in (a, b))  # which refuses a number that does not fit
    return Binary(kind)(cast(a, dtype), cast(b, dtype))


def _function(python: Callable[[Any], Any], traced: Callable[[Value], Value], x: Any, /) -> Any:
    return traced(x) if isinstance(x, Value) else python(x)


_OPERATORS |= {f"_operator.{kind}": (getattr(operator, kind), kind) for kind in _COMPARISONS}
for _name, _binary in _OPERATORS.items():
    translates(_name)(partial(_operator, *_binary))
for _name, _unary in _FUNCTIONS.items():
    translates(_name)(partial(_function, *_unary))


@translates("torch.sym_ite")
def if_then_else(condition: Any, a: Any, b: Any, *, result: Type) -> Value:
    return Select()(cast(condition, BOOL), cast(a, result.dtype), cast(b, result.dtype))


@translates("torch.sym_sum")
def sum_of_sizes(terms: list[Any]) -> Any:
    return sum(terms)


@aten("sym_size")
def size(x: Value, *, dim: int) -> Any:
    return x.dim(dim)


@aten("sym_numel")
def element_count(x: Value) -> Any:
    return build.volume(x.dims())


@aten("item _local_scalar_dense is_nonzero")
def item(x: Value) -> Value:
    return x.reshape()


def memory_order(meta: Meta) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, if the elements lie without gaps or repeats."""
    sizes, strides = hints(meta.sizes), hints(meta.strides)
    order = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
    inner = [math.prod(sizes[axis] for axis in order[i + 1 :]) for i in range(len(order))]
    return order if all(sizes[axis] == 1 or strides[axis] == n for axis, n in zip(order, inner, strict=True)) else None


@aten("sym_stride")
def stride(x: Value, *, dim: int, meta: Meta) -> Any:
    axis, order = normal_axis(dim, x.rank), memory_order(meta)
    if isinstance(meta.strides[axis], int):
        return meta.strides[axis]
    if order is None:
        raise UnsupportedError("the strides of a dynamic tensor that has gaps are not supported")
    return build.volume(x.dim(inner) for inner in order[order.index(axis) + 1 :])


@aten("sym_is_contiguous")
def is_contiguous(x: Value, *, memory_format: TorchName | None = None, meta: Meta) -> bool:
    last = memory_format and memory_format.name.startswith("channels_last")
    wanted, order = channels_last(x.rank) if last else range(x.rank), memory_order(meta)
    sizes = hints(meta.sizes)
    return order is not None and [a for a in order if sizes[a] != 1] == [a for a in wanted if sizes[a] != 1]


@aten("sym_storage_offset")
def storage_offset(x: Value, *, meta: Meta) -> int:
    if not isinstance(meta.offset, int):
        raise UnsupportedError("an offset in memory that is dynamic is not supported")
    return meta.offset
