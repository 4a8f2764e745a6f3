"""The table of translations, and what they share.

A translation takes an op's first argument by position, and the others as keywords with the names and the defaults of
the op's schema. A number may be a scalar `Value`, if it is computed in the run. It may also ask for `result` (the type
that PyTorch recorded for the first output), `meta` (what it recorded of the first argument) and `outputs` (how many
results are used). Results are cast to their recorded dtypes, so a translation need not know PyTorch's promotion rules.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import casts
from mnnconv.frontends.registry import Function, Registry
from mnnconv.ir import F32, I32, I64, INT_MAX, Const, Value, build, normal_axis, ops
from mnnconv.ir.ops.reduction import limits

Ints = Sequence[int]
#: Each an int, or an int32 scalar.
Sizes = Sequence[Any]

CONTEXT = frozenset({"result", "meta", "outputs"})
#: Arguments whose names a Python function cannot have, or should not.
RENAMED = {"self": "x", "from": "start"}


class Table(Registry):
    def __init__(self) -> None:
        # The recorded type says what `dtype` does. The others choose where and how a tensor is kept.
        super().__init__(ignores=("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"))
        #: The ops whose results may share memory with their first argument, each with the test of whether they do.
        self.views: dict[str, Callable[..., bool]] = {}

    def find(self, op: str, overload: str, attributes: Collection[str]) -> str | None:
        """The name of the translation that takes just these attributes: that of the overload, or else the op's."""
        given = {RENAMED.get(key, key) for key in attributes}
        for name in f"{op}.{overload}", op:
            if translation := self._translations.get(name):
                keywords = [translation.signature.parameters[key] for key in translation.keywords - CONTEXT]
                required = {p.name for p in keywords if p.default is p.empty}
                return name if required <= given <= (translation.keywords - CONTEXT) | translation.ignores else None
        return None


translates = Table()


def aten(names: str, ignores: Collection[str] = ()) -> Callable[[Function], Function]:
    return translates(*(f"aten.{name}" for name in names.split()), ignores=ignores)


def aten_view(
    names: str, ignores: Collection[str] = (), shares: Callable[..., bool] = lambda *_: True
) -> Callable[[Function], Function]:
    """`shares` gets the `Meta` of the argument and of the result, and the attributes."""
    translates.views |= {f"aten.{name}": shares for name in names.split()}
    return aten(names, ignores)


def cast(x: Any, dtype: np.dtype) -> Value:
    """A tensor or a Python number in `dtype`."""
    if isinstance(x, Value):
        return casts.convert(x, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return Const(np.asarray(x).astype(dtype))


def promoted(*operands: Any) -> list[Value]:
    """In one dtype that holds them all, as for a comparison."""
    dtypes = [x.dtype if isinstance(x, Value) else np.min_scalar_type(x) for x in operands]
    if any(dtype.kind == "f" for dtype in dtypes):
        return [cast(x, F32) for x in operands]
    common = np.result_type(*dtypes)
    if common.itemsize > 1:
        common = I32 if np.can_cast(common, I32) else I64
    return [cast(x, common) for x in operands]


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """The lowest and the highest value that a file can hold, whose int64 has 32 bits."""
    return limits(I32 if dtype == I64 else dtype)


def axis_of(x: Value, dim: int) -> int:
    """PyTorch lets a scalar have the axes 0 and -1."""
    return normal_axis(dim, max(x.rank, 1))


def axes_of(x: Value, dim: Ints | int | None) -> list[int]:
    """None, or an empty list, means all."""
    chosen = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted({axis_of(x, axis) for axis in chosen}) if x.rank else []


def spread(numbers: Ints | int, count: int) -> tuple[int, ...]:
    """A number for each of `count` axes, where one may stand for all."""
    listed = [numbers] if isinstance(numbers, int | Value) else list(numbers)
    return tuple(fixed(n, "the size of a window") for n in (listed * count if len(listed) == 1 else listed))


def fixed(number: Any, what: str) -> Any:
    if isinstance(number, Value):
        raise UnsupportedError(f"{what} must be known at conversion; fix the model's sizes with --inputShape")
    return number


def saturated(number: Any) -> Any:
    """int64's extremes stand for "no bound", and so do int32's."""
    return max(-INT_MAX, min(number, INT_MAX)) if isinstance(number, int) else number


def shaped(x: Value, sizes: Sizes) -> Value:
    """`x` with these sizes, of which one may be -1. Unlike in `Value.reshape`, a 0 means an empty axis."""
    unknown = [n for n in sizes if isinstance(n, Value) or n == -1]
    if len(unknown) <= 1 and 0 not in sizes:
        return x.reshape(*(-1 if isinstance(n, Value) else n for n in sizes))
    return ops.Reshape(allow_zero=True)(x, build.vector(*sizes))


def broadcast_like(x: Value, like: Value) -> Value:
    return x if x.type.static and x.shape == like.shape else ops.Broadcast()(x, build.vector(*like.dims()))


def refuse_training(what: str) -> NoReturn:
    raise UnsupportedError(f"the model is in training mode, in which {what}; call model.eval() before you export it")
