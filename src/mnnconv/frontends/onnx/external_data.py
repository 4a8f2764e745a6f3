"""The files in which an ONNX model keeps its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, Message

from mnnconv.errors import InvalidModelError
from mnnconv.files import beside
from mnnconv.frontends.onnx.messages import MESSAGES
from mnnconv.frontends.onnx.model import contents
from mnnconv.frontends.selection import Selection


def files_read(path: Path, selection: Selection) -> list[Path]:
    """The model and its external data. Damage and missing files are left for the loader to report.

    A tensor names its file under the key "location", so a model without that word need not be parsed.
    """
    model = MESSAGES["Model"]()
    with suppress(DecodeError), contents(path) as data:
        if memoryview(data).obj.find(b"location") >= 0:  # type: ignore[attr-defined]
            model.ParseFromString(data)
    files = [path]
    for location in sorted(set(_locations(model))):
        with suppress(InvalidModelError):
            files.append(beside(path, location))
    return files


def _locations(message: Any) -> Iterator[str]:
    """Tensors also stand in attributes, subgraphs and functions, so every message is searched."""
    if message.DESCRIPTOR.name == "Tensor":
        named = (entry.value for entry in message.external_data if entry.key == "location")
        yield from (location for location in named if isinstance(location, str))
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _locations(child)
