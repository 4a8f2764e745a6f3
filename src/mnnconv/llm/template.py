"""Chat templates. They come with a model, so they run in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mnnconv.errors import InvalidModelError, UsageError

Messages = Sequence[Mapping[str, Any]]


class Rejected(UsageError):
    """A template raised an exception of its own, as many do for roles in the wrong order."""


class _Generation(Extension):
    """`{% generation %}` marks text for training, and changes none."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: object) -> NoReturn:
    raise Rejected(f"the chat template says: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> jinja2.Environment:
    """With the settings and functions that templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _reject, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment


class ChatTemplate:
    """`variables` are those beside the messages, such as `bos_token`."""

    def __init__(self, text: str, variables: Mapping[str, Any] | None = None) -> None:
        self.text = text
        self.variables = dict(variables or {})
        try:
            self._compiled = _environment().from_string(text)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InvalidModelError(f"the chat template is not valid: {error}") from None

    def syntax_tree(self) -> nodes.Template:
        return self._compiled.environment.parse(self.text)

    def render(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        given = {"tools": None, "documents": None, **self.variables, **variables}
        try:
            return self._compiled.render(given, messages=messages, add_generation_prompt=add_generation_prompt)
        except Rejected:
            raise
        except Exception as error:  # it is a program, and can fail in any way
            raise InvalidModelError(f"the chat template fails on these messages: {error}") from None
