"""Protobuf's text format without a schema, because each fork of Caffe has its own.

A field gets its type only when it is used, from the annotation of the parameter that receives it.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from google.protobuf import text_encoding, text_format

from mnnconv import files
from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.frontends.protos import text_error
from mnnconv.ir import INT_MAX

#: Each field's values in the file's order: words, or nested blocks.
Block: TypeAlias = dict[str, list[Any]]

_CLOSERS = {"{": "}", "<": ">"}


class Quoted(str):
    """A word that was written as a string."""


def read(path: files.PathLike) -> Block:
    try:
        return _block(text_format.Tokenizer(files.read_text(path).split("\n")), None)
    except (text_format.ParseError, RecursionError) as error:
        raise text_error(path, "NetParameter", error) from None


def _block(tokens: Any, closer: str | None) -> Block:
    block: Block = {}
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        if tokens.AtEnd():
            raise tokens.ParseErrorPreviousToken(f'Expected "{closer}".')
        values = block.setdefault(tokens.ConsumeIdentifier(), [])
        if tokens.token not in (*_CLOSERS, "["):
            tokens.Consume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return {name: values for name, values in block.items() if values}


def _value(tokens: Any) -> str | Block:
    word: str = tokens.token
    if word.startswith(("'", '"')):
        return Quoted(tokens.ConsumeByteString().decode(errors="replace"))
    if word not in _CLOSERS and not any(map(str.isalnum, word)):
        raise tokens.ParseError("Expected a value.")
    tokens.NextToken()
    return _block(tokens, _CLOSERS[word]) if word in _CLOSERS else word


def text(block: Block) -> str:
    """The inverse of `read`."""

    def fields() -> Iterator[str]:
        for name, values in block.items():
            for value in values:
                if isinstance(value, dict):
                    yield f"{name} {{\n{text(value)}}}\n"
                elif isinstance(value, Quoted):
                    yield f'{name}: "{text_encoding.CEscape(value.encode(), False)}"\n'
                else:
                    yield f"{name}: {value}\n"

    return "".join(fields())


def field(block: Block, name: str, kind: Any, default: Any = None) -> Any:
    """A field as `kind`: a scalar, an enum, a dataclass or `dict` for a block, or a `Sequence` if it repeats."""
    values = block.get(name)
    if values is None:
        return default
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is Sequence:
        return [_typed(name, value, typing.get_args(kind)[0]) for value in values]
    if len(values) > 1:
        raise InvalidModelError(f"{name} is given {len(values)} times")
    return _typed(name, values[0], kind)


def arguments(block: Block, receiver: Callable[..., Any]) -> dict[str, Any]:
    """The fields that `receiver` has a parameter for, typed by its annotations."""
    return {name: field(block, name, kind) for name, kind in _hints(receiver).items() if name in block}


@functools.cache
def _hints(receiver: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(receiver)


def _integer(word: str) -> int:
    number: int = text_format.ParseInteger(word, is_signed=True, is_long=True)
    if abs(number) > INT_MAX:
        raise ValueError(word)
    return number


_SCALARS: dict[type, Callable[[str], Any]] = {
    int: _integer,
    float: text_format.ParseFloat,
    bool: text_format.ParseBool,
    str: str,
}


def _typed(name: str, value: str | Block, kind: Any) -> Any:
    nested = kind is dict or dataclasses.is_dataclass(kind)
    if nested != isinstance(value, dict):
        raise InvalidModelError(f"{name} must {'' if nested else 'not '}be a block in braces")
    if isinstance(value, dict):
        return value if kind is dict else _record(name, value, kind)
    if issubclass(kind, enum.Enum):
        for member in kind:
            if value in (member.name, str(member.value)):
                return member
        raise UnsupportedError(f"{name} {value!r} is not supported")
    try:
        return _SCALARS[kind](value)
    except ValueError:
        raise InvalidModelError(f"{name} must be of type {kind.__name__}, not {value!r}") from None


def _record(name: str, block: Block, kind: Any) -> Any:
    given = arguments(block, kind)
    if unknown := [key for key in block if key not in given]:
        raise UnsupportedError(Problem(f"attribute {key!r} of {name} is not supported") for key in unknown)
    return kind(**given)
