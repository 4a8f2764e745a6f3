"""Protobuf message classes from a short description of the fields that we read, with no generated code.

A description is a flat subset of the .proto language:

    enum Kind { PLAIN = 0; FANCY = 1; }
    message Item {
      string name = 1;  // a comment
      Kind kind = 2 [default = FANCY];
      repeated float data = 3;
      map<string, Item> parts = 4;
      oneof value { int64 i = 5; bytes s = 6; }
    }

Repeated numbers are read whether they are packed or not, and are written packed.
"""

from __future__ import annotations

import os
import re
from functools import cached_property
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from mnnconv import files
from mnnconv.errors import InvalidModelError

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {name.removeprefix("TYPE_").lower(): number for name, number in _Field.Type.items()}

_DEFINITION = re.compile(r"(enum|message)\s+(\w+)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_ONEOF = re.compile(r"oneof\s+(\w+)\s*\{([^{}]*)\}")
_FIELD = re.compile(
    r"(?P<repeated>repeated\s+)?(?:map<(?P<key>\w+),\s*(?P<value>\w+)>|(?P<type>\w+))"
    r"\s+(?P<name>\w+)\s*=\s*(?P<number>\d+)(?:\s*\[default\s*=\s*(?P<default>[^\]]*)\])?"
)


class Messages:
    """The classes of one description, by name. They live in a pool of their own, so they clash with no framework's."""

    def __init__(self, description: str, *, proto3: bool = False) -> None:
        self._description = description
        self._proto3 = proto3

    @cached_property
    def _pool(self) -> Any:
        pool = descriptor_pool.DescriptorPool()
        pool.Add(_describe(self._description, self._proto3))
        return pool

    def __getitem__(self, name: str) -> Any:
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))

    def read_binary(self, name: str, path: files.PathLike) -> Any:
        """Fields that the description lacks are skipped."""
        message = self[name]()
        try:
            message.ParseFromString(files.read_bytes(path))
        except DecodeError:
            problem = f"is damaged or cut short, or is not a binary {name}; download or export it again"
            raise InvalidModelError(f"{os.fspath(path)} {problem}") from None
        return message

    def read_text(self, name: str, path: files.PathLike) -> Any:
        """Fields that the description lacks are skipped."""
        try:
            return text_format.Merge(files.read_text(path), self[name](), allow_unknown_field=True)
        except (text_format.ParseError, ValueError, RecursionError) as error:
            raise text_error(path, name, error) from None


def text_error(path: files.PathLike, name: str, error: Exception) -> InvalidModelError:
    """Protobuf's own message quotes the whole line, which may hold megabytes of weights."""
    if isinstance(error, RecursionError):
        return InvalidModelError(f"{os.fspath(path)} is not a text {name}: it is nested too deeply")
    line = error.GetLine() if isinstance(error, text_format.ParseError) else None
    reason = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error), flags=re.DOTALL)[:120]
    return InvalidModelError(f"{os.fspath(path)} is not a text {name}: {f'line {line}: ' if line else ''}{reason}")


def _describe(description: str, proto3: bool) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax="proto3" if proto3 else "proto2")
    text = re.sub(r"//.*", "", description)
    if rest := _DEFINITION.sub("", text).strip():
        raise ValueError(f"not an enum or a message: {rest}")
    for kind, name, body in _DEFINITION.findall(text):
        if kind == "enum":
            enum = file.enum_type.add(name=name)
            for label, number in (statement.split("=") for statement in _statements(body)):
                enum.value.add(name=label.strip(), number=int(number))
            continue
        message = file.message_type.add(name=name)
        for statement in _statements(_ONEOF.sub("", body)):
            _add_field(message, statement)
        for index, (oneof, members) in enumerate(_ONEOF.findall(body)):
            message.oneof_decl.add(name=oneof)
            for statement in _statements(members):
                _add_field(message, statement).oneof_index = index
    return file


def _statements(body: str) -> list[str]:
    return [statement.strip() for statement in body.split(";") if statement.strip()]


def _add_field(message: Any, statement: str) -> Any:
    match = _FIELD.fullmatch(statement)
    if match is None:
        raise ValueError(f"not a field: {statement}")
    kind = match["type"]
    if match["key"]:
        kind = match["name"].title().replace("_", "") + "Entry"
        entry = message.nested_type.add(name=kind, options={"map_entry": True})
        _add_field(entry, f"{match['key']} key = 1")
        _add_field(entry, f"{match['value']} value = 2")
    label = _Field.LABEL_REPEATED if match["repeated"] or match["key"] else _Field.LABEL_OPTIONAL
    field = message.field.add(name=match["name"], number=int(match["number"]), label=label)
    if kind not in _SCALARS:
        field.type_name = kind
    else:
        field.type = _SCALARS[kind]
        if match["repeated"] and kind not in ("string", "bytes"):
            field.options.packed = True
    if match["default"] is not None:
        field.default_value = match["default"].strip().strip('"')
    return field
