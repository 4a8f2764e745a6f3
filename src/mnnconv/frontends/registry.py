"""What the frontends share: a table of translations, and the list of everything that they could not translate."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.ir import named

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    ignores: frozenset[str]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(p.name for p in self.signature.parameters.values() if p.kind is p.KEYWORD_ONLY)

    @cached_property
    def flags(self) -> frozenset[str]:
        return frozenset(name for name in self.keywords if isinstance(self.signature.parameters[name].default, bool))


class Registry:
    """Translations by op name. A function's positional parameters are the op's inputs; its keywords, the attributes.

    An attribute that is neither a keyword nor listed in `ignores` makes the node unsupported, so none is dropped
    unnoticed. `ignores` is for attributes that cannot change an inference result.
    """

    def __init__(self, ignores: Collection[str] = ()) -> None:
        self._ignores = frozenset(ignores)
        self._translations: dict[str, Translation] = {}

    def __call__(self, *names: str, ignores: Collection[str] = ()) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for name in names:
                if name in self._translations:
                    raise ValueError(f"{name} is translated twice")
                self._translations[name] = Translation(function, self._ignores | frozenset(ignores))
            return function

        return register

    def __contains__(self, name: str) -> bool:
        return name in self._translations

    def names(self) -> list[str]:
        return sorted(self._translations)

    def check(self, name: str, attributes: Iterable[str]) -> None:
        """Refuse an unknown op or attribute. This needs no inputs."""
        translation = self._translations.get(name)
        if translation is None:
            raise UnsupportedError(f"op {name} is not supported")
        unknown = [key for key in attributes if key not in translation.keywords and key not in translation.ignores]
        if unknown:
            raise UnsupportedError(Problem(f"{name}: attribute {key!r} is not supported") for key in unknown)

    def translate(self, name: str, inputs: Sequence[Any], attributes: Mapping[str, Any], /, **context: Any) -> Any:
        """`context` holds facts such as the opset. A function gets those that it has a keyword for."""
        self.check(name, attributes)
        translation = self._translations[name]
        keywords = {key: value for key, value in {**attributes, **context}.items() if key in translation.keywords}
        for flag in translation.flags:
            if isinstance(keywords.get(flag), Sequence):
                raise InvalidModelError(f"its attribute {flag!r} must be true or false")
        try:
            translation.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise InvalidModelError(f"its inputs or attributes are wrong: {error}") from None
        try:
            return translation.function(*inputs, **keywords)
        except UnsupportedError as error:
            raise UnsupportedError(Problem(f"{name}: {p.reason}", p.node) for p in error.problems) from None


class ProblemCollector:
    """Lets a frontend go on past an unsupported node, so that the user learns of them all at once."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []

    @contextmanager
    def node(self, name: str, op: str) -> Iterator[None]:
        """Translate one node inside. If it is unsupported the block ends early, and that is recorded."""
        try:
            with named(name):
                yield
        except UnsupportedError as error:
            self.problems += [Problem(p.reason, p.node or name) for p in error.problems]
        except InvalidModelError as error:
            raise type(error)(f"node {name!r} ({op}): {error}") from None

    def check(self) -> None:
        if self.problems:
            raise UnsupportedError(self.problems)
