"""The table of translations, and the checks that they share.

A translation gets None for an input that is left out, and returns a value or a tuple of them. A sequence is a list.
Besides attributes it may ask for `opset`, for `outputs` (how many results are used) and for `slots` (how many the
node lists).
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.frontends.registry import Function, Registry
from mnnconv.ir import Value, constant, limits

T = TypeVar("T")

#: What an attribute must be, by the annotation of the parameter that takes it.
_ATTRIBUTE_KINDS: dict[str, Any] = {
    **dict.fromkeys(("int", "float"), int | float),
    **dict.fromkeys(("Ints", "Floats", "Sequence[int]", "Sequence[float]", "Sequence[str]"), tuple),
    "str": str,
}


class Table(Registry):
    def check_inputs(self, name: str, inputs: Sequence[Any]) -> None:
        """An input may be left out unless its parameter is a plain `Value`."""
        if name not in self or all(x is not None for x in inputs):
            return
        parameters = [p for p in self._translations[name].signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        for position, x in enumerate(inputs):
            if x is None and parameters and parameters[min(position, len(parameters) - 1)].annotation == "Value":
                raise InvalidModelError(f"its input {position} is missing")

    def check_attributes(self, name: str, attributes: Mapping[str, Any]) -> None:
        """A file gives each attribute's type itself, so a graph or a text could reach an op in place of a number."""
        parameters = self._translations[name].signature.parameters if name in self else {}
        for key in attributes.keys() & parameters.keys():
            kind = _ATTRIBUTE_KINDS.get(parameters[key].annotation.removesuffix(" | None"), object)
            if not isinstance(attributes[key], kind):
                raise InvalidModelError(f"attribute {key!r} has the wrong type")


translates = Table()


class UnknownOption(Exception):
    """An attribute's value is unsupported. Unlike other refusals, this one holds whatever the node's inputs are."""


def forwarding(target: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a translation that hands its `**attributes` to `target`: it takes those that `target` does."""

    def declare(function: Function) -> Function:
        own, theirs = (inspect.signature(f).parameters.values() for f in (function, target))
        parameters = [
            *(p for p in own if p.kind is not p.VAR_KEYWORD),
            *(p for p in theirs if p.kind is p.KEYWORD_ONLY),
        ]
        vars(function)["__signature__"] = inspect.Signature(parameters)
        return function

    return declare


def known(x: Value | Sequence[Any], what: str) -> tuple[Any, ...]:
    """The elements of a parameter that decides the graph's structure. Older opsets give it as an attribute."""
    if not isinstance(x, Value):
        return tuple(x)
    array = constant(x)
    if array is None:
        raise UnsupportedError(f"{what} must be constant")
    return tuple(limits.listed(array, what))


def option(what: str, value: Any, choices: Mapping[Any, T]) -> T:
    if value not in choices:
        raise UnknownOption(f"{what} {value!r} is not supported")
    return choices[value]
