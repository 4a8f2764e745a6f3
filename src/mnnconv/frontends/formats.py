"""One record for each format that a model can come in. A format's package is imported only when it is used."""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnnconv.errors import UsageError
from mnnconv.files import files_under, weight_path
from mnnconv.frontends.oracles import Oracle, Variant

if TYPE_CHECKING:
    from mnnconv.frontends.selection import Selection
    from mnnconv.ir import Graph

EXPORT_FROM_PYTORCH = (
    "build the model in PyTorch, load its weights, and export it:\n"
    "  model.eval()\n"
    "  program = torch.export.export(model, (example_input,))\n"
    '  torch.export.save(program, "model.pt2")'
)


@dataclass(frozen=True, kw_only=True)
class Format:
    #: As `-f` spells it. `aliases` are other spellings.
    key: str
    aliases: tuple[str, ...] = ()
    title: str
    suffixes: tuple[str, ...]
    #: Those of the files that hold a model's weights or definition beside it.
    companion_suffixes: tuple[str, ...] = ()
    #: Regular expressions for the first bytes of a binary file.
    signatures: tuple[bytes, ...] = ()
    #: The frontend. MNN's own formats have none, as `schema` reads them.
    package: str | None = None
    #: Whether images are N,H,W,C.
    channels_last: bool = False
    oracle: Oracle | None = None

    def matches(self, head: bytes) -> bool:
        return any(re.match(signature, head, re.DOTALL) for signature in self.signatures)

    def load(self, path: Path, selection: Selection) -> Graph:
        """The literal graph. The work allowed grows with the size of the model."""
        from mnnconv.ir import limits

        with limits.allowance(sum(file.stat().st_size for file in files_under(path))):
            return self._frontend().load(path, selection)

    def supported_ops(self) -> list[str]:
        return list(self._frontend().supported_ops())

    def files_read(self, path: Path, selection: Selection) -> list[Path]:
        """Every file that the model at `path` consists of. A folder stands for the files in it."""
        if self.package is None:
            return [path, weight_path(path)]
        return self._frontend().files_read(path, selection)

    def _frontend(self) -> Any:
        assert self.package, f"{self.title} has no frontend"
        return importlib.import_module(self.package)


# Protobuf has no magic number, but writers put fields in order, so each message opens in its own way.
_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_NAME = rb"[^\x00-\x1f]*?"
_NET_NAME = rb"(\x0a[\x00-\x7f]" + _NAME + rb")?"

TFLITE = Format(
    key="TFLITE",
    aliases=("LITERT",),
    title="TFLite",
    suffixes=(".tflite", ".lite"),
    signatures=(rb"....TFL3",),
    package="mnnconv.frontends.tflite",
    channels_last=True,
    oracle=Oracle(
        "LiteRT",
        "mnnconv.frontends.tflite.oracle",
        "ai_edge_litert",
        "tflite",
        variants=(
            Variant("BUILTIN_WITHOUT_DEFAULT_DELEGATES", "without XNNPACK"),
            Variant("BUILTIN_REF", "with its reference kernels"),
        ),
    ),
)
TENSORFLOW = Format(
    key="TF",
    aliases=("TENSORFLOW", "KERAS"),
    title="TensorFlow",
    suffixes=(".pb", ".pbtxt", ".h5", ".keras"),
    companion_suffixes=(".index", ".meta", ".ckpt"),
    signatures=(
        rb"\x89HDF\r\n",
        rb"\x08\x01\x12" + _LENGTH + rb"\x0a",  # SavedModel: schema version 1, then a MetaGraphDef
        rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH + _NAME + rb"\x12[\x01-\x7f][A-Za-z_]",  # a node's name and op
    ),
    package="mnnconv.frontends.tensorflow",
    channels_last=True,
    oracle=Oracle("TensorFlow", "mnnconv.frontends.tensorflow.oracle", "tensorflow", "tensorflow"),
)
ONNX = Format(
    key="ONNX",
    title="ONNX",
    suffixes=(".onnx",),
    companion_suffixes=(".onnx_data", ".data"),
    signatures=(
        # ir_version, then the producer or the graph; but not the start of a SavedModel
        rb"(?!\x08\x01\x12" + _LENGTH + rb"\x0a)\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",
    ),
    package="mnnconv.frontends.onnx",
    oracle=Oracle(
        "onnxruntime",
        "mnnconv.frontends.onnx.oracle",
        variants=(Variant("ORT_ENABLE_ALL", "with its graph optimisation on"),),
    ),
)
CAFFE = Format(
    key="CAFFE",
    title="Caffe",
    suffixes=(".caffemodel",),
    companion_suffixes=(".prototxt",),
    signatures=(
        _NET_NAME + rb"(\x28[\0\1])?\xa2\x06" + _LENGTH + rb"\x0a",  # the net's name, then a layer
        _NET_NAME + rb"\x12" + _LENGTH + rb"[\x12\x1a\x22]",  # or a V1 layer
        _NET_NAME + rb"\x1a[\x01-\x7f]" + _NAME + rb"(\x42.\x0a|\x20.{4,12}\xa2\x06)",  # or an input
    ),
    package="mnnconv.frontends.caffe",
    oracle=Oracle("OpenCV", "mnnconv.frontends.caffe.oracle", "cv2", "caffe"),
)
PYTORCH = Format(
    key="TORCH",
    aliases=("PYTORCH",),
    title="PyTorch",
    suffixes=(".pt2",),
    package="mnnconv.frontends.pytorch",
    oracle=Oracle("PyTorch", "mnnconv.frontends.pytorch.oracle", "torch", "torch"),
)
MNN = Format(
    key="MNN",
    title="MNN",
    suffixes=(".mnn",),
    companion_suffixes=(".weight",),
    oracle=Oracle("stock MNN", "mnnconv.verification.sources.mnn"),
)
MNN_JSON = Format(key="JSON", title="MNN JSON", suffixes=(".json",))

FORMATS = {record.key: record for record in (ONNX, PYTORCH, TENSORFLOW, TFLITE, CAFFE, MNN, MNN_JSON)}


def format_named(name: str) -> Format:
    """The format that a user means by `name`, in any case."""
    for record in FORMATS.values():
        if name.upper() in (record.key, *record.aliases):
            return record
    raise UsageError(f"unknown framework {name!r}; it must be one of {', '.join(FORMATS)}")


def is_channels_last(source: str) -> bool:
    """Whether the framework that an `.mnn` file names as its source has N,H,W,C images. It may be one that we lack."""
    return source in FORMATS and FORMATS[source].channels_last
