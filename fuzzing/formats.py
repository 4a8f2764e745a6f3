"""Each kind of model file as a tree of dicts, lists, objects and plain values, and back."""

from __future__ import annotations

import io
import json
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
import onnx
from ai_edge_litert import schema_py_generated as tflite
from google.protobuf import text_format
from google.protobuf.message import Message

from mnnconv.frontends.caffe import prototxt, weights
from mnnconv.frontends.tensorflow import messages
from mnnconv.schema import codec


@dataclass(frozen=True)
class Format:
    parse: Callable[[bytes], Any]
    build: Callable[[Any], bytes]


def _tree(value: Any) -> Any:
    if isinstance(value, Message):
        return {field.name: _tree(item) for field, item in value.ListFields()}
    if isinstance(value, str | bytes | int | float):
        return value
    return {key: _tree(value[key]) for key in sorted(value)} if hasattr(value, "keys") else list(map(_tree, value))


def _protobuf(message: type[Message]) -> Format:
    return Format(
        lambda data: _tree(message.FromString(data)), lambda tree: message(**tree).SerializeToString(deterministic=True)
    )


def _pack_tflite(model: tflite.ModelT) -> bytes:
    builder = flatbuffers.Builder(4096)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _parse_prototxt(data: bytes) -> prototxt.Block:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "net").write_bytes(data)
        return prototxt.read(path)


def _unzip(data: bytes) -> dict[str, Any]:
    """The records of a .pt2 archive, without the folder that they lie in."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(record) if name.endswith(".json") else record for name, record in records.items()}


def _zip(records: dict[str, Any]) -> bytes:
    """A plain `ZipInfo` has a fixed date, so equal records give equal bytes."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, record in records.items():
            archive.writestr(zipfile.ZipInfo(f"model/{name}"), json.dumps(record) if name.endswith(".json") else record)
    return data.getvalue()


def graph_as_text(data: bytes) -> bytes:
    """A frozen graph as a .pbtxt file holds it."""
    return text_format.MessageToString(messages.MESSAGES["GraphDef"].FromString(data)).encode()


FORMATS = {
    ".onnx": _protobuf(onnx.ModelProto),
    ".pb": _protobuf(messages.MESSAGES["GraphDef"]),
    ".tflite": Format(lambda data: tflite.ModelT.InitFromPackedBuf(data, 0), _pack_tflite),
    ".caffemodel": _protobuf(weights.MESSAGES["NetParameter"]),
    ".prototxt": Format(_parse_prototxt, lambda block: prototxt.text(block).encode()),
    ".pt2": Format(_unzip, _zip),
    ".mnn": Format(codec.decode, lambda net: bytes(codec.encode(net))),
}
