"""An exported program as plain data. Nothing here can run, and nothing needs PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import DTYPES, F32, Type

#: What Python raises when a field is missing or has the wrong type.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
OTHER_FLOATS = ("float16", "bfloat16", "float64")
_DTYPES = {dtype.name: dtype for dtype in DTYPES} | dict.fromkeys((*OTHER_FLOATS, "complex64", "complex128"), F32)


@dataclass(frozen=True)
class Ref:
    """An argument that is a tensor, or a number that is computed in the run."""

    name: str


@dataclass(frozen=True)
class TorchName:
    """An argument that is a dtype, a layout or a memory format, by its name in the `torch` module."""

    name: str


@dataclass(frozen=True)
class Symbolic:
    """A dynamic size. Equal texts mean equal sizes. `hint` is its value at export, unless it depends on data."""

    text: str
    hint: int | None


Size = int | Symbolic


@dataclass(frozen=True)
class Meta:
    """What PyTorch recorded of a tensor. A number has no `sizes`, and its own expression as `number`."""

    dtype: str
    sizes: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()
    offset: Size = 0
    device: str = ""
    number: Size | None = None

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def type(self) -> Type:
        """In the IR. That of a complex tensor is the type of each of its parts."""
        if self.dtype not in _DTYPES:
            raise UnsupportedError(f"{self.dtype} tensors are not supported")
        return Type(_DTYPES[self.dtype], tuple(n if isinstance(n, int) else None for n in self.sizes))


def hints(sizes: Sequence[Size]) -> list[int]:
    """The sizes at export. One that depends on data counts as 2, which is neither empty nor broadcast."""
    return [n if isinstance(n, int) else 2 if n.hint is None else n.hint for n in sizes]


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is like "aten.add". Its first argument is in `inputs`, and the others go by their names in its schema.

    Python's operators and higher-order ops have no schema, so all their arguments are inputs.
    """

    name: str
    op: str
    overload: str
    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[str, ...]

    @property
    def reads(self) -> list[str]:
        return list(names_in([*self.inputs, *self.attributes.values()]))


@dataclass(frozen=True, eq=False)
class Body:
    """A graph. An output is a `Ref`, a number or None."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
    metas: Mapping[str, Meta]


@dataclass(frozen=True)
class Program:
    #: Its inputs are the user's tensors and numbers.
    body: Body
    outputs: Mapping[str, Any]
    #: Parameters, buffers and constants. Floats are float32.
    weights: Mapping[str, np.ndarray]
    #: In a program that was made functional, the new value of each input or buffer that the model changes.
    updates: Mapping[str, str] = field(default_factory=dict)
    #: The tensor that a module gives, by the module's path.
    modules: Mapping[str, str] = field(default_factory=dict)
    #: The bounds of symbols, and PyTorch's further conditions on the inputs' sizes as Python text.
    ranges: Mapping[str, tuple[int | None, int | None]] = field(default_factory=dict)
    guards: Sequence[str] = ()
    #: For each of its tensors, the name of the node in PyTorch's own graph.
    fx_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def held(self) -> tuple[str, ...]:
        """What exists before a call and after it, so that a change to it is state."""
        return (*self.body.inputs, *self.weights)

    @cached_property
    def names(self) -> set[str]:
        return {*self.outputs, *self.body.metas, *self.modules}

    def tensor_named(self, name: str) -> Any:
        """What a user means by `name`: an output, a tensor, or else a module's result."""
        if name in self.outputs:
            return self.outputs[name]
        return Ref(name if name in self.body.metas else self.modules.get(name, name))


def names_in(argument: Any) -> Iterator[str]:
    if isinstance(argument, Ref):
        yield argument.name
    elif isinstance(argument, list | tuple):
        for member in argument:
            yield from names_in(member)


def substituted(argument: Any, replace: Callable[[Any], Any]) -> Any:
    """With `replace` applied to each member of its lists, or else to itself."""
    if isinstance(argument, list | tuple):
        return [substituted(member, replace) for member in argument]
    return replace(argument)
